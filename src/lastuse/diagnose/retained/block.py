"""`lastuse.leaks`: the block inside which the leak finder watches."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from lastuse.diagnose.observer import Observer, observing
from lastuse.diagnose.report import Finding, Report
from lastuse.diagnose.retained.births import Birth, Births
from lastuse.diagnose.retained.cycles import Cycle
from lastuse.diagnose.retained.findings import cycle_finding, held_findings, merged, native_holders
from lastuse.diagnose.retained.holders import Retainer
from lastuse.diagnose.retained.survey import survey, young_cycles
from lastuse.diagnose.tensors import storages_of, tensors_in
from lastuse.errors import UsageError
from lastuse.internals import DisableTorchFunction, never_compiled

# The collector is off inside the block, or chance would decide which cycles are seen. So that garbage
# stays bounded, it is recorded and collected whenever this much has piled up.
_SWEEP_BYTES = 1 << 30
_SWEEP_OBJECTS = 2_000_000


class LeakReport(Report):
    """The report of `lastuse.leaks`, on which the caller also marks steps."""

    tool = "leaks"

    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self._tracker: Tracker | None = tracker

    def step(self) -> None:
        """Mark an iteration. From then on, only what grows from step to step is reported as `held`."""
        if self._tracker is None:
            raise UsageError("report.step() marks an iteration, so call it inside the `with` block")
        self._tracker.step()


class Tracker(Observer):
    """The state of one search for leaks, from the start of its block to the end.

    For a `whole_script`, top-level variables are its results, and growth counts even if it ends.
    """

    def __init__(self, whole_script: bool) -> None:
        super().__init__()
        with DisableTorchFunction():
            self.births = Births()
        self._whole_script = whole_script
        self._sweep_at = _SWEEP_BYTES
        self._cycles: list[Finding] = []
        self._grown: list[tuple[Finding, list[Birth]]] = []

    def observe(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call, and register the storages of its result."""
        result = function(*args, **kwargs)
        with DisableTorchFunction():
            for tensor in tensors_in(result):
                for storage in storages_of(tensor):
                    self.births.add(storage)
        if self.births.live_bytes > self._sweep_at or gc.get_count()[0] > _SWEEP_OBJECTS:
            self._collect(young_cycles(self.births), whole_heap=False)
            self._sweep_at = max(_SWEEP_BYTES, 2 * self.births.live_bytes)
        return result

    @never_compiled
    def step(self) -> None:
        """Mark an iteration."""
        with DisableTorchFunction():
            searched = self.births.mark_step()
        if self._whole_script and searched and self.births.is_anything_growing():
            self._grown = list(held_findings(survey(self.births).holders, self.births))

    def findings(self) -> list[Finding]:
        """Search the heap, and make the findings."""
        with DisableTorchFunction():
            self.births.search()
        self._collect(young_cycles(self.births), whole_heap=False)
        found = survey(self.births)
        in_cycles = self._collect(found.cycles, whole_heap=True) if found.unreached else set()
        holders = [holder for holder in found.holders if not self._is_result(holder)]
        holders += native_holders(found.unreached - in_cycles, self.births)
        held = {
            (each.name, each.source): each for each, births in self._grown if self.births.are_growing(births)
        }
        held |= {(each.name, each.source): each for each, _ in held_findings(holders, self.births)}
        return [*merged(self._cycles), *held.values()]

    def _is_result(self, holder: Retainer) -> bool:
        plain = holder.is_variable and set(holder.keys) <= set(holder.direct)
        return self._whole_script and plain and not self.births.steps

    def _collect(self, cycles: list[Cycle], whole_heap: bool) -> set[int]:
        """Record the cycles that are garbage, and return their storages.

        A cycle that native code keeps looks the same as garbage, so the collector has the last word,
        except about the cycles that it cannot see.
        """
        before = dict(self.births.alive)
        gc.collect(2 if whole_heap else 0)
        garbage: set[int] = set()
        for cycle in cycles:
            freed = [key for key in cycle.keys if key not in self.births.alive]
            keys = freed or (cycle.keys if whole_heap and cycle.through_autograd else [])
            garbage.update(keys)
            if keys and not cycle.made_by_import:
                kept = [before[key] for key in keys if key in before]
                self._cycles.append(cycle_finding(cycle, kept, collected=bool(freed)))
        return garbage


def leaks() -> AbstractContextManager[LeakReport]:
    """Find tensor storage that is made inside the block and is still alive at its end."""
    return _finding_leaks(whole_script=False)


@contextmanager
def leaks_of_script() -> Iterator[LeakReport]:
    """Find leaks in code that cannot call `report.step()`.

    Each step of the first optimizer marks an iteration.
    """
    pacer: list[weakref.ref[Optimizer]] = []

    def after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        if not pacer or pacer[0]() is None:
            pacer[:] = [weakref.ref(optimizer)]
        if pacer[0]() is optimizer:
            report.step()

    with _finding_leaks(whole_script=True) as report, register_optimizer_step_post_hook(after_step):
        yield report


@contextmanager
def _finding_leaks(whole_script: bool) -> Iterator[LeakReport]:
    collecting = gc.isenabled()
    tracker = Tracker(whole_script)
    report = LeakReport(tracker)
    gc.disable()
    try:
        with observing(tracker):
            yield report
    except BaseException:
        report.notes.append(
            "the block ended in an exception, whose traceback keeps tensors; nothing was searched."
        )
        raise
    else:
        report.set_findings(tracker.findings())
        if tracker.births.steps == 1:
            report.notes.append("one step cannot show growth, so only cycles were looked for.")
    finally:
        report._tracker = None
        if collecting:
            gc.enable()
