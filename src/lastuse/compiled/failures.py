"""Remember the calls that could not be captured, and decide when to try again."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from lastuse.capture.specs import leaf_paths
from lastuse.capture.trees import Flattened
from lastuse.errors import BudgetError, CaptureError, UnsupportedCall, UsageError
from lastuse.internals import is_transforming
from lastuse.jit.settings import Settings
from lastuse.support.user_code import calling_line

_Result = TypeVar("_Result")
# The calls of one kind at which capture is tried. The first may fail only because it sets something up, and
# any may for a passing reason, such as a hook.
_TRIED = (1, 2, 16, 256, 4096)
_WITHOUT_WHOLE = "Without whole=True, such code runs as Python between planned parts."


@dataclass
class _Failure:
    """The last failure to capture calls of one kind, and how many of them have run as Python."""

    part: str
    count: int
    lacks_room: bool = False


class Failures:
    """The kinds of call of one model that could not be captured, so that none is tried for ever."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self._model, self._whole, self._unasked = model, settings.whole, settings.unasked
        # The user has asked for no plan under `lastuse exec`, and there the net bounds a call without one.
        self._caught: tuple[type[CaptureError | BudgetError], ...] = (
            (CaptureError, BudgetError) if settings.unasked else (CaptureError,)
        )
        self._known: dict[Hashable, _Failure] = {}

    def attempt(
        self, planned: Callable[[], _Result], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Result | NotCaptured:
        """Call `planned`, and give its result, or `NotCaptured` if the call is to run as Python."""
        known = self._known.get(self._kind(args, kwargs)) if self._known else None
        if known and known.count + 1 not in _TRIED:
            known.count += 1
            return NotCaptured(known.part, plans_parts=not known.lacks_room)
        try:
            if is_transforming():
                raise UnsupportedCall("it is called under a torch.func transform or in forward-mode AD")
            result = planned()
        except self._caught as error:
            if self._whole:
                if isinstance(error, CaptureError) and error.place:
                    error.args = (f"{error}\n{_WITHOUT_WHOLE}",)
                raise
            failure = _Failure(_describe(error), known.count + 1 if known else 1)
            if isinstance(error, BudgetError):  # the next call would fare no better
                failure = _Failure(failure.part, max(failure.count, _TRIED[2]), lacks_room=True)
            self._known[self._kind(args, kwargs)] = failure
            if self._unasked or isinstance(error, BudgetError):
                return NotCaptured(failure.part, plans_parts=not failure.lacks_room)
            refusal = type(error)(str(error))  # without the traceback, whose frames hold the call
            refusal.place = error.place
            return NotCaptured(failure.part, None if known else refusal, type(error.__cause__ or error))
        if known:
            self._known.pop(self._kind(args, kwargs), None)
        return result

    def forgive(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Forget the failure of a call that fails in eager too, which says nothing against others like it."""
        self._known.pop(self._kind(args, kwargs), None)

    def clear(self) -> None:
        """Forget all failures."""
        self._known.clear()

    def _kind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """What most often decides which code runs: the modes, and which tensors are given."""
        modes = getattr(self._model, "training", None), torch.is_grad_enabled(), is_transforming()
        try:
            arguments = Flattened((args, kwargs))
        except UsageError:
            return modes
        kinds = frozenset((type(leaf), getattr(leaf, "layout", None)) for leaf in arguments.leaves)
        return modes, kinds, tuple(leaf_paths(arguments.spec))


@dataclass(frozen=True)
class NotCaptured:
    """A call that is to run as Python. `part` is the line that could not be captured, and the reason.

    At the first such call there is the capture's `refusal` too, and the class of the error behind it.
    """

    part: str
    refusal: CaptureError | None = None
    cause: type[BaseException] = CaptureError
    plans_parts: bool = True  # whether the modules that it calls are planned
    is_told: bool = False  # the user knows of it

    def explains(self, error: Exception) -> bool:
        """Whether eager fails as the capture did, so that the call itself is at fault."""
        return self.refusal is not None and issubclass(self.cause, type(error))


def _describe(error: CaptureError | BudgetError) -> str:
    """An entry of `eager_parts`: the line, and the reason."""
    place = error.place if isinstance(error, CaptureError) else None
    return f"{place or calling_line()}: {error.reason}"


def refuse_communication(model: Any, with_hooks: bool) -> None:
    """Refuse to capture a module that talks to other processes as it runs.

    Sharding works through hooks, so the model's own counts only if it is captured `with_hooks`.
    """
    if not isinstance(model, nn.Module):
        return
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrappers = (nn.parallel.DistributedDataParallel, *([fsdp.FullyShardedDataParallel] if fsdp else []))
    for module in model.modules():
        is_sharded = fsdp and isinstance(module, fsdp.FSDPModule) and (with_hooks or module is not model)
        if is_sharded or isinstance(module, wrappers):
            raise CaptureError("a module talks to other processes as it runs, through DDP or FSDP")
