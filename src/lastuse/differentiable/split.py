"""A capture of forward and backward, taken apart once for all the programs that are made of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lastuse.analysis.aliases import Aliases, facts_of
from lastuse.capture.capture import Capture
from lastuse.differentiable.linearity import is_linear
from lastuse.differentiable.seeds import restrict
from lastuse.differentiable.sources import sources_of
from lastuse.differentiable.thunks import Thunk, find_thunk
from lastuse.errors import CaptureError
from lastuse.ir.nodes import Block, Op, Var, variables
from lastuse.ir.sizes import Sizes
from lastuse.ops.table import TorchOperators


class Backward(NamedTuple):
    """A block from the gradients of some results to those of the inputs, and the latter by position."""

    block: Block
    gradients: dict[int, Var]
    reads: tuple[int, ...] = ()  # the positions of the inputs that it reads
    is_scalable: bool = False  # it may start from a gradient of 1, and have its results scaled afterwards


class SplitCapture:
    """The parts of a differentiable capture. Results and inputs are named by their positions.

    A *seed* is a result that can have a gradient.
    """

    def __init__(self, capture: Capture, sizes: Sizes) -> None:
        block, seeds = capture.block, capture.seeds
        count = len(block.results) - len(seeds) - len(capture.trained)
        self.block, self.inputs, self.results = block, frozenset(block.params), block.results[:count]
        self.incoming: dict[int, Var] = dict(zip(seeds, block.results[count:], strict=False))
        made = frozenset(self.incoming.values())
        start = next(at for at, op in enumerate(block.ops) if not made.isdisjoint(op.results))
        self.forward = Block(block.params, block.ops[:start], self.results)
        ops = tuple(op for op in block.ops[start:] if made.isdisjoint(op.results))
        self.backward = Block(tuple(self.incoming.values()), ops, block.results[count + len(seeds) :])
        self._trained = capture.trained
        self._restricted: dict[tuple[int, ...], Backward] = {(): Backward(Block((), ()), {})}
        self.operators = TorchOperators(measure=False)
        self.aliases = aliases = Aliases(block, self.operators)
        self.written = tuple(at for at, var in enumerate(block.params) if var in aliases.writers)
        self.draws = any(facts.ordered and not facts.checks for facts in aliases.facts[:start])

        self._holders = Counter(
            root for var in (*block.params, *variables(self.results)) for root in aliases.roots(var)
        )
        if any(self.is_visible(var) for facts in aliases.facts[start:] for var in facts.writes):
            raise CaptureError("a hook or a custom function changes a buffer or a result during backward")
        made_seeds = [self.results[at] for at in seeds if self.results[at] not in self.inputs]
        arguments = frozenset(block.params[: len(capture.passed)])
        self.views_an_argument = not arguments.isdisjoint(aliases.roots_of(variables(made_seeds)))
        self.forward_reads = positions_read(block.params, self.forward.ops, aliases)
        self.reads = positions_read(block.params, block.ops, aliases)
        self.sources = sources_of({at: self.results[at] for at in seeds}, self.forward, aliases)
        self.intermediates = set[int]().union(*self.sources.values())  # seeds from which others are made
        self.thunks: dict[int, Thunk] = {
            at: thunk
            for at, var in enumerate(self.results)
            if self.is_alone(at) and (thunk := find_thunk(var, self.forward, aliases, sizes))
        }

    def backward_from(self, seeds: tuple[int, ...]) -> Backward:
        """Restrict backward to the gradients of these results."""
        if seeds not in self._restricted:
            block = restrict(self.backward, [self.incoming[at] for at in seeds], self.aliases, self.operators)
            gradients = {at: var for at, var in zip(self._trained, block.results, strict=True) if var}
            block = replace(block, results=block.returned)
            reads = positions_read(self.block.params, block.ops, self.aliases)
            self._restricted[seeds] = Backward(block, gradients, reads, self._is_scalable(block))
        return self._restricted[seeds]

    def _is_scalable(self, backward: Block) -> bool:
        """Not so in float16, where the scale is what keeps small gradients from vanishing."""
        (seed, *others), made = backward.params, (var for op in backward.ops for var in op.results)
        if others or seed.tensor.numel != 1 or not seed.tensor.is_floating:
            return False
        if any(getattr(var.type, "dtype", "") == "float16" for var in (seed, *made)):
            return False
        has_effects = any(facts_of(op, self.operators).ordered for op in backward.ops)
        return not has_effects and is_linear(backward, self.aliases, self.operators)

    def is_alone(self, position: int) -> bool:
        """Whether a result is a tensor that shares its storage with no other result, and with no input."""
        var = self.results[position]
        roots = self.aliases.roots(var) if isinstance(var, Var) else ()
        return bool(roots) and all(self._holders[root] == 1 for root in roots)

    def is_visible(self, var: Var) -> bool:
        """Whether the caller has a tensor through which it could change `var`."""
        return any(self._holders[root] for root in self.aliases.roots(var))


def positions_read(values: Sequence[Var], ops: Iterable[Op], aliases: Aliases) -> tuple[int, ...]:
    """The positions of those `values` whose storage the operations use."""
    read = set(aliases.roots_of([var for op in ops if op.name != "drop" for var in op.uses]))
    return tuple(at for at, var in enumerate(values) if not read.isdisjoint(aliases.roots(var)))
