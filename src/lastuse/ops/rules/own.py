"""Rules for what lastuse's own passes bring in: online reductions, packed masks and grouped products."""

from __future__ import annotations

from collections.abc import Iterator

from lastuse.ir.fetching import GROUPED_PRODUCT, STREAMED_PRODUCT
from lastuse.ir.online import EXPONENTIALS, EXTREME, MOMENTS
from lastuse.ir.operators import SUM, Axis
from lastuse.ir.types import TensorType, itemsize
from lastuse.ops.bits import draws_in_pieces
from lastuse.ops.grouped import ADD_GROUPED_PRODUCT
from lastuse.ops.rules.table import KernelCall, rule


@rule(f"{MOMENTS} {EXPONENTIALS} {EXTREME}")
def summary(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension, merging the summaries if it is a reduced one."""
    reduced = call.dims("dim", call.type().rank)
    for dim in range(call.type().rank):
        if dim in reduced:
            yield call.axis(call.op.name, self=dim)
        else:
            yield call.axis(dim + 1, self=dim)


@rule("lastuse.total_weight")
def total_weight(call: KernelCall) -> Iterator[Axis]:
    """Tile by labels, and sum."""
    for dim in range(call.type("target").rank):
        yield call.axis(SUM, target=dim)


@rule("lastuse.draw_bits")
def draw_bits(call: KernelCall) -> Iterator[Axis]:
    """Tile along the outermost dimension, where alone tiles follow one another in the generator's stream."""
    dim = next((dim for dim, size in enumerate(call.out.shape[:-1]) if size != 1), None)
    if dim is not None and draws_in_pieces():
        yield call.axis(dim)


@rule("lastuse.unpack_bits")
def unpack_bits(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension."""
    for dim in range(call.out.rank):
        yield call.axis(dim, self=dim)


@rule("_grouped_mm")
def grouped_mm(call: KernelCall) -> Iterator[Axis]:
    """Tile by tokens: the rows of a product with the experts' matrices, or what their gradient sums over."""
    left, right = call.type("self"), call.type("mat2")
    if call["offs"] is None or call["bias"] is not None or left.rank != 2:
        return
    if right.rank == 3 and _has_aligned_tokens(left, 0):
        yield call.axis(0, self=0)
    elif right.rank == 2 and _has_aligned_tokens(left, 1) and _has_aligned_tokens(right, 0):
        yield call.axis(SUM, self=1, mat2=0)


def _has_aligned_tokens(matrix: TensorType, dim: int) -> bool:
    """The kernel refuses a matrix whose rows in memory are not a multiple of 16 bytes apart."""
    width = matrix.shape[1 - dim]
    return matrix.order[0] == dim and isinstance(width, int) and width * itemsize(matrix.dtype) % 16 == 0


@rule(ADD_GROUPED_PRODUCT)
def add_grouped_product(call: KernelCall) -> Iterator[Axis]:
    """Tile by tokens, each tile adding to the same total."""
    yield call.axis([], self=1, mat2=0)


@rule(STREAMED_PRODUCT)
def streamed_product(call: KernelCall) -> Iterator[Axis]:
    """Tile by rows, by columns, or along the summed dimension if there is no bias."""
    last, depth = call.out.rank - 1, int(call["transposed"])
    for dim in range(last):
        yield call.axis(dim, input=dim)
    yield call.axis(last, weight=1 - depth, bias=0)
    if call["bias"] is None:
        yield call.axis(SUM, input=last, weight=depth)


@rule(GROUPED_PRODUCT)
def grouped_product(call: KernelCall) -> Iterator[Axis]:
    """Tile by tokens."""
    yield call.axis(0, input=0)


@rule("sym_size sym_numel")
def count(call: KernelCall) -> Iterator[Axis]:
    """Give no axes. Having a rule says that the call never returns its operand."""
    return iter(())
