"""Rules for convolution, pooling and resampling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lastuse.ir.nodes import Op
from lastuse.ir.operators import SUM, Axis, Window
from lastuse.ir.types import TensorType
from lastuse.ops.resample import RESAMPLE, RESAMPLE_BACKWARD
from lastuse.ops.resolve import arguments, base_name
from lastuse.ops.rules.table import KernelCall, rule


def _at(values: Any, place: int, default: Any = 1) -> Any:
    """One spatial dimension's entry of a list that may be empty or give one value for all."""
    return default if not values else values[place if len(values) > 1 else 0]


def _convolution_window(call: KernelCall, place: int, transposed: bool) -> Window | None:
    span = _at(call["dilation"], place) * (call.type("weight").shape[2 + place] - 1)
    stride, padding = _at(call["stride"], place), call["padding"]
    padding = (
        {"valid": 0, "same": (span + 1) // 2}[padding] if isinstance(padding, str) else _at(padding, place, 0)
    )
    if not all(isinstance(item, int) for item in (span, stride, padding)):
        return None
    if not transposed:
        return Window(stride=stride, before=padding, after=padding)
    reach = max(span + 1 - padding - stride, 0)
    return Window(spread=stride, before=reach, after=reach + _at(call["output_padding"], place, 0))


@rule("convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, by channels or whole groups, or in space with a halo."""
    rank = call.out.rank
    if call.type("weight").rank != rank:
        return
    transposed = bool(call["transposed"]) or "transpose" in call.op.name
    yield call.axis(0, input=0)
    if call["groups"] == 1:
        yield call.axis(1, weight=int(transposed), bias=0)
        yield call.axis(SUM, input=1, weight=int(not transposed))
    elif isinstance(call["groups"], int):
        yield replace(call.axis(1, input=1, weight=0, bias=0), groups=call["groups"])
    for dim in range(2, rank):
        if window := _convolution_window(call, dim - 2, transposed):
            yield call.axis(dim, window, input=dim)


@rule("convolution_backward")
def convolution_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, by channels or whole groups, and in space if only the weight's is wanted."""
    yield call.axis([0, SUM, SUM], grad_output=0, input=0)
    transposed = call["transposed"]
    if call["groups"] == 1:
        yield call.axis([SUM, int(transposed), 0], grad_output=1, weight=int(transposed))
        yield call.axis([1, int(not transposed), SUM], input=1, weight=int(not transposed))
    elif isinstance(call["groups"], int):
        yield replace(call.axis([1, 0, 0], grad_output=1, input=1, weight=0), groups=call["groups"])
    if tuple(call["output_mask"]) == (False, True, False):
        for dim in range(2, call.out.rank):
            if window := _convolution_window(call, dim - 2, transposed=False):
                yield call.axis(SUM, replace(window, counted=int(transposed)), grad_output=dim, input=dim)


def _spatial_rank(call: KernelCall) -> int:
    name = base_name(call.op.name)
    return next((rank for rank in (1, 2, 3) if f"{rank}d" in name), 2)


@rule(
    """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d max_pool1d_with_indices
    max_pool2d_with_indices max_pool3d_with_indices max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward
    _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward max_unpool2d
    max_unpool3d fractional_max_pool2d_backward fractional_max_pool3d_backward
    reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    _upsample_lanczos2d_aa _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward
    _upsample_lanczos2d_aa_backward
    """
)
def by_plane(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample and by channel."""
    for dim in range(call.out.rank - _spatial_rank(call)):
        yield call.axis(dim, **call.everywhere(dim))


@rule("fractional_max_pool2d fractional_max_pool3d")
def fractional_pooling(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample and by channel, if each plane has its own random numbers."""
    if call.type("random_samples").shape[:2] == call.out.shape[: -_spatial_rank(call)]:
        yield from by_plane(call)


@rule("max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d")
def pooling(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, by channel, or in space with a halo."""
    yield from by_plane(call)
    first = call.out.rank - _spatial_rank(call)
    for place in range(_spatial_rank(call)):
        kernel = _at(call["kernel_size"], place)
        stride, padding = _at(call["stride"], place, kernel), _at(call["padding"], place, 0)
        if isinstance(stride, int) and isinstance(padding, int):
            window = Window(stride, before=padding, after=padding + (stride - 1) * bool(call["ceil_mode"]))
            yield call.axis(first + place, window, self=first + place)


_RESAMPLINGS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d
"""


@rule(_RESAMPLINGS)
def resampling(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, by channel, or by output rows.

    The input is cut too only when the scale is a power of two, where positions are exact from any start.
    """
    yield from by_plane(call)
    reach = 0 if "nearest" in call.op.name else 2 if "cubic" in call.op.name else 1
    for dim in range(2, call.out.rank) if call.op.name.endswith(".vec") and not call["align_corners"] else ():
        for spread in (1, 2, 4, 8, 16, 32):
            scaled = _at(call["scale_factors"], dim - 2, spread) == spread
            if scaled and call.out.shape[dim] == spread * call.type().shape[dim]:
                yield call.axis(dim, Window(1, spread, reach * spread, reach * spread), input=dim)
    for dim in _resampled_dims(call, call.type(), call.out):
        yield call.axis(dim)


@rule(" ".join(f"{name}_backward" for name in _RESAMPLINGS.split()))
def resampling_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, by channel, or by the output's rows with a sum."""
    yield from by_plane(call)
    for dim in _resampled_dims(call, call.out, call.type()):
        yield call.axis(SUM, grad_output=dim)


def _resampled_dims(call: KernelCall, before: TensorType, after: TensorType) -> list[int]:
    """List the dimensions along which `ops.resample` can make some output rows from the whole input.

    Where a size stays or doubles although its scale says otherwise, torch's kernels differ.
    """
    sizes = list(zip(before.shape[2:], after.shape[2:], scales_of(call.op), strict=True))
    is_ambiguous = any(scale not in (None, k) and new == k * old for old, new, scale in sizes for k in (1, 2))
    if is_ambiguous or not before.is_floating or not all(isinstance(item[2], float | None) for item in sizes):
        return []
    return [] if "nearest" in call.op.name and before.rank == 3 else list(range(2, before.rank))


@rule(f"{RESAMPLE} {RESAMPLE_BACKWARD}")
def resampled_rows(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample and by channel."""
    for dim in (0, 1):
        yield call.axis(dim, **call.everywhere(dim))


@rule("pixel_shuffle pixel_unshuffle")
def shuffle(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension, with proportional parts of the operand and the result."""
    for dim in range(call.out.rank):
        yield call.axis(dim, self=dim)


@rule("im2col col2im")
def patches(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, by channel, and along a signal, whose patches form a single row or column."""
    is_folding = call.out.rank > call.type().rank
    image, columns = (call.out, call.type()) if is_folding else (call.type(), call.out)
    for dim in range(image.rank - 2):
        yield call.axis(dim, self=dim)
    for place in (0, 1) if image.is_static else ():
        size, stride, padding, dilation = (
            _at(call[name], place) for name in ("kernel_size", "stride", "padding", "dilation")
        )
        dim, span = image.rank - 2 + place, dilation * (size - 1) + 1
        if columns.shape[-1] != (count := (image.shape[dim] + 2 * padding - span) // stride + 1):
            continue
        if is_folding:
            before, after = span - stride - padding, image.shape[dim] + padding - count * stride
            yield call.axis(dim, Window(1, stride, max(before, 0), max(after, 0)), self=columns.rank - 1)
        else:
            yield call.axis(columns.rank - 1, Window(stride, 1, padding, padding), self=dim)


@rule("reflection_pad1d replication_pad1d")
def signal_padding(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, by channel, or along the signal with a halo."""
    yield from by_plane(call)
    if all(isinstance(end, int) and end >= 0 for end in call["padding"]):
        yield call.axis(call.out.rank - 1, Window(1, 1, *call["padding"]), self=call.out.rank - 1)


@rule("channel_shuffle")
def beside_channels(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension but the channels."""
    for dim in (0, *range(2, call.out.rank)):
        yield call.axis(dim, self=dim)


@rule("affine_grid_generator")
def affine_grid(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample."""
    yield call.axis(0, theta=0)


@rule("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sampling(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, by channel, or by the grid's positions."""
    yield call.axis(0, input=0, grid=0)
    yield call.axis(1, input=1)
    for dim in range(2, call.out.rank):
        yield call.axis(dim, grid=dim - 1)


@rule("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sampling_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, by channel or by the grid's positions, summing the gradient that is shared."""
    yield call.axis(0, **call.everywhere(0))
    yield call.axis([1, SUM], grad_output=1, input=1)
    for dim in range(2, call.type().rank):
        yield call.axis([SUM, dim - 1], grad_output=dim, grid=dim - 1)


def scales_of(op: Op) -> tuple[float | None, ...]:
    """Return the scale of an `upsample_*` call for each spatial dimension, or None where it has none."""
    given = arguments(op)
    listed = tuple(value for name, value in given.items() if name.startswith("scales"))
    return listed or given["scale_factors"] or (None,) * (op.result.tensor.rank - 2)
