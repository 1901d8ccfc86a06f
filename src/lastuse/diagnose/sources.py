"""Which code is the user's, and the line of it that is running."""

from __future__ import annotations

import sys
from types import FrameType

UNKNOWN = "<unknown>:0"

_MACHINERY = frozenset({"torch", "lastuse", "pytest", "_pytest", "pluggy", *sys.stdlib_module_names})


def is_machinery(module: object) -> bool:
    """Whether the module of this name belongs to Python, PyTorch, pytest or lastuse."""
    return isinstance(module, str) and module.partition(".")[0] in _MACHINERY


def is_user_frame(frame: FrameType) -> bool:
    return not is_machinery(frame.f_globals.get("__name__"))


def is_user_module(name: str, namespace: dict[str, object]) -> bool:
    """Whether the module is the user's own, rather than installed."""
    file = namespace.get("__file__")
    return isinstance(file, str) and "-packages" not in file and not is_machinery(name)


def user_line() -> str:
    """`file:line` of the innermost running frame that is not machinery."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_user_frame(frame):
        frame = frame.f_back
    return UNKNOWN if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
