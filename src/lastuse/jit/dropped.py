"""Refuse an optimizer's step over parameters whose gradients a call without `train=True` has dropped.

Such a call, made with gradients on, may be an evaluation or may be meant to train. Which it was shows at the
next step of an optimizer that holds its parameters: a model that is trained some other way has gradients by
then, at least on most of them. One whose parts are trained in turn has them at some later step.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lastuse.capture.capture import Capture
from lastuse.errors import UsageError


class Trainable:
    """The tensors that a call reads and that an optimizer could train. It keeps none of them alive."""

    def __init__(self, named: Iterable[tuple[str, Tensor]]) -> None:
        self.tensors = {
            id(item): (name, weakref.ref(item)) for name, item in named if item.requires_grad and item.is_leaf
        }
        self._key = frozenset(self.tensors)
        if self.tensors:
            for key, (other, _) in list(_dropped.items()):
                if all(tensor() is None for _, tensor in other.tensors.values()):
                    _dropped.pop(key, None)

    def drop(self) -> None:
        """Note that a call with gradients on has just given them none."""
        if self._key:
            _dropped[self._key] = self, self._key


# For each set of tensors that a call has read, the `id` of those that no step has come to since.
_dropped: dict[frozenset[int], tuple[Trainable, frozenset[int]]] = {}
_of_captures: weakref.WeakKeyDictionary[Capture, Trainable] = weakref.WeakKeyDictionary()
# The `id` of the parameters that a step was allowed to skip, until a later step finds a gradient on them.
_excused: weakref.WeakKeyDictionary[optim.Optimizer, set[int]] = weakref.WeakKeyDictionary()


def trainable_in(capture: Capture) -> Trainable:
    """Those of the model's state that the program reads."""
    if (found := _of_captures.get(capture)) is None:
        block, state = capture.block, capture.state
        used = {var for op in block.ops for var in op.uses}
        pairs = zip(block.params[len(capture.passed) :], (*state.tensors, *capture.constants), strict=True)
        found = _of_captures[capture] = Trainable((var.name, item) for var, item in pairs if var in used)
    return found


def check_step(optimizer: optim.Optimizer, trained: Collection[Tensor] = ()) -> None:
    """Raise if the step would skip what a call was to train. The `trained` are about to get gradients."""
    if not _dropped and not _excused:
        return
    held = {id(item): item for group in optimizer.param_groups for item in group["params"]}
    coming = set(map(id, trained))
    excused = {at for at in _excused.get(optimizer, ()) if at in held and held[at].grad is None} - coming
    new = set[int]()
    for key, (trainable, waiting) in list(_dropped.items()):
        named = [
            (name, held[at])
            for at, (name, tensor) in trainable.tensors.items()
            if at in waiting and at in held and tensor() is held[at] and held[at].requires_grad
        ]
        missing = [(name, item) for name, item in named if item.grad is None and id(item) not in coming]
        if len(named) - len(missing) > 1:  # more than a tied weight has a gradient
            new |= {id(item) for _, item in missing if optimizer.state.get(item)} - excused
            missing = [(name, item) for name, item in missing if id(item) not in new]
        # `zero_grad(set_to_none=False)` leaves zeros. So does a loss of zero, but then on the others too.
        is_zeroed = not _any_gradient((item for _, item in named), coming)
        if named and (2 * len(missing) >= len(named) or (is_zeroed and _any_gradient(held.values(), coming))):
            raise UsageError(
                f"the optimizer holds {(missing or named)[0][0]}, but its model ran under lastuse "
                "without train=True, so it got no gradient; pass train=True to train it. If it is meant to "
                "stay as it is, use requires_grad_(False) or call it under torch.no_grad()"
            )
        if left := waiting - held.keys():
            _dropped[key] = trainable, left
        else:
            _dropped.pop(key, None)
    if excused or new:
        _excused[optimizer] = excused | new
    else:
        _excused.pop(optimizer, None)


def _any_gradient(parameters: Iterable[Tensor], coming: set[int]) -> bool:
    """Whether any of them has one that is not zero, or is about to."""
    return any(id(item) in coming or (item.grad is not None and item.grad.any()) for item in parameters)


def _before_step(optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure makes the calls and the gradients, so the check follows it."""
    closure = args[1] if len(args) == 2 else kwargs.get("closure")
    if not callable(closure):
        return check_step(optimizer)
    checked = _then_check(closure, optimizer)
    return ((args[0], checked), kwargs) if len(args) == 2 else (args, kwargs | {"closure": checked})


def _then_check(closure: Callable[..., Any], optimizer: optim.Optimizer) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        check_step(optimizer)
        return loss

    return call


register_optimizer_step_pre_hook(_before_step)  # now, since a model's first call may be inside a closure
