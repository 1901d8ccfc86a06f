"""What happens around each run of a plan that has stored inputs or a limit on memory."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastuse.ir.fetching import Stored
from lastuse.ir.nodes import Var
from lastuse.ir.operators import HeapReason
from lastuse.memory import access, scratch
from lastuse.memory.ahead import reading_ahead
from lastuse.memory.ledger import HOST_LEDGER, Ledger, ledger_of
from lastuse.memory.pins import Pinnable
from lastuse.memory.recipes import Recipe
from lastuse.memory.records import Record
from lastuse.memory.room import Mover
from lastuse.memory.store import Store
from lastuse.memory.turns import Claim
from lastuse.plan.plan import Plan
from lastuse.plan.process import Process
from lastuse.plan.traffic import Traffic, traffic_of


class StoredInputs(NamedTuple):
    """Positions among a call's inputs."""

    fetched: tuple[tuple[int, Stored], ...] = ()  # the program fetches these
    loaded: tuple[int, ...] = ()  # stored tensors that have storage by now, which the program is given

    @property
    def positions(self) -> set[int]:
        return {*(position for position, _ in self.fetched), *self.loaded}


class _Records(NamedTuple):
    """The records of a plan's stored inputs, while those have these recipes."""

    recipes: list[Recipe | None]
    stores: set[Store]
    pins: list[Pinnable]  # the best first
    in_order: list[Record]  # those that every call reads, as it comes to them


class Streaming:
    """One plan's dealings with the ledger. `growth_bytes` is what its first run adds for good."""

    def __init__(self, plan: Plan, stored: StoredInputs, growth_bytes: int) -> None:
        layout, params = plan.layout, plan.function.body.params
        self.ledger, self.has_run = _ledger_of(plan), False
        self._process, self._peak_bytes, self._growth_bytes = plan.process, layout.peak_bytes, growth_bytes
        self._positions = {params[position]: position for position, _ in stored.fetched}
        self._loaded, self._parameter_count = stored.loaded, len(params)
        saved = (item for item in layout.trace.allocations if item.outside is HeapReason.SAVED)
        self._saved_bytes = sum(item.size for item in saved if item.space == layout.space)
        self._records: _Records | None = None
        if self.ledger is HOST_LEDGER:
            scratch.reserve(plan.process.traffic.activations)

    @property
    def needed_bytes(self) -> int:
        """What the next run adds to the process, at most."""
        return self._peak_bytes + self._growth_bytes

    @contextmanager
    def around(self, inputs: list[Any], is_backward: bool) -> Iterator[None]:
        records = self._records_of(inputs)
        for store in records.stores:
            store.check_unchanged()
        needed = self.needed_bytes - (self._held_for_backward(inputs) if is_backward else 0)
        claim = Claim(needed, records.pins, is_backward=is_backward)
        with self.ledger.reserve(claim, Mover(self.ledger).move_loose), reading_ahead(records.in_order):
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
        pairs = zip(self._positions, recipes, strict=True)
        records = {var: recipe.records if recipe else () for var, recipe in pairs}
        dense = [read.input for read in self._process.traffic.reads if not read.is_sparse]
        if self.ledger is not HOST_LEDGER:  # what is pinned on a GPU is not read again
            dense = [var for var in dense if var not in self._process.pinned]
        self._records = known = _Records(
            recipes,
            stores={record.store for found in records.values() for record in found},
            pins=[
                pin for var in self._process.pinned for pin in access.pins_of(inputs[self._positions[var]])
            ],
            in_order=list(dict.fromkeys(record for var in dense for record in records[var])),
        )
        return known


def in_process(plan: Plan, stored: Mapping[Var, Stored], limit: int | None, own_bytes: int) -> Plan:
    """The plan in a process that holds `own_bytes` besides what the plan counts."""
    traffic = traffic_of(plan.function.body, plan.sizes, stored) if stored or limit else Traffic()
    process = Process(limit, own_bytes + _ledger_of(plan).space.spare_bytes(limit), stored, traffic)
    return replace(plan, process=process.with_pins(plan.resident_bytes + plan.peak_bytes))


def measured_own_bytes(plan: Plan, growth_bytes: int) -> int:
    """Only Linux says what a process holds."""
    if (ledger := _ledger_of(plan)) is HOST_LEDGER and sys.platform != "linux":
        return 0
    return max(ledger.held_bytes() + growth_bytes - plan.resident_bytes - plan.context.held_bytes, 0)


def _ledger_of(plan: Plan) -> Ledger:
    return ledger_of(torch.device(plan.layout.space))
