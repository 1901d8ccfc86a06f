"""Rules for operators that work on each element, or reduce or scan along some dimensions."""

from __future__ import annotations

from collections.abc import Iterator

from lastuse.ir.operators import LOGSUMEXP, MAX, MEAN, MIN, SUM, Axis
from lastuse.ops.resolve import base_name
from lastuse.ops.rules.table import KernelCall, rule

_COMBINED = {"sum": SUM, "nansum": SUM, "mean": MEAN, "amax": MAX, "amin": MIN, "logsumexp": LOGSUMEXP}
_COMBINED |= {"any": MAX, "_is_any_true": MAX, "all": MIN, "_is_all_true": MIN, "count_nonzero": SUM}
_COMBINED_OVERLOADS = {"aten.max.default": MAX, "aten.min.default": MIN}


@rule(
    """
    _to_copy clone contiguous alias detach where.self where.Scalar where.ScalarSelf where.ScalarOther
    masked_fill gelu silu mish relu6 elu selu celu softplus leaky_relu hardtanh hardswish hardsigmoid
    log_sigmoid threshold softshrink hardshrink __and__ __or__ __xor__ rsub square floor_divide multiply
    divide subtract negative absolute isfinite isclose max.other min.other complex polar special_expit
    special_erf zeros_like ones_like full_like empty_like fill copy _prelu_kernel gelu_backward silu_backward
    mish_backward elu_backward softplus_backward leaky_relu_backward hardtanh_backward hardswish_backward
    hardsigmoid_backward threshold_backward tanh_backward sigmoid_backward native_dropout_backward
    log_sigmoid_forward log_sigmoid_backward hardshrink_backward softshrink_backward _prelu_kernel_backward
    rrelu_with_noise_backward _add_relu _conj _neg_view zero _dirichlet_grad _standard_gamma_grad
    """
)
def pointwise(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension, with the operands that do not broadcast along it."""
    for dim in range(call.result.rank if call.result else 0):
        yield call.axis(dim, **call.broadcast(dim))


@rule(
    """
    sum nansum mean amax amin logsumexp prod var std var_mean std_mean any all argmax argmin max.dim min.dim
    max.default min.default median.dim linalg_vector_norm norm count_nonzero nanmedian.dim mode kthvalue
    aminmax linalg_norm linalg_matrix_norm hash_tensor _is_all_true _is_any_true
    """
)
def reduction(call: KernelCall) -> Iterator[Axis]:
    """Tile along a dimension that is kept, or along a reduced one if partial results can be combined."""
    rank = call.type().rank
    reduced = call.dims("dim", rank)
    if call["dim"] == () and base_name(call.op.name) in ("any", "all"):
        return
    combined = _COMBINED_OVERLOADS.get(call.op.name) or _COMBINED.get(base_name(call.op.name))
    for dim in range(rank):
        if dim not in reduced:
            dropped = sum(other < dim for other in reduced) if call.out.rank < rank else 0
            yield call.axis(dim - dropped, self=dim)
        elif combined and (call.out.is_floating or combined != LOGSUMEXP):
            yield call.axis(combined, self=dim)


@rule(
    """
    softmax log_softmax _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    cumsum cumprod cummax cummin logcumsumexp sort argsort topk glu glu_backward flip roll diff cat concat
    slice narrow split split_with_sizes chunk slice_backward slice_scatter repeat_interleave.self_int fft_rfft
    fft_irfft fft_fft fft_ifft _fft_r2c _fft_c2c _fft_c2r _logcumsumexp unsafe_split unsafe_split_with_sizes
    rot90
    """
)
def along(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension but those that the call names, which are the only ones that it mixes."""
    rank = call.out.rank
    if all(getattr(var.type, "rank", rank) == rank for var in call.op.operands):
        for dim in call.other_dims("dims" if "dims" in call.given else "dim", rank):
            yield call.axis(dim, **call.everywhere(dim))


@rule("renorm _weight_norm_interface _weight_norm_interface_backward")
def by_slice(call: KernelCall) -> Iterator[Axis]:
    """Tile along the dimension that the call names, which is the only one that it does not mix."""
    if all(var.tensor.rank == call.out.rank > 0 for var in call.op.operands):
        yield call.axis(call["dim"] % call.out.rank, **call.everywhere(call["dim"] % call.out.rank))


@rule("tril triu")
def triangle(call: KernelCall) -> Iterator[Axis]:
    """Tile by matrix, and by rows if the diagonal is a constant that can be shifted."""
    for dim in range(call.out.rank - isinstance(call["diagonal"], int) * 1):
        if isinstance(call["diagonal"], int) or dim < call.out.rank - 2:
            yield call.axis(dim, self=dim)


@rule(
    """
    mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits
    """
)
def elementwise_loss(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension, combining the tiles' losses as the reduction says."""
    shape = call.type("self").shape
    if call.type("target").shape == shape:
        for dim in range(len(shape)):
            yield call.axis((dim, MEAN, SUM)[call["reduction"]], **call.broadcast(dim, shape=shape))


@rule(
    """
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
    binary_cross_entropy_backward
    """
)
def elementwise_loss_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile as a pointwise call, except for a mean: a tile would divide by the wrong size."""
    if call["reduction"] != 1:
        yield from pointwise(call)
