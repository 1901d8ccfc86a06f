"""The order of the tensor passes.

The budget search runs between `prepare` and `finish`, with `native.freeze` before it and `native.selection`
after it. The arms and loop bodies that the model wrote go through each stage as the model does.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from lastuse.ir.nodes import Block, Function, Var
from lastuse.ir.operators import Operators
from lastuse.passes.accumulate import distribute_sums
from lastuse.passes.attention import restore_attention
from lastuse.passes.counts import spell_out_counts
from lastuse.passes.dead_code import remove_dead_code
from lastuse.passes.diagonals import hoist_diagonals
from lastuse.passes.dropout import split_attention_dropout, split_dropout, split_fused_dropout
from lastuse.passes.gpu_forms import (
    define_saved_statistics,
    plain_batch_norm,
    unify_attention,
    wait_for_downloads,
)
from lastuse.passes.group_norms import lay_out_group_norms
from lastuse.passes.heads import repeat_heads
from lastuse.passes.in_place import reuse_in_place
from lastuse.passes.lookups import hoist_lookups
from lastuse.passes.losses import divide_means_once, fuse_cross_entropy_backward, split_cross_entropy
from lastuse.passes.masks import leave_rows_in_place
from lastuse.passes.native.widen import widen_attention
from lastuse.passes.purify import purify, purify_pieces
from lastuse.passes.recurrent import drop_workspaces
from lastuse.passes.release import release
from lastuse.passes.segments import segment_buffers
from lastuse.passes.shape_only import replace_shape_only
from lastuse.passes.signals import name_frames, trim_by_padding
from lastuse.passes.slices import detach_small_results, hoist_slices
from lastuse.passes.stage import Pass, PassContext, Stage, inexact
from lastuse.passes.unread_results import drop_unread_results
from lastuse.passes.views import simplify_views
from lastuse.passes.work_buffers import split_work_buffers

_DEAD_CODE = Pass("dead_code", lambda block, context: remove_dead_code(block, context.operators))


def _split_work_buffers(block: Block, context: PassContext) -> Block:
    """What was done to a buffer in place can then be brought into plain forms too."""
    split = split_work_buffers(block, context.operators)
    return block if split is block else CANONICALISE.run(split, context)


CANONICALISE = Stage(
    "canonicalise",
    (
        Pass("split_dropout", lambda block, context: split_dropout(block, context.operators)),
        Pass("drop_workspaces", lambda block, _: drop_workspaces(block)),
        Pass("name_frames", lambda block, _: name_frames(block)),
        Pass("purify", lambda block, context: purify(block, context.operators)),
        Pass("simplify_views", lambda block, context: simplify_views(block, context.operators)),
        _DEAD_CODE,
        Pass("unify_attention", lambda block, _: unify_attention(block)),
        Pass("wait_for_downloads", lambda block, _: wait_for_downloads(block)),
        Pass("drop_unread_results", lambda block, _: drop_unread_results(block)),
    ),
    inside=lambda _, context: context,
)
AS_EAGER = Stage(
    "as_eager",
    (
        Pass(
            "restore_attention",
            lambda block, context: restore_attention(block, context.operators, context.ones),
        ),
        _DEAD_CODE,
    ),
    inside=lambda _, context: replace(context, ones=()),
)
PREPARE = Stage(
    "prepare",
    (
        Pass("split_work_buffers", _split_work_buffers, when=inexact),
        Pass("purify_pieces", lambda block, context: purify_pieces(block, context.operators), when=inexact),
        Pass("plain_batch_norm", lambda block, _: plain_batch_norm(block), when=inexact),
        Pass("split_fused_dropout", lambda block, _: split_fused_dropout(block), when=inexact),
        Pass(
            "split_attention_dropout",
            lambda block, context: split_attention_dropout(block, context.operators, context.sizes),
            when=inexact,
        ),
        Pass("repeat_heads", lambda block, context: repeat_heads(block, context.operators), when=inexact),
        Pass(
            "widen_attention",
            lambda block, context: widen_attention(block, context.operators, context.native),
            when=inexact,
        ),
        Pass("split_cross_entropy", lambda block, _: split_cross_entropy(block)),
        Pass(
            "fuse_cross_entropy_backward",
            lambda block, context: fuse_cross_entropy_backward(block, context.operators),
            when=inexact,
        ),
        Pass("divide_means_once", lambda block, _: divide_means_once(block), when=inexact),
        Pass("spell_out_counts", lambda block, _: spell_out_counts(block), when=inexact),
        Pass(
            "hoist_diagonals", lambda block, context: hoist_diagonals(block, context.operators), when=inexact
        ),
        replace(_DEAD_CODE, when=inexact),
        Pass(
            "leave_rows_in_place",
            lambda block, context: leave_rows_in_place(block, context.operators, context.sizes),
            when=inexact,
        ),
        Pass(
            "hoist_lookups",
            lambda block, context: hoist_lookups(block, context.operators, context.sizes),
            when=inexact,
        ),
        Pass(
            "trim_by_padding", lambda block, context: trim_by_padding(block, context.operators), when=inexact
        ),
        Pass(
            "distribute_sums", lambda block, context: distribute_sums(block, context.operators), when=inexact
        ),
        _DEAD_CODE,
        Pass("replace_shape_only", lambda block, context: replace_shape_only(block, context.operators)),
        _DEAD_CODE,
        Pass(
            "segment_buffers", lambda block, context: segment_buffers(block, context.operators), when=inexact
        ),
        Pass("hoist_slices", lambda block, context: hoist_slices(block, context.operators, context.exact)),
        Pass(
            "detach_small_results",
            lambda block, context: detach_small_results(block, context.operators, context.sizes),
        ),
    ),
    inside=lambda _, context: context,
)
FINISH = Stage(
    "finish",
    (
        Pass("lay_out_group_norms", lambda block, _: lay_out_group_norms(block)),
        Pass("define_saved_statistics", lambda block, _: define_saved_statistics(block)),
        Pass("in_place", lambda block, context: reuse_in_place(block, context.operators)),
        Pass("release", lambda block, context: release(Function("main", block, context.borrowed)).body),
    ),
)


def canonicalise(block: Block, operators: Operators) -> Block:
    """Bring a captured block into the forms that the other passes know, without changing any result."""
    return CANONICALISE.run(block, PassContext(operators))


def as_eager(block: Block, operators: Operators, ones: Iterable[Var]) -> Block:
    """Undo what capture made worse than eager, in a canonical block."""
    return AS_EAGER.run(block, PassContext(operators, ones=tuple(ones)))


def prepare(block: Block, context: PassContext) -> Block:
    """Apply the rewrites that come before the budget search. Without `exact`, some change the rounding."""
    return PREPARE.run(block, context)


def finish(function: Function, operators: Operators) -> Function:
    """Make calls in-place and place the drops, after which a function is ready to run."""
    return function.with_body(FINISH.run(function.body, PassContext(operators, borrowed=function.borrowed)))
