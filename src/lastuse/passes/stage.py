"""The pass manager, which runs a table of passes on a block.

At the INFO level it logs their times. At DEBUG it also prints and checks the IR after each.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

from lastuse.errors import ProgramError
from lastuse.ir.checker import check
from lastuse.ir.nodes import Block, Function, Op, Var, map_blocks
from lastuse.ir.operators import Operators
from lastuse.ir.printer import function_text
from lastuse.ir.sizes import Sizes

if TYPE_CHECKING:
    from lastuse.passes.native.products import Native

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PassContext:
    """The information that a pass may use besides its block."""

    operators: Operators
    sizes: Sizes = field(default_factory=dict)
    exact: bool = False
    native: Native | None = None
    ones: tuple[Var, ...] = ()  # inputs known to hold nothing but ones
    weights: tuple[Var, ...] = ()  # inputs that may be folded and packed
    borrowed: frozenset[Var] = frozenset()


@dataclass(frozen=True)
class Pass:
    """A named rewrite of a block, and the condition under which it runs."""

    name: str
    run: Callable[[Block, PassContext], Block]
    when: Callable[[PassContext], bool] = lambda _: True


def inexact(context: PassContext) -> bool:
    """Return whether passes that change the rounding may run."""
    return not context.exact


@dataclass(frozen=True)
class Stage:
    """A named list of passes that run in order.

    With `inside`, which gives the context within an operation, nested blocks go through the stage first.
    """

    name: str
    passes: tuple[Pass, ...]
    inside: Callable[[Op, PassContext], PassContext] | None = None

    def run(self, block: Block, context: PassContext) -> Block:
        """Run each pass whose condition holds, and return the final block."""
        if not _log.isEnabledFor(logging.INFO):
            return self._run_quietly(block, context)
        times: list[tuple[str, float]] = []
        for step in self._steps(context):
            start = perf_counter()
            block = step.run(block, context)
            times.append((step.name, 1e3 * (perf_counter() - start)))
            if _log.isEnabledFor(logging.DEBUG):
                _print_and_check(f"{self.name}/{step.name}", Function("main", block, context.borrowed))
        _log.info(
            "%s: %.1f ms, %d operations (%s)",
            self.name,
            sum(milliseconds for _, milliseconds in times),
            sum(1 for _ in block.walk()),
            ", ".join(f"{name} {milliseconds:.1f}" for name, milliseconds in times),
        )
        return block

    def _run_quietly(self, block: Block, context: PassContext) -> Block:
        for step in self._steps(context):
            block = step.run(block, context)
        return block

    def _steps(self, context: PassContext) -> Iterator[Pass]:
        if self.inside:
            yield Pass("nested_blocks", self._run_nested)
        yield from (step for step in self.passes if step.when(context))

    def _run_nested(self, block: Block, context: PassContext) -> Block:
        assert self.inside is not None
        return block.with_ops(
            map_blocks(op, partial(self._run_quietly, context=self.inside(op, context))) if op.blocks else op
            for op in block.ops
        )


def _print_and_check(name: str, function: Function) -> None:
    _log.debug("after %s:\n%s", name, function_text(function))
    try:
        check(function)
    except ProgramError as error:
        raise ProgramError(f"after the pass {name}: {error}") from error
