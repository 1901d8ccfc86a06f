"""Check a finished plan. This shares no analysis with the planner, and trusts none of its lifetimes.

It plays the program through, counting references to each allocation as the runtime will, and keeps its
own list of the bytes in use and its own total for each space. What a kernel allocates is taken from its
recorded footprints.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass, field

from lastuse.errors import ProgramError
from lastuse.ir.checker import check
from lastuse.ir.devices import HOST_SPACE
from lastuse.ir.nodes import Block, Function, Op, Var
from lastuse.ir.printer import op_text
from lastuse.ir.types import ALIGNMENT, is_tensor
from lastuse.plan.layout import HEAP, WHOLE, Layout, Slot

_Key = tuple[int, int]  # an instruction, and the rank of an allocation inside it


def verify(function: Function, layout: Layout) -> None:
    """Check a plan, and raise `ProgramError` naming the two buffers or the instruction at fault."""
    check(function)
    for sample in range(max(map(len, layout.trace.footprints.values()), default=1)):
        _Player(function, layout, sample).play()


@dataclass
class _Counts:
    """The verifier's reference counts, and the memory in use, at one point of a program."""

    holds: dict[Var, frozenset[_Key]] = field(default_factory=dict)
    references: dict[_Key, int] = field(default_factory=dict)
    in_use: list[tuple[int, int, int, _Key]] = field(default_factory=list)  # block, start, end; sorted
    heap_bytes: Counter[str] = field(default_factory=Counter)  # by space, beyond what there was on entry

    def copy(self) -> _Counts:
        return _Counts(dict(self.holds), dict(self.references), list(self.in_use), self.heap_bytes.copy())


class _Player:
    """An abstract interpreter that plays a plan through and checks each access."""

    def __init__(self, function: Function, layout: Layout, sample: int) -> None:
        self._function, self._layout, self._sample = function, layout, sample
        self._ops = list(function.body.walk())
        self._numbers = {op: number for number, op in enumerate(self._ops)}
        self._slots = {(slot.allocation.instruction, slot.allocation.nth): slot for slot in layout.placed}
        self._slots.update({(-1, nth): Slot(item) for nth, item in enumerate(layout.trace.handed_over)})
        self._state = _Counts()

    def play(self) -> None:
        body = self._function.body
        self._state.holds = dict.fromkeys(body.params, frozenset())
        for nth, given in enumerate(self._layout.trace.handed_over):
            assert given.var is not None
            self._state.references[-1, nth] = 0
            self._hold(given.var, frozenset([(-1, nth)]))
        self._block(body)
        for var, keys in self._state.holds.items():
            if is_tensor(var.type) and var not in body.returned and var not in self._function.borrowed:
                raise ProgramError(f"the plan is wrong: %{var.name} is never dropped")
            for key in keys:
                if self._slots[key].block != HEAP and self._slots[key].offset != WHOLE:
                    raise self._fault(
                        f"the result {self._name(key)} lies in memory that is used again", key[0]
                    )

    def _block(self, block: Block) -> None:
        self._state.holds.update({var: frozenset() for var in block.params if var not in self._state.holds})
        for op in block.ops:
            self._require(op.operands, self._numbers[op])
            if op.name == "drop":
                for var in op.args:
                    self._drop(var, op)
            elif op.is_kernel:
                self._kernel(op)
            else:
                self._nested(op)
        self._require(block.returned, None)

    def _require(self, values: tuple[Var, ...], number: int | None) -> None:
        for var in values:
            if var not in self._state.holds:
                raise self._fault(f"%{var.name} is used after it is dropped", number)

    def _drop(self, var: Var, op: Op) -> None:
        self._require((var,), self._numbers[op])
        if var in self._function.borrowed:
            raise self._fault(f"%{var.name} is borrowed, but is dropped", self._numbers[op])
        self._let_go(self._state.holds.pop(var))

    def _nested(self, op: Op) -> None:
        """After a branch, whatever either arm gives is taken to be alive."""
        entry, given = self._state, [frozenset[_Key]()] * len(op.results)
        for block in op.blocks:
            self._state = entry.copy()
            self._block(block)
            for place, value in enumerate(block.results[: len(given)]):
                given[place] |= self._state.holds[value] if isinstance(value, Var) else frozenset()
            lost = [var for var in entry.holds if var not in self._state.holds]
            if op.name != "if" and lost:
                raise self._fault(
                    f"%{lost[0].name} is dropped in a loop that did not make it", self._numbers[op]
                )
        after, self._state = self._state, entry
        for var, keys in zip(op.results, given, strict=True):
            for key in keys - entry.references.keys():
                entry.references[key] = 0
                entry.heap_bytes[self._slots[key].allocation.space] += self._heap_bytes(key)
                if self._slots[key].block != HEAP:
                    insort(entry.in_use, self._range(key))
            self._hold(var, keys)
        moved = {var for block in op.blocks for var in block.returned}
        for var in [var for var in entry.holds if var not in op.results]:
            if var not in after.holds or (var in moved and self._is_moved(var, op)):
                self._let_go(entry.holds.pop(var))

    def _is_moved(self, var: Var, op: Op) -> bool:
        """An arm that returns a value which nothing later mentions has handed its reference on."""
        last = self._numbers[op] + sum(1 for block in op.blocks for _ in block.walk())
        later = any(var in other.operands for other in self._ops[last + 1 :])
        return not (later or var in self._function.borrowed or var in self._function.body.returned)

    def _kernel(self, op: Op) -> None:
        number = self._numbers[op]
        seen = self._layout.trace.footprints.get(number)
        if not seen:
            return self._state.holds.update(dict.fromkeys(op.results, frozenset()))
        footprint = seen[min(self._sample, len(seen) - 1)]
        made: list[_Key] = []
        for event in footprint.events:
            if event >= 0:
                made.append((number, len(made)))
                self._take(made[-1], event)
                self._count(made[-1], footprint.hidden)
            else:
                self._let_go(frozenset([made[~event]]))
        for var, stored in zip(op.results, footprint.results, strict=True):
            own = [] if stored.allocation is None else [made[stored.allocation]]
            self._hold(
                var, frozenset(own).union(*(self._state.holds[op.operands[at]] for at in stored.operands))
            )
        return self._let_go(frozenset(made) - {made[~event] for event in footprint.events if event < 0})

    def _range(self, key: _Key) -> tuple[int, int, int, _Key]:
        slot = self._slots[key]
        return slot.block, max(slot.offset, 0), max(slot.offset, 0) + slot.size, key

    def _take(self, key: _Key, size: int) -> None:
        slot: Slot | None = self._slots.get(key)
        if slot is None or size > slot.size:
            raise self._fault(f"allocation {key[1]} of {size} bytes has no slot that large", key[0])
        self._state.references[key] = 1
        if slot.block == HEAP or not slot.size:
            return
        block, start, end, _ = mine = self._range(key)
        if start % ALIGNMENT or end > self._layout.block_sizes[block]:
            raise self._fault(f"{self._name(key)} is misaligned or lies outside its block", key[0])
        place = bisect_left(self._state.in_use, mine)
        for other in self._state.in_use[max(place - 1, 0) : place + 1]:
            if other[0] == block and other[1] < end and start < other[2]:
                raise self._fault(
                    f"{self._name(key)} overlaps {self._name(other[3])}, which is alive", key[0]
                )
        self._state.in_use.insert(place, mine)

    def _heap_bytes(self, key: _Key) -> int:
        slot = self._slots[key]
        return slot.size if slot.block == HEAP or slot.offset == WHOLE else 0

    def _count(self, key: _Key, hidden_bytes: int) -> None:
        space = self._slots[key].allocation.space
        self._state.heap_bytes[space] += self._heap_bytes(key)
        beside = self._layout.arena_bytes + hidden_bytes if space == HOST_SPACE else 0
        held, peak = self._state.heap_bytes[space] + beside, self._layout.peaks[space]
        if held > peak:
            raise self._fault(f"with {self._name(key)}, {space} holds {held} bytes, not {peak}", key[0])

    def _hold(self, var: Var, keys: frozenset[_Key]) -> None:
        self._state.holds[var] = keys
        for key in keys:
            self._state.references[key] += 1

    def _let_go(self, keys: frozenset[_Key]) -> None:
        state = self._state
        for key in keys:
            state.references[key] -= 1
            if not state.references[key]:
                del state.references[key]
                state.heap_bytes[self._slots[key].allocation.space] -= self._heap_bytes(key)
                place = bisect_left(state.in_use, self._range(key))
                if state.in_use[place : place + 1] == [self._range(key)]:
                    del state.in_use[place]

    def _name(self, key: _Key) -> str:
        var = self._slots[key].allocation.var
        return f"{f'%{var.name}' if var else 'scratch'} (allocation {key[1]} of instruction {key[0]})"

    def _fault(self, message: str, number: int | None) -> ProgramError:
        where = (
            "" if number is None else f"\n  {op_text(self._ops[number])}\n  from {self._ops[number].source}"
        )
        return ProgramError(f"the plan is wrong: {message}{where}")
