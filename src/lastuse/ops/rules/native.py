"""Rules for the products, convolutions and attention of lastuse's own kernels."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from lastuse.ir.caches import BLOCKWISE_ATTENTION
from lastuse.ir.operators import SUM, Axis, Window
from lastuse.ops.rules.table import KernelCall, rule


@rule("lastuse.product")
def product(call: KernelCall) -> Iterator[Axis]:
    """Tile by rows, by columns or whole panels, or along the summed dimension if there is no epilogue."""
    last = call.out.rank - 1
    for dim in range(last):
        yield call.axis(dim, input=dim, addend=dim)
    yield from _by_panels(call, last)
    if call.type("weight").rank == 2:
        yield call.axis(last, weight=0, bias=0, addend=last)
        if call["bias"] is None and call["addend"] is None and not call["activation"]:
            yield call.axis(SUM, input=last, weight=1)


@rule("lastuse.convolve")
def convolve(call: KernelCall) -> Iterator[Axis]:
    """Tile by sample, by whole panels of output channels, or in space with a halo."""
    yield call.axis(0, input=0, addend=0)
    if call.type("weight").shape[1] >= prod(call["kernel"]) * call.type().shape[1]:  # it has no groups
        yield from _by_panels(call, 1)
    for place in range(call.out.rank - 2):
        stride, padding = call["stride"][place], call["padding"][place]
        # An addend is cut like the result, which is like the input only if the two are of one size.
        if call["addend"] is None or (
            stride == 1 and call.type().shape[2 + place] == call.out.shape[2 + place]
        ):
            window = Window(stride=stride, before=padding, after=padding)
            yield call.axis(2 + place, window, input=2 + place, addend=2 + place)


@rule(BLOCKWISE_ATTENTION)
def blockwise_attention(call: KernelCall) -> Iterator[Axis]:
    """Tile by queries."""
    yield call.axis(2, query=2, **call.broadcast(2, "attn_mask"))


def _by_panels(call: KernelCall, dim: int) -> Iterator[Axis]:
    shape = call.type("weight").shape
    if len(shape) == 3 and shape[0] != 1 and shape[0] * shape[2] == call.out.shape[dim]:
        yield call.axis(dim, weight=0, bias=0, addend=dim)
