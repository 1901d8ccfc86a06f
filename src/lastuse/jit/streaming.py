"""What happens around each run of a plan that has stored inputs or a limit on memory."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastuse.ir.caches import BLOCKWISE_ATTENTION
from lastuse.ir.fetching import GROUPED_PRODUCT, DiskRates, Stored
from lastuse.ir.nodes import Var
from lastuse.ir.operators import HeapReason
from lastuse.memory import access, page_cache, rates, scratch
from lastuse.memory.ahead import reading_ahead
from lastuse.memory.experts import experts_of, step_of
from lastuse.memory.ledger import HOST_LEDGER, Ledger, ledger_of
from lastuse.memory.pins import Demand, Pinnable
from lastuse.memory.recipes import Geometry, Recipe
from lastuse.memory.records import RecordRange, unpinned_spans
from lastuse.memory.room import Mover
from lastuse.memory.turns import Claim
from lastuse.memory.warming import warming
from lastuse.ops.fetching import ranges_read
from lastuse.plan.plan import Plan
from lastuse.plan.process import BUFFER_BYTES, Process
from lastuse.plan.traffic import Read, Traffic, fetches_of, traffic_of

_ANNOUNCING = (GROUPED_PRODUCT, BLOCKWISE_ATTENTION)  # their kernels say what they are about to read


class StoredInputs(NamedTuple):
    """The positions of the stored tensors among a call's inputs."""

    fetched: tuple[tuple[int, Stored], ...] = ()  # the program fetches these
    loaded: tuple[int, ...] = ()  # stored tensors that have storage by now, which the program is given

    @property
    def positions(self) -> set[int]:
        """All of them, fetched or loaded."""
        return {*(position for position, _ in self.fetched), *self.loaded}


class _Records:
    """The records of a plan's stored inputs, while those have these recipes."""

    def __init__(
        self, plan: Plan, weights: Mapping[Var, Tensor], recipes: list[Recipe | None], ledger: Ledger
    ) -> None:
        self.recipes, self._plan = recipes, plan
        self._recipes = {var: recipe for var, recipe in zip(weights, recipes, strict=True) if recipe}
        self._offsets = {var: int(weight.storage_offset()) for var, weight in weights.items()}
        self.stores = {record.store for recipe in self._recipes.values() for record in recipe.records}
        self.demand = Demand(_reads_of_pins(plan.process, weights))
        dense = [read.input for read in plan.process.traffic.reads if not read.is_sparse]
        if ledger is not HOST_LEDGER:  # what is pinned on a GPU is not read again
            dense = [var for var in dense if var not in plan.process.pinned]
        recipes_in_order = filter(None, map(self._recipes.get, dense))
        self.in_order = list(
            dict.fromkeys(record for recipe in recipes_in_order for record in recipe.records)
        )

    @cached_property
    def halves(self) -> tuple[list[RecordRange], list[RecordRange]]:
        """What every call reads, as it comes to it: before the program's cut, and after."""
        halves: tuple[list[RecordRange], list[RecordRange]] = [], []
        for fetch in fetches_of(self._plan.function.body, self._plan.sizes, self._recipes):
            recipe = self._recipes[fetch.input]
            view = Geometry(self._offsets[fetch.input] + fetch.offset, fetch.shape, fetch.strides)
            if view.offset + view.span <= recipe.count:  # strides are only expected ones
                halves[fetch.is_backward].extend(ranges_read(fetch.op, recipe, view))
        return halves


def _reads_of_pins(process: Process, weights: Mapping[Var, Tensor]) -> dict[Pinnable, float]:
    """How many times a call reads each. Experts are counted as they are used."""
    reads: defaultdict[Pinnable, float] = defaultdict(float)
    for read in process.traffic.reads:
        if not _can_pin(weight := weights[read.input], process.limit_bytes):
            continue
        if experts := _experts(read, weight):
            reads.update({record: 0 for own in experts for record in own.records if record not in reads})
        else:
            for pin in access.pins_of(weight):
                reads[pin] += read.bytes / max(process.bytes_in_file(read.input), 1)
    return {pin: round(count, 1) for pin, count in reads.items()}


def _can_pin(weight: Tensor, limit_bytes: int | None) -> bool:
    """Without the page cache a pin is a copy. That needs a limit to bound it, and would miss a write."""
    if not weight.is_cpu or not page_cache.is_forbidden() or (recipe := access.recipe_of(weight)) is None:
        return True
    return not recipe.is_direct or (limit_bytes is not None and not recipe.is_writable)


def _experts(read: Read, weight: Tensor) -> list[Recipe]:
    """Those of a grouped product, where each can be pinned by itself."""
    if read.op.name != GROUPED_PRODUCT or not weight.is_cpu or (recipe := access.recipe_of(weight)) is None:
        return []
    matrices = read.op.args[1].tensor
    is_static = all(isinstance(stride, int) for stride in matrices.strides)
    return (
        experts_of(recipe, step_of(Geometry(0, matrices.shape, matrices.strides)))
        if is_static and matrices.is_static
        else []
    )


class Streaming:
    """The work around each run of one plan. `growth_bytes` is what its first run adds for good."""

    def __init__(self, plan: Plan, stored: StoredInputs, growth_bytes: int) -> None:
        layout, params = plan.layout, plan.function.body.params
        self.ledger, self.has_run = _ledger_of(plan), False
        self._plan, self._peak_bytes, self._growth_bytes = plan, layout.peak_bytes, growth_bytes
        self._positions = {params[position]: position for position, _ in stored.fetched}
        self._loaded, self._parameter_count = stored.loaded, len(params)
        saved = (item for item in layout.trace.allocations if item.outside is HeapReason.SAVED)
        self._saved_bytes = sum(item.size for item in saved if item.space == layout.space)
        self._announces = any(op.name in _ANNOUNCING for op in plan.function.body.walk())
        self._records: _Records | None = None
        if self.ledger is HOST_LEDGER:
            scratch.reserve(plan.process.traffic.activations)

    @property
    def needed_bytes(self) -> int:
        """What the next run adds to the process, at most."""
        return self._peak_bytes + self._growth_bytes

    @contextmanager
    def around(self, inputs: list[Any], is_backward: bool) -> Iterator[None]:
        """Reserve the run's memory in the ledger, and read its weights ahead, inside a block."""
        records = self._records_of(inputs)
        for store in records.stores:
            store.check_unchanged()
        needed = self.needed_bytes - (self._held_for_backward(inputs) if is_backward else 0)
        is_direct = not page_cache.is_used()
        buffers = (
            BUFFER_BYTES
            if is_direct and self.ledger is HOST_LEDGER and (records.stores or self._announces)
            else 0
        )
        claim = Claim(needed, records.demand, buffers, is_backward=is_backward)
        with self.ledger.reserve(claim, Mover(self.ledger).move_loose), ExitStack() as stack:
            if not is_direct:
                stack.enter_context(warming(records.in_order))
            elif claim.buffer_bytes:
                spans = unpinned_spans(records.halves[is_backward])
                stack.enter_context(reading_ahead(spans, claim.buffer_bytes, self._announces))
            for position in self._loaded:
                inputs[position] = access.ordinary(inputs[position])
            yield
        self._growth_bytes, self.has_run = 0, True

    def _held_for_backward(self, inputs: Sequence[Any]) -> int:
        """The part of the plan's peak that forward has left, and that the ledger therefore measures."""
        saved = (item for item in inputs[self._parameter_count :] if type(item) is Tensor)
        return min(sum(item.nbytes for item in saved if not access.is_in_scratch(item)), self._saved_bytes)

    def _records_of(self, inputs: Sequence[Any]) -> _Records:
        recipes = [access.recipe_of(inputs[position]) for position in self._positions.values()]
        if (known := self._records) is not None and known.recipes == recipes:
            return known
        weights = {var: inputs[position] for var, position in self._positions.items()}
        self._records = known = _Records(self._plan, weights, recipes, self.ledger)
        return known


def disk_rates(weights: Iterable[Tensor], has_scratch: bool) -> DiskRates:
    """Return the speeds of the disks, by which to plan a call with these stored inputs."""
    if page_cache.is_used():
        return DiskRates()
    records = [record for recipe in filter(None, map(access.recipe_of, weights)) for record in recipe.records]
    if rate := rates.of_stores({record.store for record in records}):
        rate *= sum(record.count for record in records) / sum(record.nbytes for record in records)
    return DiskRates(rate, rates.of_scratch() if has_scratch else None)


def in_process(
    plan: Plan, stored: Mapping[Var, Stored], limit: int | None, own_bytes: int, inputs: Sequence[Any] = ()
) -> Plan:
    """Add to a plan the figures of its process, which holds `own_bytes` besides what the plan counts.

    An estimate has no `inputs`.
    """
    ledger, body = _ledger_of(plan), plan.function.body
    weights = {var: item for var, item in zip(body.params, inputs, strict=False) if var in stored}
    recipes = {
        var: recipe for var, item in weights.items() if item.is_cpu and (recipe := access.recipe_of(item))
    }
    sizes = {var: item.element_bytes for var, item in stored.items()}
    if inputs and ledger is HOST_LEDGER:
        page_cache.check_room(plan.peak_bytes + plan.context.growth_bytes)
    caches = {body.params[position] for position in plan.context.fetched} - stored.keys()
    traffic = traffic_of(body, plan.sizes, sizes, caches) if stored or limit else Traffic()
    rate = rates.of_stores({record.store for recipe in recipes.values() for record in recipe.records})
    process = Process(limit, own_bytes + ledger.space.spare_bytes(limit), sizes, traffic, rate)
    pinnable = {var for var in stored if var not in weights or _can_pin(weights[var], limit)}
    by_parts = {
        read.input for read in traffic.reads if read.input in weights and _experts(read, weights[read.input])
    }
    return replace(plan, process=process.with_pins(plan.resident_bytes + plan.peak_bytes, pinnable, by_parts))


def measured_own_bytes(plan: Plan, growth_bytes: int) -> int:
    """Measure what the process holds besides what the plan counts. Off Linux that is taken as 0."""
    if (ledger := _ledger_of(plan)) is HOST_LEDGER and sys.platform != "linux":
        return 0
    return max(ledger.held_bytes() + growth_bytes - plan.resident_bytes - plan.context.held_bytes, 0)


def _ledger_of(plan: Plan) -> Ledger:
    return ledger_of(torch.device(plan.layout.space))
