"""Walk a finished program with real sizes, and list every allocation with its lifetime.

A loop is walked for its first, its last full and its last tile, and a branch through both arms. An
allocation is named by its instruction and its rank there, and gets the largest size and life seen.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from lastuse.analysis.profile import iteration, loop_bounds
from lastuse.ir.cut import find_cut
from lastuse.ir.devices import HOST_SPACE, space_of, working_device
from lastuse.ir.nodes import Argument, Block, Function, Op, Var
from lastuse.ir.operators import Footprint, HeapReason, Operators, View
from lastuse.ir.sizes import Sizes, evaluate
from lastuse.ir.types import SizeType, TensorType


@dataclass(eq=False, slots=True)
class Allocation:
    """One request for memory, with its size and lifetime.

    Alive in `[lower, upper)`, on a clock that ticks once an allocation. `var` is None for scratch.
    """

    instruction: int
    nth: int
    size: int = 0
    var: Var | None = None
    outside: HeapReason | None = None  # why it cannot be in the arena
    end: tuple[int, int] = (0, 0)  # the instruction that frees it, and its allocations by then
    lower: int = 0
    upper: int = 0
    escaped_to: str = ""  # the operator, where the reason is `ESCAPED`
    space: str = HOST_SPACE

    @property
    def why_outside(self) -> str:
        """The sentence for a report; empty if it can be in the arena."""
        if self.outside is HeapReason.ESCAPED:
            return f"{self.escaped_to} {self.outside}"
        return self.outside.value if self.outside else ""


@dataclass
class Trace:
    """Every allocation of a program, in order.

    `handed_over` are the inputs that the call frees; they were alive before it began.
    """

    instructions: list[Op]
    allocations: list[Allocation] = field(default_factory=list)
    handed_over: list[Allocation] = field(default_factory=list)
    footprints: dict[int, Sequence[Footprint]] = field(default_factory=dict)
    ticks: list[int] = field(default_factory=list)  # the time at which each instruction starts, and the end


class _Value(NamedTuple):
    """A tensor during the walk: its view, and the allocations that it may lie in."""

    view: View
    storage: frozenset[Allocation]


def trace(function: Function, operators: Operators, sizes: Sizes) -> Trace:
    """List a finished function's allocations and their lifetimes, at these sizes."""
    return _Walk(function, operators).run(sizes)


class _Walk:
    """The walk that makes a `Trace`."""

    def __init__(self, function: Function, operators: Operators) -> None:
        self._function, self._operators = function, operators
        self._trace = Trace(list(function.body.walk()))
        self._numbers = {op: number for number, op in enumerate(self._trace.instructions)}
        self._allocations: dict[tuple[int, int], Allocation] = {}
        self._values: dict[Var, Any] = {}

    def run(self, sizes: Sizes) -> Trace:
        body, result = self._function.body, self._trace
        self._bind(body.params, sizes)
        for var in body.params:
            if var not in self._function.borrowed and isinstance(var.type, TensorType):
                given = Allocation(-1, 0, var.type.bytes_at(sizes), var, space=space_of(var.type.device))
                result.handed_over.append(given)
                self._values[var] = _Value(self._values[var].view, frozenset([given]))
        self._block(body, sizes)
        for allocation in self._storage(body.returned):
            allocation.end = (len(result.instructions), 1)
            if allocation.outside is not HeapReason.DEPENDS_ON_DATA:
                allocation.outside = HeapReason.RESULT
        if (cut := find_cut(result.instructions)) is not None:
            for allocation in self._allocations.values():
                if allocation.instruction < cut < allocation.end[0]:
                    allocation.outside = allocation.outside or HeapReason.SAVED
        counts = [0] * len(result.instructions)
        for instruction, nth in self._allocations:
            counts[instruction] = max(counts[instruction], nth + 1)
        result.ticks = list(accumulate((max(count, 1) for count in counts), initial=0))
        result.allocations = [self._allocations[key] for key in sorted(self._allocations)]
        for item in (*result.allocations, *result.handed_over):
            item.lower = result.ticks[item.instruction] + item.nth if item.instruction >= 0 else 0
            item.upper = max(result.ticks[item.end[0]] + item.end[1], item.lower + 1)
        return result

    def _bind(self, values: tuple[Var, ...], sizes: Sizes) -> None:
        for var in values:
            if isinstance(var.type, TensorType):
                self._values[var] = _Value(View.of(var.type, sizes), frozenset())
            else:
                self._values[var] = evaluate(var.type.size, sizes) if isinstance(var.type, SizeType) else None

    def _storage(self, values: tuple[Argument, ...]) -> frozenset[Allocation]:
        held = (self._values.get(var) for var in values if isinstance(var, Var))
        return frozenset().union(*(value.storage for value in held if isinstance(value, _Value)))

    def _block(self, block: Block, sizes: Sizes) -> None:
        for op in block.ops:
            if op.is_kernel:
                self._kernel(op, sizes)
            elif op.name == "drop":
                end = self._numbers[op], 0
                for allocation in self._storage(op.args):
                    allocation.end = max(allocation.end, end)
                for var in op.args if block is self._function.body else ():  # an arm's other side may read it
                    del self._values[var]
            elif op.name == "for":
                self._loop(op, sizes)
            else:
                self._branches(op, sizes)

    def _loop(self, op: Op, sizes: Sizes) -> None:
        extent, step = loop_bounds(op, sizes)
        starts = range(0, extent, step)
        for index in dict.fromkeys((*starts[:1], *starts[-2:])):
            inner = iteration(op, sizes, min(step, extent - index), index)
            self._bind(op.blocks[0].params, inner)
            self._block(op.blocks[0], inner)

    def _branches(self, op: Op, sizes: Sizes) -> None:
        for block in op.blocks:
            self._bind(block.params, sizes)
            self._block(block, sizes)
        self._bind(op.results, sizes)
        for place, var in enumerate(op.results):
            if isinstance(var.type, TensorType):
                storage = self._storage(tuple(block.results[place] for block in op.blocks))
                self._values[var] = _Value(self._values[var].view, storage)

    def _kernel(self, op: Op, sizes: Sizes) -> None:
        number, values = self._numbers[op], [self._values[var] for var in op.operands]
        operands = [value.view if isinstance(value, _Value) else value for value in values]
        footprint = self._operators.footprint(op, operands, sizes)
        if footprint not in (seen := self._trace.footprints.get(number, ())):
            self._trace.footprints[number] = (*seen, footprint)
        made = self._allocate(number, footprint)
        for var, stored in zip(op.results, footprint.results, strict=True):
            own = [] if stored.allocation is None else [made[stored.allocation]]
            storage = self._storage(tuple(op.operands[place] for place in stored.operands)).union(own)
            self._values[var] = stored.view and _Value(stored.view, storage)
            for allocation in own:
                allocation.var = allocation.var or var
        facts = self._operators.facts(op)
        if facts.opaque:
            for allocation in self._storage(facts.escapes):
                if allocation.outside is None:
                    allocation.outside, allocation.escaped_to = HeapReason.ESCAPED, op.name

    def _allocate(self, number: int, footprint: Footprint) -> list[Allocation]:
        made: list[Allocation] = []
        unclaimed = set()
        scratch_space = working_device(self._trace.instructions[number])
        spaces = {item.allocation: space_of(item.view.device) for item in footprint.results if item.view}
        for event in footprint.events:
            if event < 0:
                made[~event].end = max(made[~event].end, (number, len(made)))
                unclaimed.discard(~event)
                continue
            allocation = self._allocations.setdefault((number, len(made)), Allocation(number, len(made)))
            allocation.space = spaces.get(len(made), scratch_space)
            taken = self._operators.device(allocation.space).block_bytes(event)
            allocation.size = max(allocation.size, taken)
            allocation.outside = allocation.outside or footprint.unmeasured
            unclaimed.add(len(made))
            made.append(allocation)
        results = {stored.allocation for stored in footprint.results}
        for nth in unclaimed:
            made[nth].end = max(made[nth].end, (number, len(made)))
            if nth not in results and footprint.results:
                made[nth].outside = made[nth].outside or HeapReason.KEPT_BY_KERNEL
        return made
