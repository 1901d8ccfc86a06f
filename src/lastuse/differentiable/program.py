"""The program of a differentiable call: forward and backward, planned as one function.

`training/program.py` has that of `train_step`, and says why the two differ.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from lastuse.differentiable.gradients import NewTotals
from lastuse.differentiable.split import SplitCapture
from lastuse.differentiable.thunks import Thunk
from lastuse.ir.builder import Builder, dense
from lastuse.ir.checks import CHECK
from lastuse.ir.cut import CUT
from lastuse.ir.nodes import Argument, Block, Function, Op, Source, Var, variables
from lastuse.ir.types import HOST
from lastuse.jit.call import BoundCall
from lastuse.passes.gradients import Gradient, add_to_totals
from lastuse.plan.eager import Recording
from lastuse.plan.plan import Context, Plan

_UNREAD = "a large result that is made only if it is read belongs to its reader, outside the budget"


class Order(Enum):
    """Where a program hands control to its caller. No loop can span that point."""

    CUT = auto()  # between forward and backward
    AHEAD = auto()  # at the end: backward runs at once from a gradient of 1, and is scaled later
    REPLAY = auto()  # at the start: forward is made again, for the sake of backward alone


@dataclass(frozen=True)
class Joint:
    """The variant that is forward, and backward from the `seeds`.

    The caller gets each result, or the inputs of its thunk if it is deferred, and then what each written
    input was before the call. Backward adds the gradients to totals that the caller hands out.

    Under accumulation some totals are `existing`. They are the last inputs, and count from the start.
    """

    seeds: tuple[int, ...]
    split: SplitCapture = field(compare=False)
    unread: tuple[int, ...] = ()  # the results that are deferred
    order: Order = Order.CUT
    existing: tuple[int, ...] = ()

    @cached_property
    def deferred(self) -> dict[int, Thunk]:
        """The thunk of each result that is deferred, by its position."""
        return {at: self.split.thunks[at] for at in self.unread}

    def host(self, call: BoundCall, plan: Plan) -> NewTotals | None:
        """The object that hands out the totals, if backward runs ahead. With a cut, it comes in there."""
        return NewTotals(tuple(call.inputs)) if self.order is Order.AHEAD else None

    def lower(self, call: BoundCall, context: Context) -> tuple[Function, Context]:
        """Build the function to plan, and add to what its plan reports."""
        host, params = Var("host", HOST), self.split.block.params
        backward = self.split.backward_from(self.seeds)
        ops, results = self._before_backward(host, backward.block.params)
        gradients = {at: Gradient(params[at], value) for at, value in backward.gradients.items()}
        stored = (gradients.keys() & context.fetched) - set(self.existing)
        additions, totals, _ = add_to_totals(self.split.backward.ops, gradients, host, stored, self.existing)
        ops += [*backward.block.ops, *additions]
        inputs = (*params, *map(totals.pop, self.existing), *([host] if self.order is Order.AHEAD else []))
        body = Block(inputs, tuple(ops), (*results, *(var for at, var in totals.items() if at not in stored)))
        context = replace(
            context,
            assumptions=(*context.assumptions, *([_UNREAD] if self.deferred else [])),
            recording=self._recording(call, backward.block),
            held_bytes=context.held_bytes + sum(call.inputs[at].nbytes for at in self.existing),
        )
        return Function("main", body, frozenset(inputs)), context

    def _before_backward(self, host: Var, incoming: tuple[Var, ...]) -> tuple[list[Op], tuple[Argument, ...]]:
        """Forward and the seeds' gradients, and what of them lasts to the end of the program."""
        split, ops = self.split, self.split.forward.ops
        builder = Builder(ops[-1].source if ops else Source())
        cut = Op(CUT, ((), ()), results=(host, *incoming), source=builder.source, unpack=True)
        if self.order is Order.REPLAY:
            return [cut, *(op for op in ops if op.name != CHECK)], incoming  # the call has passed them
        handed = self._forward(builder)
        if self.order is Order.AHEAD:
            builder.define(incoming[0], "aten.ones_like.default", split.results[self.seeds[0]])
            return builder.ops, handed
        written = tuple(split.block.params[at] for at in split.written)
        # The caller holds what it gets. With its root beside it, no view is traded for a copy.
        held = (*variables(handed), *split.aliases.roots_of(list(variables(handed))), *incoming)
        return [*builder.ops, replace(cut, args=(handed, written))], tuple(dict.fromkeys(held))

    def _forward(self, builder: Builder) -> tuple[Argument, ...]:
        """Appends forward, and returns what the caller gets."""
        split = self.split

        def copy(var: Var) -> Var:
            return builder.call("aten.clone.default", dense(var.tensor), var)

        before = [copy(split.block.params[at]) for at in split.written]
        builder.ops += split.forward.ops
        handed: list[Argument] = []
        for position, result in enumerate(split.results):
            if thunk := self.deferred.get(position):
                handed += [copy(var) if self.copies(thunk, var) else var for var in thunk.inputs]
            else:
                handed.append(result)
        return (*handed, *before)

    def copies(self, thunk: Thunk, var: Var) -> bool:
        """Whether the program hands over a copy of one of a thunk's inputs."""
        return var in thunk.small and self.split.is_visible(var)

    def _recording(self, call: BoundCall, backward: Block) -> Recording:
        """Eager's run of forward and of this backward."""
        block, forward = self.split.block, self.split.forward
        made = {op.results for op in backward.ops if op.results}
        kept = [at for at, op in enumerate(block.ops) if at < len(forward.ops) or op.results in made]
        held = {var: bisect_left(kept, until) for var, until in call.capture.held.items()}
        params, results = (*forward.params, *backward.params), (*forward.results, *backward.results)
        return Recording(Block(params, (*forward.ops, *backward.ops), results), held, len(backward.results))
