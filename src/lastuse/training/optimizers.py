"""Optimizers as users give them: one or a list, perhaps wrapped by Accelerate."""

from __future__ import annotations

from typing import Any

from torch import optim


def listed(optimizer: Any) -> list[Any]:
    """Turn what a user has given as `optimizer=`, which may be None, into a list."""
    if isinstance(optimizer, list | tuple):
        return list(optimizer)
    return [] if optimizer is None else [optimizer]


def innermost(optimizer: Any) -> Any:
    """The real optimizer inside Accelerate's wrapper."""
    while isinstance(getattr(optimizer, "optimizer", None), optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def is_accumulating(optimizer: Any) -> bool:
    """Whether Accelerate's wrapper would skip `step()` and `zero_grad()` for this batch."""
    return not getattr(getattr(optimizer, "gradient_state", None), "sync_gradients", True)
