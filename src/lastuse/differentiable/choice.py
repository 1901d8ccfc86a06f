"""Choose the program that a differentiable call runs, by how the caller's loop has used earlier calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lastuse.differentiable.program import Joint, Order
from lastuse.differentiable.split import SplitCapture
from lastuse.errors import BudgetError
from lastuse.jit.call import BoundCall
from lastuse.jit.prepared import PreparedCall
from lastuse.jit.settings import Settings

_NEGLIGIBLE_SHARE = 64  # gradients of less than one such part of the budget may be held twice
_NEGLIGIBLE_BYTES = 16 << 20  # or this much, where there is no number
_REGULAR = 3  # calls in a row, each followed by its own backward


class Chooser:
    """The choice among the programs of one capture.

    Which seeds the caller's loss depends on shows only in backward. So forward plans for those `expected`:
    the last that came, and at first the loss if there is one, or else the first result.
    """

    def __init__(self, split: SplitCapture, habits: dict[tuple[int, ...], tuple[int, ...]]) -> None:
        """`habits`, which a model's captures share, has the last seeds for each set of possible ones."""
        self.split, self._habits = split, habits
        scalars = [at for at in split.incoming if split.results[at].tensor.numel == 1]
        self.expected = habits.get(tuple(split.incoming), (next(iter(scalars or split.incoming)),))
        self._regular, self._awaits_backward = _REGULAR, False
        self._refused: set[Joint] = set()

    def note_forward(self) -> None:
        """Note that a forward has run."""
        self._regular = 0 if self._awaits_backward else self._regular
        self._awaits_backward = True

    def note_backward(self, seeds: tuple[int, ...]) -> None:
        """Note that a backward has come, with gradients for these results."""
        self.expected = self._habits[tuple(self.split.incoming)] = seeds
        self._regular += self._awaits_backward
        self._awaits_backward = False

    def without_backward(self) -> Joint:
        """The program for one of several parts under a limit, which saves nothing for backward."""
        return replace(self.plain(), seeds=())

    def prepare(
        self, call: BoundCall, settings: Settings, prepare: Callable[[Joint], PreparedCall]
    ) -> PreparedCall:
        """Prepare the call with the best program that has a plan."""
        *better, last = self._variants(call, settings)
        for variant in better:
            if variant not in self._refused:
                try:
                    return prepare(variant)
                except BudgetError:
                    self._refused.add(variant)
        return prepare(last)

    def plain(self) -> Joint:
        """The program with a cut between forward and backward.

        A result whose gradient is expected is going to be read, and so is never deferred.
        """
        unread = tuple(at for at in self.split.thunks if at not in self.expected)
        return Joint(self.expected, self.split, unread)

    def _variants(self, call: BoundCall, settings: Settings) -> list[Joint]:
        """Backward ahead of its time is the best, unless it is wasted or doubles the gradients."""
        plain, budget = self.plain(), settings.budget
        backward = self.split.backward_from(self.expected)
        may_anticipate = not settings.is_limited and not settings.exact
        is_scalable = may_anticipate and backward.is_scalable
        ahead = [replace(plain, order=Order.AHEAD)] if is_scalable else []
        state = ((at, call.inputs[at]) for at in backward.gradients if at >= len(call.capture.passed))
        existing = tuple(at for at, item in state if item.is_leaf and item.grad is not None)
        most = budget // _NEGLIGIBLE_SHARE if isinstance(budget, int) else _NEGLIGIBLE_BYTES
        if sum(call.inputs[at].nbytes for at in existing) > most:
            counts = isinstance(budget, int) and not settings.is_limited
            return [*([replace(plain, existing=existing)] if counts else []), plain, *ahead]
        is_regular = self._regular >= _REGULAR and not self._awaits_backward
        return ahead if ahead and is_regular else [plain, *ahead]
