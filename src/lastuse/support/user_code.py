"""Tell the user's code from an installed library's, and both from Python's, torch's and lastuse's."""

from __future__ import annotations

import enum
import sys
import sysconfig
import warnings
from collections.abc import Mapping
from functools import lru_cache
from pathlib import PurePath
from types import FrameType, FunctionType, ModuleType

UNKNOWN_LINE = "<unknown>:0"
_MACHINERY = frozenset({"torch", "lastuse", "pytest", "_pytest", "pluggy"})
_COMMANDS = "lastuse.cli."  # they call lastuse as a user does, and hold the demo's model
_INSTALLED = frozenset({"site-packages", "dist-packages"})


class Origin(enum.Enum):
    """Where code comes from."""

    MACHINERY = enum.auto()  # Python itself, torch, pytest and lastuse
    LIBRARY = enum.auto()  # any other installed package, such as transformers
    USER = enum.auto()


def origin_of(code: FrameType | FunctionType | ModuleType | type | str) -> Origin:
    """Say whose a frame, a function, a class, a Python module or a module's name is."""
    if isinstance(code, FrameType):
        return namespace_origin(code.f_globals)
    if isinstance(code, FunctionType):
        return namespace_origin(code.__globals__)
    if isinstance(code, ModuleType):
        return namespace_origin(vars(code))
    return namespace_origin({"__name__": code if isinstance(code, str) else code.__module__})


def namespace_origin(namespace: Mapping[str, object]) -> Origin:
    """Say whose module has these globals. One without a file goes by its package's."""
    name = str(namespace.get("__name__"))
    file = namespace.get("__file__") or getattr(sys.modules.get(name.partition(".")[0]), "__file__", None)
    return _origin(name, file if isinstance(file, str) else "")


@lru_cache(maxsize=1 << 12)
def _origin(module: str, file: str) -> Origin:
    package, path = module.partition(".")[0], PurePath(file)
    if package == "__main__":
        return Origin.USER
    if package in _MACHINERY:
        return Origin.LIBRARY if module.startswith(_COMMANDS) else Origin.MACHINERY
    if _INSTALLED.intersection(path.parts):
        return Origin.LIBRARY
    if package in sys.stdlib_module_names and (not file or file.startswith(_standard_folders())):
        return Origin.MACHINERY
    return Origin.USER


def _standard_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), sys.base_exec_prefix


def user_line() -> str:
    """The `file:line` of the innermost running frame that is the user's or a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and origin_of(frame) is Origin.MACHINERY:
        frame = frame.f_back
    return UNKNOWN_LINE if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def calling_line() -> str:
    """The `file:line` of the user's innermost running frame, past any library that passes the call on."""
    frame, _ = _calling_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str) -> None:
    """Give a `RuntimeWarning` at the user's innermost running line."""
    warnings.warn(message, RuntimeWarning, stacklevel=_calling_frame()[1])


def _calling_frame() -> tuple[FrameType, int]:
    """The user's innermost frame, or else a library's, with its `stacklevel` for the caller."""
    frames = [sys._getframe(1)]
    while origin_of(frames[-1]) is not Origin.USER and frames[-1].f_back:
        frames.append(frames[-1].f_back)
    origins = [origin_of(frame) for frame in frames]
    at = next((origins.index(origin) for origin in (Origin.USER, Origin.LIBRARY) if origin in origins), 1)
    return frames[at], at + 1
