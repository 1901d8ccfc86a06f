"""Rules for normalisation, recurrent layers and losses over classes."""

from __future__ import annotations

from collections.abc import Iterator

from lastuse.ir.operators import MEAN, SUM, Axis
from lastuse.ir.recurrent import LSTM_LAYER, LSTM_LAYER_BACKWARD, RECURRENT_BACKWARD
from lastuse.ops.rules.table import KernelCall, rule

_NONE, _MEAN = 0, 1


@rule("layer_norm native_layer_norm rms_norm _fused_rms_norm")
def layer_norm(call: KernelCall) -> Iterator[Axis]:
    """Tile along the dimensions that are not normalised."""
    for dim in range(call.out.rank - len(call["normalized_shape"])):
        yield call.axis(dim, input=dim)


@rule("native_layer_norm_backward")
def layer_norm_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by rows, summing the gradients of the weight and the bias."""
    for dim in range(call.type("input").rank - len(call["normalized_shape"])):
        yield call.axis([dim, SUM, SUM], grad_out=dim, input=dim, mean=dim, rstd=dim)


@rule("_fused_rms_norm_backward")
def rms_norm_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by rows, summing the weight's gradient."""
    for dim in range(call.type("input").rank - len(call["normalized_shape"])):
        yield call.axis([dim, SUM], grad_out=dim, input=dim, rstd=dim)


@rule("group_norm native_group_norm instance_norm")
def group_norm(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample."""
    yield call.axis(0, input=0)


@rule("native_group_norm_backward")
def group_norm_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, summing the gradients of the weight and the bias."""
    yield call.axis([0, SUM, SUM], grad_out=0, input=0, mean=0, rstd=0)


@rule("batch_norm native_batch_norm _native_batch_norm_legit_no_training")
def batch_norm(call: KernelCall) -> Iterator[Axis]:
    """Tile by channel, and with fixed statistics along any other dimension too."""
    yield call.axis([1, 0, 0][: len(call.op.results)], **{**call.everywhere(0), "input": 1})
    if not call["training"] and len(call.op.results) == 1:
        for dim in (0, *range(2, call.out.rank)):
            yield call.axis(dim, input=dim)


@rule("lastuse.normalize")
def normalize(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension, since the statistics are given."""
    yield call.axis(1, **{**call.everywhere(0), "input": 1})
    for dim in (0, *range(2, call.out.rank)):
        yield call.axis(dim, input=dim)


@rule("native_batch_norm_backward")
def batch_norm_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by channel, and with fixed statistics by sample too."""
    yield call.axis([1, 0, 0], **{**call.everywhere(0), "grad_out": 1, "input": 1})
    if not call["train"]:
        yield call.axis([0, SUM, SUM], grad_out=0, input=0)


@rule("prelu")
def prelu(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension but the channels."""
    for dim in range(call.out.rank):
        if dim != 1:
            yield call.axis(dim, self=dim)


@rule("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def recurrent(call: KernelCall) -> Iterator[Axis]:
    """Tile by sequence."""
    batch = 0 if call["batch_first"] else 1
    yield call.axis([batch, 1, 1][: len(call.op.results)], input=batch, hx=1)


@rule(RECURRENT_BACKWARD)
def recurrent_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by sequence, summing the weights' gradients. Only inputs and states have rank 3."""
    batches = [1 if var.tensor.rank == 3 else None for var in call["tensors"]]
    yield call.axis([batches[at] or SUM for at in call["wanted"]], tensors=batches, gradients=1)


@rule(f"{LSTM_LAYER} {LSTM_LAYER_BACKWARD}")
def lstm_layer(call: KernelCall) -> Iterator[Axis]:
    """Tile by sequence, in backward summing the weights' gradients."""
    if call.op.name == LSTM_LAYER:
        yield call.axis([1, 0, 0], input=1, hx=0, cx=0)
    else:
        given = [dim for dim, var in zip((1, 0, 0), call["gradients"], strict=True) if var is not None]
        yield call.axis([1, SUM, SUM, SUM, SUM, 0, 0], input=1, hx=0, cx=0, gradients=given)


@rule("cross_entropy_loss nll_loss nll_loss_nd nll_loss_forward nll_loss2d_forward")
def class_loss(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample or position, except for a mean over labels, which `passes.losses` makes a sum first."""
    rank, reduction = call.type("self").rank, call["reduction"]
    labelled = call.type("target").rank < rank
    if rank < 2 or (reduction == _MEAN and labelled):
        return
    for dim in (0, *range(2, rank)):
        row = max(dim - 1, 0)
        results = [(row, MEAN, SUM)[reduction], SUM][: len(call.op.results)]
        yield call.axis(results, self=dim, target=row if labelled else dim)


@rule("multi_margin_loss multilabel_margin_loss_forward")
def margin_loss(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample."""
    if call.type().rank == 2 and call.rank("target"):
        yield call.axis([(0, MEAN, SUM)[call["reduction"]], 0][: len(call.op.results)], self=0, target=0)


@rule("multi_margin_loss_backward multilabel_margin_loss_backward")
def margin_loss_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, except for a mean: a tile would divide by the wrong size."""
    if call.out.rank == 2 and call.rank("target") and call["reduction"] != _MEAN:
        rows = 0 if call["reduction"] == _NONE else None
        yield call.axis(0, grad_output=rows, self=0, target=0, is_target=0)


@rule("_native_multi_head_attention _transformer_encoder_layer_fwd")
def fused_layer(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample. A mask of type 0 is the same for all of the batch."""
    masks = 0 if call["mask_type"] else None
    if call.type().rank == 3 and (call["mask"] is None or call["mask_type"] is not None):
        yield call.axis(0, src=0, query=0, key=0, value=0, mask=masks)


@rule("nll_loss_backward nll_loss2d_backward")
def class_loss_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample or position."""
    for dim in (0, *range(2, call.out.rank)) if call.out.rank >= 2 else ():
        row = max(dim - 1, 0)
        yield call.axis(dim, grad_output=row if call["reduction"] == _NONE else None, self=dim, target=row)


@rule("lastuse.cross_entropy_backward")
def cross_entropy_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by rows."""
    yield call.axis(0, self=0, scale=0 if call.type("scale").rank else None, target=0)
