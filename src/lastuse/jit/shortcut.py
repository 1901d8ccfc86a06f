"""Repeat a call in one step of native code, guards included, while calls keep coming that are just like it.

The ordinary way into a plan takes some tens of microseconds, which is longer than a small model runs. A
shortcut serves calls whose arguments are distinct tensors, of a model that changes nothing. It only ever
says that a call is the same as the one that it was made from; any other goes the ordinary way.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from lastuse.capture.guards import measures
from lastuse.capture.specs import Leaf, Tuple
from lastuse.capture.trees import Rebuilt
from lastuse.devices.cpu.arena import new_counters
from lastuse.devices.settings import is_autocasting
from lastuse.engines.driver import driver_library
from lastuse.internals import count_function_modes
from lastuse.jit.cache import CacheEntry
from lastuse.jit.dropped import trainable_in
from lastuse.jit.executable import Executable, StatsRecorder
from lastuse.ops import registry

MISSED = object()
_ONE_TENSOR = Tuple(tuple, (Leaf(0), Tuple(tuple, ())))  # a result, and no effects
_STREAK = 4  # like calls in a row, after which a shortcut is made


class Shortcut:
    """One call, remembered by the driver with all that its guards checked."""

    def __init__(
        self, entry: CacheEntry, executable: Executable, args: tuple[Any, ...], recorder: StatsRecorder
    ) -> None:
        capture, library = entry.capture, driver_library()
        assert library is not None
        state = [*capture.state.tensors, *capture.constants]
        self._folded = folded = executable.frozen and executable.frozen.current([*args, *state])
        if folded:
            state += folded.values
        containers, contents, names = capture.state.snapshot
        names += ((vars(registry), "_revision", registry.version()),)
        watch, arena = folded.watch_addresses if folded else (), executable.arena.addresses
        remembered = library.remember(args, tuple(state), watch, arena, entry.masks, executable.for_ones)
        self._repeat = partial(
            library.repeat, remembered, executable.linked, tuple(state), containers, contents, names
        )
        self._ask = capture.state.answers_alike if capture.state.needs_asking else None
        self._executable, self._recorder = executable, recorder
        self.trainable = trainable_in(capture)
        self._result_spec = capture.result_spec
        self._is_one_tensor = capture.result_spec == _ONE_TENSOR

    def call(self, args: tuple[Any, ...]) -> Any:
        """The model's result, or `MISSED`."""
        if self._ask and not self._ask():
            return MISSED
        self._recorder.counters = counters = new_counters()
        results = self._repeat(args, counters)
        if results is None:
            return MISSED
        return results[0] if self._is_one_tensor else Rebuilt(self._result_spec, results).root[0]


class Streak:
    """A count of the ordinary calls in a row that are alike."""

    def __init__(self) -> None:
        self._last: object = None
        self._length = 0

    def add(self, entry: CacheEntry, executable: Executable, args: tuple[Any, ...]) -> bool:
        """Whether a shortcut should now be made from this call."""
        if not _can_repeat(entry, executable, args):
            return False
        call = id(executable), measures(args)
        self._last, self._length = call, (self._length + 1) % _STREAK if call == self._last else 1
        return not self._length and executable.arena.addresses is not None


def _can_repeat(entry: CacheEntry, executable: Executable, args: tuple[Any, ...]) -> bool:
    capture = entry.capture
    return (
        executable.linked is not None
        and (executable.frozen is None or executable.frozen.is_watched_natively)
        and not (capture.effects or capture.donations or capture.checks)
        and not (entry.guard.written or entry.guard.offsets or entry.guard.absent)
        and len(capture.passed) == len(args)
        and all(type(arg) is torch.Tensor and not arg.requires_grad for arg in args)
        and len(set(map(id, args))) == len(args)
        and not (is_autocasting() or count_function_modes())
    )
