"""What cannot be captured runs as Python, and the modules that it calls are planned in its place."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from lastuse.capture.specs import leaf_paths
from lastuse.capture.trees import Flattened
from lastuse.errors import BudgetError, CaptureError, UnsupportedCall, UsageError
from lastuse.internals import is_transforming
from lastuse.jit.settings import Settings
from lastuse.jit.shared_budget import SharedBudget
from lastuse.support.user_code import calling_line, warn

_Result = TypeVar("_Result")
# The calls of one kind at which capture is tried. The first may fail only because it sets something up, and
# any may for a passing reason, such as a hook.
_TRIED = (1, 2, 16, 256, 4096)
_WITHOUT_WHOLE = "Without whole=True, such code runs as Python between planned parts."


class _OfThread(threading.local):
    shared: SharedBudget | None = None
    is_unplanned = False


class EagerParts:
    """The calls of one model that are running as Python, and the places that the user has been told of."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._local = _OfThread()
        self._most_backwards = 0  # of the parts in any one call
        self._told: set[str] = set()
        self._carriers: list[weakref.ref[Any]] = []  # what the last such call took or gave, such as a cache
        self._carried: tuple[str, ...] = ()  # the places that ran as Python in it
        self.of_earlier_calls: tuple[str, ...] = ()  # those, while the latest call goes on from it

    @property
    def shared(self) -> SharedBudget | None:
        """The budget of this thread's outermost such call."""
        return self._local.shared

    @property
    def is_unplanned(self) -> bool:
        """Whether this thread is in a call that runs without any plans."""
        return self._local.is_unplanned

    def note_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Find out whether a call goes on from one that ran as Python, as a token does from its prompt."""
        if self._carried and not self.shared:
            alive = {id(item) for carrier in self._carriers if (item := carrier()) is not None}
            goes_on = not alive.isdisjoint(map(id, (*args, *kwargs.values())))
            self.of_earlier_calls = self._carried if goes_on else ()

    def note_objects(self, shared: SharedBudget, objects: Iterable[Any]) -> None:
        """Remember the arguments and results, other than tensors, of a call that has run as Python."""
        self._carried = tuple(dict.fromkeys((*self.of_earlier_calls, *shared.eager_parts)))
        self._carriers = [
            weakref.ref(item)
            for item in objects
            if type(item).__weakrefoffset__ and not isinstance(item, torch.Tensor) and not callable(item)
        ]

    @contextmanager
    def unplanned(self) -> Iterator[None]:
        outer, self._local.is_unplanned = self._local.is_unplanned, True
        try:
            yield
        finally:
            self._local.is_unplanned = outer

    @contextmanager
    def running(self, part: str, is_told: bool = False) -> Iterator[SharedBudget]:
        """`part` says where and why. The warning waits until eager has shown that the call is sound."""
        outer = self.shared
        self._local.shared = shared = outer or SharedBudget(self._settings, self._most_backwards == 1)
        shared.eager_parts[part] = None
        try:
            yield shared
        finally:
            self._local.shared = outer
            self._most_backwards = max(self._most_backwards, shared.backwards)
        if part not in self._told and not (is_told or self._settings.unasked):
            self._told.add(part)
            warn(
                f"lastuse cannot capture {part}. The code around that line runs as Python, which no "
                "budget bounds, and the modules that it calls are planned; whole=True makes this an error"
            )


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
        self._caught = (CaptureError, BudgetError) if settings.unasked else (CaptureError,)
        self._known: dict[Hashable, _Failure] = {}

    def attempt(
        self, planned: Callable[[], _Result], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Result | NotCaptured:
        """What `planned` returns, unless it cannot capture the call."""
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
            return NotCaptured(failure.part, None if known else refusal, type(error.__cause__ or error))
        if known:
            self._known.pop(self._kind(args, kwargs), None)
        return result

    def forgive(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The call fails in eager too, which says nothing against others like it."""
        self._known.pop(self._kind(args, kwargs), None)

    def clear(self) -> None:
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


def _describe(error: Exception) -> str:
    """An entry of `eager_parts`: the line, and the reason."""
    if isinstance(error, CaptureError):
        return f"{error.place or calling_line()}: {error.reason}"
    return f"{calling_line()}: {str(error).splitlines()[0]}"


def refuse_communication(model: Any, with_hooks: bool) -> None:
    """A module that talks to other processes as it runs must not be run by a capture.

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
