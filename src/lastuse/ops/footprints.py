"""The footprint of one call, which is probed where that is safe and fits in the budget, and else modelled."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from math import inf
from typing import Any, NamedTuple

import torch

from lastuse.devices.table import device_named
from lastuse.ir.caches import APPEND
from lastuse.ir.cut import CUT
from lastuse.ir.devices import HOST_SPACE, working_device
from lastuse.ir.fetching import FETCHING, adds_in_store
from lastuse.ir.nodes import Op, Var
from lastuse.ir.operators import Facts, Footprint, HeapReason, ResultStorage, View
from lastuse.ir.sizes import Sizes, symbols_of
from lastuse.ir.types import TensorType, itemsize
from lastuse.memory.ledger import HOST_LEDGER, ledger_of
from lastuse.ops import fetching
from lastuse.ops.allowances import scratch_when_large, unknown_scratch
from lastuse.ops.cost import tensor_bytes
from lastuse.ops.facts import facts as facts_of
from lastuse.ops.hidden import hidden_scratch
from lastuse.ops.miniature import miniatures
from lastuse.ops.overwrite import SCATTERS
from lastuse.ops.probe import OverLimit, probe
from lastuse.ops.resolve import base_name
from lastuse.ops.scratch import indexes_by_mask, multiplies, scratch
from lastuse.ops.stand_ins import with_narrow_gaps

_ALWAYS_ALLOWED = 16 << 20  # to a probe, however small the budget
_MINIATURE_SHARE = 4  # the tensors of a miniature take one such part of that, which leaves room for scratch
_SCALING_MARGIN = 1.08
_WRONG_BY = 3  # an estimate that a probe has disproved grows by this many times what the probe reached


class Scratch(NamedTuple):
    """A call's scratch: what grows with its tensors, and whether the device's workspace comes on top."""

    growing_bytes: int
    has_workspace: bool


class SizedCall:
    """One call at given sizes, whose footprint can be modelled or measured."""

    def __init__(self, op: Op, facts: Facts, sizes: Sizes, threads: int) -> None:
        self._op, self._facts, self._sizes, self._threads = op, facts, sizes, threads
        self._device = device_named(working_device(op))
        self._types = [var.type for var in (*op.operands, *op.results) if isinstance(var.type, TensorType)]
        self._depends_on_data = any(item.depends_on_data for item in self._types)
        self._hidden = hidden_scratch(op, sizes, threads) if self._device.name == HOST_SPACE else 0
        made = op.results if facts.allocates else ()
        self._made_bytes = sum(self._device.block_bytes(tensor_bytes(var, sizes)) for var in made)

    def estimated(self) -> Footprint:
        """Return the modelled footprint, on the heap wherever a measured one would be."""
        return self._modelled(self._why_not_probe() or self._why_outside())

    def measured(self, values: Mapping[Var, Any], budget: int | None, repeatable: bool = False) -> Footprint:
        """Probe the call within `budget`, or failing that model it. See `probe` for the other arguments."""
        if self._why_not_probe() or self._op.name in FETCHING:  # zeros cannot stand for a file
            return self.estimated()
        if not self._device.can_probe():
            return self._modelled(HeapReason.NO_ARENA)
        limit, outside = self._limit(budget), self._why_outside()
        try:
            if self._device.name != HOST_SPACE:
                self._foresee(values, limit)
            found = self._probed(values, limit, repeatable)
        except OverLimit as stop:
            estimate = self._extrapolated_scratch(stop, has_budget=budget is not None)
            return self._modelled(outside or HeapReason.TOO_LARGE, estimate)
        if found is None:
            return self._modelled(outside or HeapReason.PROBE_FAILED)
        return replace(found, hidden=self._hidden, unmeasured=outside)

    def scratch_in(self, footprint: Footprint) -> Scratch:
        """Return the most that a footprint of this call holds beyond the results."""
        aligned, requests = self._device.block_bytes, [event for event in footprint.events if event >= 0]
        taken = list(map(aligned, requests))
        levels = accumulate(aligned(event) if event >= 0 else -taken[~event] for event in footprint.events)
        total = max(levels, default=0) - self._made_bytes
        freed = [requests[~event] for event in footprint.events if event < 0]
        if freed and (workspace := self._device.workspace_bytes) and workspace in freed:
            return Scratch(total - aligned(workspace), has_workspace=True)
        return Scratch(total, has_workspace=False)

    def _why_not_probe(self) -> HeapReason | None:
        op = self._op
        if op.name in FETCHING:
            return fetching.HEAP_REASONS.get(op.name) if self._device.has_arena else HeapReason.NO_ARENA
        if op.name in ("lastuse.gradient", CUT) or adds_in_store(op):
            return HeapReason.GRADIENT
        if op.name == APPEND:  # at worst its caller makes a copy with room
            return HeapReason.RESULT
        if self._facts.opaque or self._facts.checks or not self._types:
            return HeapReason.HAS_EFFECTS
        if indexes_by_mask(op) or (self._depends_on_data and _symbols(op.results) - _symbols(op.operands)):
            return HeapReason.DEPENDS_ON_DATA
        if any(item.device == "meta" for item in self._types):
            return HeapReason.NO_ARENA
        if self._device.name != HOST_SPACE and self._facts.ordered:  # a draw, or a check of data
            return HeapReason.HAS_EFFECTS
        return None

    def _why_outside(self) -> HeapReason | None:
        if self._depends_on_data:
            return HeapReason.DEPENDS_ON_DATA
        return None if self._device.has_arena else HeapReason.NO_ARENA

    def _limit(self, budget: int | None) -> int:
        """Return the memory that a probe may take.

        Without a budget that is unbounded, since the real call takes as much, unless a size depends on data.
        """
        if budget is None and self._depends_on_data:
            return _ALWAYS_ALLOWED
        limit, ledger = sys.maxsize if budget is None else budget, ledger_of(torch.device(self._device.name))
        if ledger.limit_bytes is not None and (budget is not None or ledger is not HOST_LEDGER):
            limit = min(limit, ledger.room().free_bytes)  # planning has taken some
        return max(limit - (self._device.workspace_bytes if multiplies(self._op) else 0), _ALWAYS_ALLOWED)

    def _room(self, values: Mapping[Var, Any], limit: int) -> int:
        """What a probe's stand-ins and hidden scratch leave of the limit.

        On the host, zeros take memory only where they are written, and a scatter writes a single row.
        Elsewhere a stand-in takes all its span, with the gaps.
        """
        if self._device.name != HOST_SPACE:
            views = (with_narrow_gaps(item) for item in values.values() if isinstance(item, View))
            return limit - sum(self._device.block_bytes(item.span * itemsize(item.dtype)) for item in views)
        is_scatter = base_name(self._op.name).removesuffix("_") in (*SCATTERS, "lastuse.add_rows")
        costly = () if is_scatter else self._facts.writes
        return limit - self._hidden - sum(tensor_bytes(var, self._sizes) for var in costly)

    def _foresee(self, values: Mapping[Var, Any], limit: int) -> None:
        """Raise `OverLimit` if a miniature shows that a GPU's kernel would not fit, as it cannot be
        stopped.
        """
        left = self._room(values, limit) - self._made_bytes
        modelled = scratch(self._op, self._sizes, self._threads)
        if self._facts.is_view or modelled + unknown_scratch(self._op, self._sizes) <= left:
            return
        scaled = None if left < 0 else self._scaled_scratch()
        if (modelled if scaled is None else scaled.growing_bytes) > left:
            raise OverLimit

    def _probed(self, values: Mapping[Var, Any], limit: int, repeatable: bool) -> Footprint | None:
        if self._made_bytes > (room := self._room(values, limit)):
            raise OverLimit
        return probe(self._op, values, self._sizes, room, repeatable)

    def _extrapolated_scratch(self, stop: OverLimit, has_budget: bool) -> Scratch:
        """The scratch of a call that is too large to probe.

        A refusal names a budget that rests on it, so it errs on the high side. It does not depend on the
        probe's limit, unless the probe has shown it to be too low.
        """
        modelled, scaled = scratch(self._op, self._sizes, self._threads), self._scaled_scratch()
        if scaled is not None:
            grown = int(scaled.growing_bytes * _SCALING_MARGIN)
            estimate = max(modelled, grown, scratch_when_large(self._op, self._sizes))
        elif self._made_bytes and (has_budget or not self._depends_on_data):
            estimate = modelled + unknown_scratch(self._op, self._sizes)
        else:
            estimate = modelled
        least = stop.needed_bytes - self._made_bytes
        return Scratch(
            estimate if estimate >= least else estimate + _WRONG_BY * least,
            multiplies(self._op) if scaled is None else scaled.has_workspace,
        )

    def _scaled_scratch(self) -> Scratch | None:
        """The scratch of a small form of the call, with what grows scaled up. None if none can be probed."""
        op, sizes = self._op, self._sizes
        modelled = scratch(op, sizes, self._threads)
        touched = sum(item.bytes_at(sizes) for item in self._types)
        ratio = (touched + modelled) / (_ALWAYS_ALLOWED // _MINIATURE_SHARE)
        for small in miniatures(op, sizes, ratio):
            call = SizedCall(small.op, facts_of(small.op), sizes, self._threads)
            with suppress(OverLimit):
                found = call._probed(_as_typed(small.op, sizes), _ALWAYS_ALLOWED, repeatable=True)
                if found is None:
                    return None
                # Some scratch grows faster than any of the call's tensors, as that of attention does.
                growth = modelled / (scratch(small.op, sizes, self._threads) or inf)
                growing_bytes, has_workspace = call.scratch_in(found)
                return Scratch(int(max(small.ratio, growth) * growing_bytes), has_workspace)
        return None

    def _modelled(self, reason: HeapReason | None, estimate: Scratch | None = None) -> Footprint:
        op, facts, sizes = self._op, self._facts, self._sizes
        shared = tuple(op.operands.index(var) for var in facts.views if not facts.opaque)
        events: list[int] = []
        results = []
        for var in op.results:
            if not isinstance(var.type, TensorType):
                results.append(ResultStorage(None))
                continue
            own = len(events) if facts.allocates else None
            results.append(ResultStorage(View.of(var.type, sizes), own, shared))
            if facts.allocates:
                events.append(var.type.bytes_at(sizes))
        growing_bytes, has_workspace = estimate or Scratch(scratch(op, sizes, self._threads), multiplies(op))
        taken = [size for size in (growing_bytes, has_workspace and self._device.workspace_bytes) if size]
        events += [*taken, *(~nth for nth, _ in enumerate(taken, len(events)))]
        return Footprint(tuple(events), tuple(results), self._hidden, reason)


def _as_typed(op: Op, sizes: Sizes) -> dict[Var, View | None]:
    return {
        var: View.of(var.type, sizes) if isinstance(var.type, TensorType) else None for var in op.operands
    }


def _symbols(values: Sequence[Var]) -> set[str]:
    return {name for var in values for size in getattr(var.type, "shape", ()) for name in symbols_of(size)}
