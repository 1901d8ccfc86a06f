"""Rewrite losses into forms that can be tiled, and that need only one table of log-probabilities.

For example,

    def @main(%logits: Tensor[(8, 99), float32], %labels: Tensor[(8,), int64]) {
      let %loss: Tensor[(), float32] = aten.cross_entropy_loss.default(%logits, %labels, none, 1, -100, 0.0);
      %loss
    }

becomes

      let %log_softmax: Tensor[(8, 99), float32] = aten.log_softmax.int(%logits, 1, none);
      let %total_weight: Tensor[(), float32] = lastuse.total_weight(%labels, none, -100, float32);
      let %loss: Tensor[(), float32] = aten.nll_loss_nd.default(%log_softmax, %labels, none, 2, -100);
      let %loss_1: Tensor[(), float32] = aten.div.Tensor(%loss, %total_weight);
      %loss_1
"""

from __future__ import annotations

from dataclasses import replace

from lastuse.analysis.aliases import aliases_in
from lastuse.analysis.splits import is_half
from lastuse.ir.builder import Builder, dense
from lastuse.ir.nodes import Block, Name, Op
from lastuse.ir.operators import Operators
from lastuse.ir.types import INT, tensor
from lastuse.passes.precision import converted

_NONE, _MEAN, _SUM = 0, 1, 2
_CROSS_ENTROPY = "aten.cross_entropy_loss.default"
_OVER_LABELS = frozenset(
    "cross_entropy_loss nll_loss nll_loss_nd nll_loss_forward nll_loss2d_forward".split()
)
# The gradients of elementwise losses, and which of their arguments is the reduction.
_REDUCTION_PLACES = {
    **dict.fromkeys(("mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward"), 3),
    "binary_cross_entropy_backward": 4,
}


def split_cross_entropy(block: Block) -> Block:
    """Split cross-entropy into `log_softmax` and `nll_loss`, so that the first can run in place.

    Torch calls the same two kernels, so the bits do not change.
    """
    ops: list[Op] = []
    for op in block.ops:
        if op.name == _CROSS_ENTROPY and op.args[5] == 0 and _has_labels(op):
            logits = op.args[0].tensor
            table = tensor(logits.dtype, logits.shape, logits.device)
            logs = Builder(op.source, ops).call("aten.log_softmax.int", table, op.args[0], 1, None)
            op = replace(op, name="aten.nll_loss_nd.default", args=(logs, *op.args[1:5]))
        ops.append(op)
    return block.with_ops(ops)


def _has_labels(op: Op) -> bool:
    return bool(op.args[0].tensor.rank >= 2 and op.args[1].tensor.rank < op.args[0].tensor.rank)


def divide_means_once(block: Block) -> Block:
    """Turn each mean loss into a sum, which can be tiled, and one division after it."""
    ops: list[Op] = []
    for op in block.ops:
        name = op.name.split(".")[1] if op.name.startswith("aten.") and op.results else ""
        if name in _OVER_LABELS and op.args[3] == _MEAN and _has_labels(op):
            _divide_loss(op, Builder(op.source, ops))
        elif name in _REDUCTION_PLACES and _is_mean_backward(op, _REDUCTION_PLACES[name]):
            _divide_gradient(op, _REDUCTION_PLACES[name], Builder(op.source, ops))
        else:
            ops.append(op)
    return block.with_ops(ops)


def _divide_loss(op: Op, builder: Builder) -> None:
    """Emit a loss as a sum and a division; in float32, since a half-precision sum could overflow."""
    loss, *reported = op.results
    wide = dense(loss.tensor, "float32") if is_half(loss) else loss.tensor
    total = builder.call("lastuse.total_weight", wide, op.args[1], op.args[2], op.args[4], Name(wide.dtype))
    unread = [var.with_type(var.type) for var in reported]
    if is_half(loss):
        each = loss.with_type(tensor(loss.tensor.dtype, op.args[1].tensor.shape, wide.device))
        builder.ops.append(replace(op.with_arg(3, _NONE), results=(each, *unread)))
        added = builder.call("aten.sum.default", wide, each, dtype=Name(wide.dtype))
        converted(builder, builder.call("aten.div.Tensor", wide, added, total), loss.tensor.dtype, loss)
    else:
        added = loss.with_type(wide)
        builder.ops.append(replace(op.with_arg(3, _SUM), results=(added, *unread)))
        builder.define(loss, "aten.div.Tensor", added, total)
    for var in reported:
        converted(builder, total, var.tensor.dtype, var)


def _is_mean_backward(op: Op, place: int) -> bool:
    """Return whether a mean's gradient may be divided first. In float16 that could underflow."""
    made = op.result.tensor
    alike = op.args[1].tensor.shape == made.shape
    return bool(op.args[place] == _MEAN and alike and made.dtype != "float16")


def _divide_gradient(op: Op, place: int, builder: Builder) -> None:
    made = op.result.tensor
    count = builder.call("aten.sym_numel.default", INT, op.args[1]) if made.depends_on_data else made.numel
    share = builder.call("aten.div.Scalar", op.args[0].type, op.args[0], count)
    builder.ops.append(op.with_arg(0, share).with_arg(place, _SUM))


def fuse_cross_entropy_backward(block: Block, operators: Operators) -> Block:
    """Fuse the backwards of `nll_loss` and `log_softmax`, to skip a table of mostly zeros."""
    aliases = aliases_in(block, operators)
    producers = {var: op for op in block.ops for var in op.results}
    ops: list[Op] = []
    for op in block.ops:
        inner = producers.get(op.args[0]) if op.name == "aten._log_softmax_backward_data.default" else None
        if (
            inner is None
            or not _fuses(op, inner)
            or not all(map(aliases.is_plain, (op.args[0], *inner.operands)))
        ):
            ops.append(op)
            continue
        builder = Builder(op.source, ops)
        scale, _, target, weight, reduction, ignored, total = inner.args
        if reduction == _MEAN:
            scale = builder.call("aten.div.Tensor", scale.type, scale, total)
        builder.define(
            op.result, "lastuse.cross_entropy_backward", op.args[1], scale, target, weight, ignored
        )
    return block.with_ops(ops)


def _fuses(op: Op, inner: Op) -> bool:
    logs = op.args[1].tensor
    return (
        inner.name == "aten.nll_loss_backward.default"
        and logs.rank == 2
        and op.args[2] % 2 == 1
        and logs.dtype == op.result.tensor.dtype
        and logs.dtype in ("float32", "float64")
    )
