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
    UsageError,
)
from lastuse.support import kernel_caches

if TYPE_CHECKING:
    from lastuse.checkpoints.pretrained import from_pretrained
    from lastuse.checkpoints.weights import map_weights
    from lastuse.compiled.module import apply, compile
    from lastuse.diagnose.retained.block import leaks
    from lastuse.diagnose.unread.block import audit
    from lastuse.estimating import estimate
    from lastuse.language.text import parse
    from lastuse.memory.limits import limit
    from lastuse.ops.registry import register_op
    from lastuse.saved.load import load
    from lastuse.training.step import train_step

_HOMES = {
    "apply": "lastuse.compiled.module",
    "compile": "lastuse.compiled.module",
    "train_step": "lastuse.training.step",
    "load": "lastuse.saved.load",
    "from_pretrained": "lastuse.checkpoints.pretrained",
    "map_weights": "lastuse.checkpoints.weights",
    "limit": "lastuse.memory.limits",
    "estimate": "lastuse.estimating",
    "audit": "lastuse.diagnose.unread.block",
    "leaks": "lastuse.diagnose.retained.block",
    "parse": "lastuse.language.text",
    "register_op": "lastuse.ops.registry",
}
_SUBPACKAGES = ("integrations", "placement")

__all__ = [
    "BudgetError",
    "CaptureError",
    "Error",
    "FormatError",
    "PlacementError",
    "ProgramError",
    "UnusedInputError",
    "UsageError",
    "apply",
    "audit",
    "compile",
    "estimate",
    "from_pretrained",
    "leaks",
    "limit",
    "load",
    "map_weights",
    "parse",
    "register_op",
    "train_step",
]

kernel_caches.bound_loosely()


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"lastuse.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'lastuse' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBPACKAGES])
