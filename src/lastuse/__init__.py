"""Run or train a PyTorch model inside a number of bytes.

Names load on first use, so that importing the package does not import torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lastuse.errors import (
    BudgetError,
    CaptureError,
    Error,
    FormatError,
    PlacementError,
    ProgramError,
    UnusedInputError,
)

if TYPE_CHECKING:
    from lastuse.ops.registry import register_op

_HOMES = {
    "register_op": "lastuse.ops.registry",
}
_SUBPACKAGES = ("placement",)

__all__ = [
    "BudgetError",
    "CaptureError",
    "Error",
    "FormatError",
    "PlacementError",
    "ProgramError",
    "UnusedInputError",
    "register_op",
]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"lastuse.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'lastuse' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBPACKAGES])
