"""Find the scalar loss in what a model or a loss function returns."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from lastuse.errors import LossError


def default_loss(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the model, and take its result or that result's `.loss` as the loss."""
    result = model(*args, **kwargs)
    found = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", result)
    if found is None:
        raise LossError("the model's result has no loss: pass it labels, or give train_step a loss= function")
    return found


def scalar_of(value: Any, needs_gradient: bool = True) -> Tensor:
    """Take the scalar out of what a loss function has returned, or raise `LossError`."""
    loss = value[0] if isinstance(value, tuple) and len(value) == 2 else value
    if not (isinstance(loss, Tensor) and loss.is_floating_point() and loss.numel() == 1):
        what = (
            f"a {loss.dtype} tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, Tensor)
            else f"a {type(loss).__name__}"
        )
        raise LossError(f"the loss must be a floating-point scalar, or (scalar, extras), but is {what}")
    if needs_gradient and not loss.requires_grad:
        raise LossError(
            "there is nothing to train: the loss depends on no parameter that requires a gradient"
        )
    return loss
