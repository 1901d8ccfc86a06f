"""The order of the passes. The budget search runs between `prepare` and `finish`."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from lastuse.ir.nodes import Block, Function, Var, map_blocks
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes
from lastuse.passes.accumulate import distribute_sums
from lastuse.passes.attention import restore_attention
from lastuse.passes.dead_code import remove_dead_code
from lastuse.passes.dropout import split_dropout
from lastuse.passes.in_place import reuse_in_place
from lastuse.passes.losses import divide_means_once, fuse_cross_entropy_backward, split_cross_entropy
from lastuse.passes.purify import purify
from lastuse.passes.release import release
from lastuse.passes.shape_only import replace_shape_only
from lastuse.passes.slices import detach_small_results, hoist_slices
from lastuse.passes.unread_results import drop_unread_results
from lastuse.passes.views import simplify_views


def canonicalise(block: Block, operators: Operators) -> Block:
    """The same kernels on the same data, in the forms that the other passes know."""
    block = purify(split_dropout(_nested(block, canonicalise, operators)), operators)
    return drop_unread_results(remove_dead_code(simplify_views(block, operators), operators))


def as_eager(block: Block, operators: Operators, ones: Iterable[Var]) -> Block:
    """Undo what capture made worse, in a canonical block."""
    block = _nested(block, as_eager, operators, ())
    return remove_dead_code(restore_attention(block, operators, ones), operators)


def prepare(block: Block, operators: Operators, sizes: Sizes, exact: bool) -> Block:
    """Rewrites that cost no time. Without `exact`, some change the rounding."""
    block = split_cross_entropy(_nested(block, prepare, operators, sizes, exact))
    if not exact:
        block = divide_means_once(fuse_cross_entropy_backward(block, operators))
        block = distribute_sums(remove_dead_code(block, operators), operators)
    block = replace_shape_only(remove_dead_code(block, operators), operators)
    block = hoist_slices(remove_dead_code(block, operators), operators, exact)
    return detach_small_results(block, operators, sizes)


def finish(function: Function, operators: Operators) -> Function:
    return release(function.with_body(reuse_in_place(function.body, operators)))


def _nested(block: Block, stage: Callable[..., Block], *args: object) -> Block:
    """The arms and loop bodies that the model wrote go through each stage as the model does."""
    return block.with_ops(map_blocks(op, lambda inner: stage(inner, *args)) for op in block.ops)
