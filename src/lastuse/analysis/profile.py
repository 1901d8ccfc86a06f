"""The model of a block's cost: the bytes alive at each operation, and the time that it takes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from lastuse.analysis.aliases import Aliases
from lastuse.analysis.liveness import Liveness
from lastuse.ir.checker import size_bindings
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes, evaluate
from lastuse.ir.types import TensorType, aligned

_MOST_NESTED = 64  # analyses of nested blocks that are remembered


def bytes_of(var: Var, sizes: Sizes) -> int:
    """Return the aligned bytes of a dense tensor of this variable's type, or 0 for a non-tensor."""
    return aligned(var.type.bytes_at(sizes)) if isinstance(var.type, TensorType) else 0


@dataclass(frozen=True)
class MemoryProfile:
    """A block's modelled memory over time, in bytes beyond those alive on entry.

    `before` has an entry for each operation and one for the end. `during` adds each one's results and
    scratch.
    """

    liveness: Liveness
    before: list[int]
    during: list[int]

    @property
    def peak(self) -> int:
        """The most bytes that are alive during any operation."""
        return max(self.during, default=0)


def loop_bounds(loop: Op, sizes: Sizes) -> tuple[int, int]:
    """Return a loop's extent and step.

    An extent that depends on data is a variable, whose type has its size.
    """
    extent, step = (arg.type.size if isinstance(arg, Var) else arg for arg in loop.args)  # type: ignore[union-attr]
    return evaluate(extent, sizes), evaluate(step, sizes)


def iteration(loop: Op, sizes: Sizes, count: int, index: int = 0) -> Sizes:
    """Return the values of the symbols inside one trip of a loop."""
    params = loop.blocks[0].params
    values = dict(zip(params, (index, count), strict=True))
    return {**sizes, **{name: values[var] for name, (var, _) in size_bindings(params).items()}}


class Estimator:
    """The model of a block's memory and time.

    It remembers its analyses of nested blocks, which a search asks about many times.
    """

    def __init__(self, operators: Operators) -> None:
        self.operators = operators
        self.work = 0  # operations visited: a measure of effort that is the same on every run
        self._nested: dict[Block, Liveness] = {}

    def liveness(self, block: Block, given: Iterable[Var] = (), outer: Aliases | None = None) -> Liveness:
        """Analyse a block's liveness, and count that as work."""
        self.work += 4 * len(block.ops)
        return Liveness(block, self.operators, given, outer)

    def nested(self, block: Block) -> Liveness:
        """Return the liveness of a nested block, which is cached."""
        if block not in self._nested:
            if len(self._nested) > _MOST_NESTED:
                self._nested.clear()
            self._nested[block] = self.liveness(block)
        return self._nested[block]

    def profile(self, liveness: Liveness, sizes: Sizes) -> MemoryProfile:
        """Compute the bytes alive before and during each operation of a block."""
        ops = liveness.block.ops
        self.work += len(ops)
        changes, made = [0] * (len(ops) + 2), [0] * len(ops)
        for root, born in liveness.born.items():
            size = self.operators.held_bytes(root, sizes)
            changes[liveness.dies[root] + 1] -= size
            if born >= 0:
                changes[born + 1] += size
                made[born] += 0 if born in liveness.overwrites else size
        before = list(accumulate(changes))[:-1]
        views = [facts.is_view for facts in liveness.aliases.facts]
        during = [
            before[at] if views[at] else before[at] + self._inside(op, sizes, made[at])
            for at, op in enumerate(ops)
        ]
        return MemoryProfile(liveness, before, during)

    def peak(self, block: Block, sizes: Sizes) -> int:
        """Return the peak of a nested block."""
        return self.profile(self.nested(block), sizes).peak

    def _inside(self, op: Op, sizes: Sizes, made: int) -> int:
        if op.is_kernel:
            return made + self.operators.scratch(op, sizes)
        if op.name == "for":
            return self.peak(op.blocks[0], iteration(op, sizes, min(loop_bounds(op, sizes))))
        return max([made, *(self.peak(block, sizes) for block in op.blocks)])

    def seconds(self, ops: Iterable[Op], sizes: Sizes) -> float:
        """Return the modelled time of some operations. A branch counts as its slowest arm."""
        total = 0.0
        for op in ops:
            self.work += 1
            if op.is_kernel:
                total += self.operators.seconds(op, sizes)
            elif op.name == "for":
                total += self.loop_seconds(op, sizes, evaluate(op.args[1], sizes))
            else:
                total += max((self.seconds(block.ops, sizes) for block in op.blocks), default=0)
        return total

    def loop_seconds(self, loop: Op, sizes: Sizes, step: int) -> float:
        """Return the modelled time of a loop with this step, including a shorter last trip."""
        extent = loop_bounds(loop, sizes)[0]
        trips, rest = divmod(extent, step)
        parts = ((trips, step, trips // 2 * step), (bool(rest), rest, extent - rest))
        return sum(
            times * self.seconds(loop.blocks[0].ops, iteration(loop, sizes, count, index))
            for times, count, index in parts
            if times
        )
