"""Questions about a model that the user has handed to lastuse."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of the positional parameters of a function, or of a module's `forward`."""
    try:
        found = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except (TypeError, ValueError):
        return ()
    return tuple(name for name, item in found.parameters.items() if item.kind <= item.POSITIONAL_OR_KEYWORD)


def is_in_training(model: Any) -> bool:
    """Whether it is a module in training mode, with something to train.

    An exported program is always in training mode, which says nothing.
    """
    if not isinstance(model, nn.Module) or not model.training or is_exported(model):
        return False
    return any(item.requires_grad for item in model.parameters())


def is_exported(model: Any) -> bool:
    """Whether it is an `ExportedProgram`, or the module of one."""
    return hasattr(model, "graph") and hasattr(model, "range_constraints")


def has_python_forward(module: nn.Module) -> bool:
    """Whether a module's `forward` can get a stand-in. That of a container or a scripted module cannot."""
    forward = inspect.getattr_static(type(module), "forward")
    return inspect.isfunction(forward) and forward is not nn.Module.forward
