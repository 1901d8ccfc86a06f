"""Rules for operators that look elements up, or change those that indices name."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from lastuse.ir.nodes import variables
from lastuse.ir.operators import SUM, UPDATED, Axis
from lastuse.ir.sizes import Size
from lastuse.ops.rules.table import KernelCall, aligned_dim, rule


@rule("embedding")
def embedding(call: KernelCall) -> Iterator[Axis]:
    """Tile by indices, or by the table's columns."""
    last = call.out.rank - 1
    for dim in range(last):
        yield call.axis(dim, indices=dim)
    yield call.axis(last, weight=1)


@rule("lastuse.fetch lastuse.read")
def fetch(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension of the stored weight."""
    for dim in range(call.out.rank):
        yield call.axis(dim, weight=dim)


@rule("lastuse.read_rows")
def read_rows(call: KernelCall) -> Iterator[Axis]:
    """Tile by indices."""
    for dim in range(call.type("indices").rank):
        yield call.axis(dim, indices=dim)


@rule("embedding_dense_backward")
def embedding_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by indices and sum, unless the gradient is scaled by their frequency."""
    if not call["scale_grad_by_freq"]:
        for dim in range(call.type("indices").rank):
            yield call.axis(SUM, grad_output=dim, indices=dim)


@rule("lastuse.add_rows")
def add_rows(call: KernelCall) -> Iterator[Axis]:
    """Tile by indices, each tile adding to the same total."""
    for dim in range(call.type("indices").rank):
        yield call.axis([], rows=dim, indices=dim)


@rule("one_hot")
def one_hot(call: KernelCall) -> Iterator[Axis]:
    """Tile by indices, unless their largest decides the number of classes."""
    if call["num_classes"] != -1:
        for dim in range(call.out.rank - 1):
            yield call.axis(dim, self=dim)


@rule("index_select")
def index_select(call: KernelCall) -> Iterator[Axis]:
    """Tile by indices, or along any other dimension of the source."""
    chosen = call.dims("dim", call.out.rank)
    for dim in range(call.out.rank):
        if dim not in chosen:
            yield call.axis(dim, self=dim)
        elif call.type("index").rank:
            yield call.axis(dim, index=0)


def _other_dims(call: KernelCall, *names: str) -> Iterator[Axis]:
    """Beside `dim`, the dimensions in which the named tensors are as large as the result."""
    names = tuple(filter(call.rank, names))
    shapes = [call.type(name).shape for name in names]
    for dim in call.other_dims("dim", call.out.rank):
        if all(len(shape) == call.out.rank and shape[dim] == call.out.shape[dim] for shape in shapes):
            yield call.axis(dim, **dict.fromkeys(names, dim))


def _starts_from_self(call: KernelCall) -> bool:
    """Whether the call on some indices, and then on the rest, is the call on all."""
    return call["reduce"] != "mean" and call["include_self"] is not False


@rule("take bucketize.Tensor isin.Tensor_Tensor isin.Tensor_Scalar")
def look_up(call: KernelCall) -> Iterator[Axis]:
    """Tile along the operand whose elements are each looked up in the whole of the other."""
    name = next(name for name in ("index", "elements", "self") if name in call.given)
    for dim in range(call.out.rank):
        yield call.axis(dim, **{name: dim})


@rule("searchsorted.Tensor")
def search(call: KernelCall) -> Iterator[Axis]:
    """Tile by batch, or by the values that are searched for."""
    batch = call.type("sorted_sequence").rank - 1
    for dim in range(call.out.rank):
        yield call.axis(dim, **call.everywhere(dim)) if dim < batch else call.axis(dim, self=dim)


@rule("put")
def put(call: KernelCall) -> Iterator[Axis]:
    """Tile by indices, each tile updating the same copy."""
    if call.rank("index") and call.type("index").shape == call.type("source").shape:
        yield call.axis(UPDATED, index=0, source=0)


@rule("gather")
def gather(call: KernelCall) -> Iterator[Axis]:
    """Tile by indices along `dim`, or with the source along a dimension in which the two are alike."""
    if call.type().rank == call.out.rank > 0:
        yield from _other_dims(call, "self", "index")
        yield call.axis(call["dim"] % call.out.rank, index=call["dim"] % call.out.rank)


@rule("scatter scatter_add scatter_reduce")
def scatter(call: KernelCall) -> Iterator[Axis]:
    """Tile beside `dim` where all tensors are alike, or along it with each tile updating the same copy."""
    if not call.rank("index") == call.out.rank > 0 or call.rank("src") == 0:
        return
    yield from _other_dims(call, "self", "index", "src")
    dim = call["dim"] % call.out.rank
    alike = call["src"] is None or call.type("src").shape[dim] == call.type("index").shape[dim]
    if alike and _starts_from_self(call):
        yield call.axis(UPDATED, index=dim, src=dim)


@rule("index_add index_copy index_reduce index_fill")
def index_update(call: KernelCall) -> Iterator[Axis]:
    """Tile beside `dim`, or by indices with each tile updating the same copy."""
    if call.rank("source") in (None, call.out.rank):
        yield from _other_dims(call, "self", "source")
    if call.rank("index") and call.rank("source") and call.out.rank and _starts_from_self(call):
        yield call.axis(UPDATED, index=0, source=call["dim"] % call.out.rank)


class _Indexed(NamedTuple):
    """The tensor that integer `indices` pick out of `self`, by where each of its dimensions comes from."""

    shape: tuple[Size, ...]
    kept: dict[int, int]  # dimensions of `self`
    looked_up: dict[int, list[int | None]]  # dimensions of the indices, which are broadcast together


def _indexed(call: KernelCall) -> _Indexed | None:
    """None if an index is a mask. The indices' dimensions come first unless they index neighbours."""
    places = [place for place, item in enumerate(call["indices"]) if item is not None]
    indices = variables(call["indices"])
    if not indices or any(var.tensor.dtype in ("bool", "uint8") for var in indices):
        return None
    columns = zip_longest(*(reversed(var.tensor.shape) for var in indices), fillvalue=1)
    common = tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]
    first = places[0] if places[-1] - places[0] < len(places) else 0
    kept = [dim for dim in range(call.type().rank) if dim not in places]
    sizes = [call.type().shape[dim] for dim in kept]
    return _Indexed(
        (*sizes[:first], *common, *sizes[first:]),
        {place + len(common) * (place >= first): dim for place, dim in enumerate(kept)},
        {first + dim: [aligned_dim(var, dim, common) for var in indices] for dim in range(len(common))},
    )


@rule("index.Tensor _unsafe_index.Tensor")
def index(call: KernelCall) -> Iterator[Axis]:
    """Tile along a dimension of the source that is kept, or along one of the integer indices."""
    if picked := _indexed(call):
        for dim, source in picked.kept.items():
            yield call.axis(dim, self=source)
        for dim, sources in picked.looked_up.items():
            yield call.axis(dim, indices=sources)


@rule("index_put")
def index_put(call: KernelCall) -> Iterator[Axis]:
    """Tile along a dimension that is not indexed, or by indices with each tile updating the same copy."""
    picked = _indexed(call)
    if picked is None:
        yield from _fill_under_mask(call)
        return
    if call.type("values").rank > len(picked.shape):
        return
    for dim, source in picked.kept.items():
        yield call.axis(source, self=source, values=aligned_dim(call["values"], dim, picked.shape))
    # Of the values for one element the last stays, so only sums may be taken out of order.
    for dim, sources in list(picked.looked_up.items())[: None if call["accumulate"] else 1]:
        if picked.shape[dim] != 1:
            yield call.axis(UPDATED, indices=sources, values=aligned_dim(call["values"], dim, picked.shape))


def _fill_under_mask(call: KernelCall) -> Iterator[Axis]:
    """Tile `self[mask] = number` along any dimension."""
    if len(call["indices"]) == 1 and call.type("values").numel == 1:
        for dim in range(call.out.rank):
            yield call.axis(dim, self=dim, indices=dim if dim < call["indices"][0].tensor.rank else None)
