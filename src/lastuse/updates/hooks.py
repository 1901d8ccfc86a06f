"""Hooks through which an optimizer's own `step()` updates by slices, in a loop that is someone else's."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lastuse.devices.cpu import arena
from lastuse.internals import step_hooks
from lastuse.memory import scratch
from lastuse.memory.access import is_in_scratch, is_in_use
from lastuse.updates.updater import Updater

_sliced: WeakKeyDictionary[optim.Optimizer, _HookIds] = WeakKeyDictionary()


class _HookIds(NamedTuple):
    """The keys of an optimizer's two slicing hooks in its tables."""

    before: int
    after: int


def slice_steps(updater: Updater) -> None:
    """From now on the optimizer's own `step()` updates by slices, unless it already does."""
    optimizer = updater.optimizer
    if optimizer not in _sliced:
        _keep_hooks_innermost()
        steps = _SlicedSteps(updater)
        before = optimizer.register_step_pre_hook(steps.before)
        _sliced[optimizer] = _HookIds(before.id, optimizer.register_step_post_hook(steps.restore).id)
        _move_inwards(optimizer)


@cache
def _keep_hooks_innermost() -> None:
    register_optimizer_step_pre_hook(_move_inwards)


def _move_inwards(optimizer: optim.Optimizer, *_: Any) -> None:
    """The user's hooks must run before the update and after it, whenever they were registered."""
    if ids := _sliced.get(optimizer):
        before, after = step_hooks(optimizer)
        before.move_to_end(ids.before)
        after.move_to_end(ids.after, last=False)


class _SlicedSteps:
    """The hooks of one optimizer.

    They run only if the real step does, and so after a scaler has unscaled the gradients or skipped it. That
    step then finds nothing left to do, and afterwards the gradients are back for callbacks to see.
    """

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self._hidden: list[tuple[Tensor, Tensor]] = []

    def before(self, optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A closure makes the gradients, so the update follows it."""
        if not self._updater.is_separable:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._update()
        return args[:1], kwargs | {"closure": self._then_update(closure)}

    def _then_update(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def call() -> Any:
            loss = closure()
            self._update()
            return loss

        return call

    def _update(self) -> None:
        arena.release()  # the slices take its place in the budget
        scratch.reserve(self._updater.move_state())
        for group in self._updater.optimizer.param_groups:
            self._hidden += [(item, item.grad) for item in group["params"] if item.grad is not None]
            self._updater.update_group(group)

    def restore(self, *_: Any) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient


@cache
def slice_stored_steps() -> None:
    """From now on, an optimizer of weights that live in a scratch file keeps its state there too."""
    _keep_hooks_innermost()  # not later, while torch is going through its hooks
    register_optimizer_step_pre_hook(_adopt)


def _adopt(optimizer: optim.Optimizer, *_: Any) -> None:
    """An optimizer's own hooks run after this one, so those that it adds serve this very step."""
    if is_in_use() and optimizer not in _sliced:
        parameters = (item for group in optimizer.param_groups for item in group["params"])
        if any(map(is_in_scratch, parameters)):
            slice_steps(Updater(optimizer, None))
