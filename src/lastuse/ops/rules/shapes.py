"""Rules for views, and for operators that only make or move data."""

from __future__ import annotations

from collections.abc import Iterator

from lastuse.ir.operators import Axis, Window
from lastuse.ir.sizes import product, same
from lastuse.ops.rules.table import KernelCall, aligned_dim, rule


@rule("reshape")
def reshape(call: KernelCall) -> Iterator[Axis]:
    """Tile along two corresponding dimensions: those with equally many elements outside them."""
    before, after = call.type().shape, call.out.shape
    for source, size in enumerate(before):
        for target, other in enumerate(after):
            if size != 1 and other != 1 and same(product(before[:source]), product(after[:target])):
                yield call.axis(target, self=source)


@rule("permute")
def permute(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension."""
    for target, source in enumerate(call["dims"]):
        yield call.axis(target, self=source % call.out.rank)


@rule("expand")
def expand(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension. Along an expanded one, every tile reads the whole operand."""
    for dim in range(call.out.rank):
        yield call.axis(dim, **call.broadcast(dim))


@rule("repeat")
def repeat(call: KernelCall) -> Iterator[Axis]:
    """Tile along a dimension that is not repeated, or that has size 1 in the operand."""
    for dim, count in enumerate(call["repeats"]):
        source = aligned_dim(call["self"], dim, call.out.shape)
        if source is None or count == 1:
            yield call.axis(dim, self=source)


@rule("select unbind")
def drop_dimension(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension that remains."""
    dropped = call["dim"] % call.type().rank
    for dim in range(call.out.rank):
        yield call.axis(dim, self=dim + (dim >= dropped))


@rule("stack select_backward")
def add_dimension(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension but the new one."""
    added = call["dim"] % call.out.rank
    for dim in range(call.out.rank - 1):
        yield call.axis(dim + (dim >= added), **call.everywhere(dim))


@rule("select_scatter")
def replace_row(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension but the one that is selected from."""
    for place, dim in enumerate(call.other_dims("dim", call.out.rank)):
        yield call.axis(dim, self=dim, src=place)


@rule("diagonal linalg_diagonal diagonal_backward diag_embed diagonal_scatter")
def beside_diagonal(call: KernelCall) -> Iterator[Axis]:
    """Tile along the batch dimensions. The diagonal is the last dimension of the smaller tensor."""
    takes = call.out.rank < call.type().rank
    rank = max(call.out.rank, call.type().rank)
    for place, dim in enumerate(
        dim for dim in range(rank) if dim not in (call["dim1"] % rank, call["dim2"] % rank)
    ):
        if "src" in call.given:
            yield call.axis(dim, self=dim, src=place)
        else:
            yield call.axis(place if takes else dim, **call.everywhere(dim if takes else place))


@rule("unfold unfold_backward")
def frames(call: KernelCall) -> Iterator[Axis]:
    """Tile beside the framed dimension, or along it with a halo.

    Framing is a window as a convolution's is. Its backward, an overlap-add, is like a transposed one's.
    """
    rank, is_backward = min(call.out.rank, call.type().rank), "dim" in call.given
    along, size, step = call.dims("dim" if is_backward else "dimension", rank), call["size"], call["step"]
    for dim in range(rank):
        if dim not in along:
            yield call.axis(dim, **call.everywhere(dim))
        elif not is_backward and isinstance(step, int):
            yield call.axis(dim, Window(stride=step), self=dim)
        elif is_backward and call.out.is_static and isinstance(size, int) and isinstance(step, int):
            beyond = call.out.shape[dim] - call.type().shape[dim] * step
            yield call.axis(dim, Window(1, step, max(size - step, 0), max(beyond, 0)), grad_in=dim)


@rule("lastuse.assign")
def assign(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension that is not sliced."""
    for dim in sorted(set(range(call.out.rank)) - {dim for dim, *_ in call["slices"]}):
        yield call.axis(dim, self=dim, **call.broadcast(dim, "src"))


@rule("view_as_real view_as_complex")
def beside_parts(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension but that of the real and imaginary parts."""
    for dim in range(min(call.out.rank, call.type().rank)):
        yield call.axis(dim, self=dim)


@rule("pad constant_pad_nd")
def pad(call: KernelCall) -> Iterator[Axis]:
    """Tile along a dimension that is not padded, or along a padded one with a halo.

    Constant padding may trim.
    """
    amounts, is_constant = call["pad"], call["mode"] in (None, "constant")
    for dim in range(call.out.rank):
        place = 2 * (call.out.rank - 1 - dim)
        ends = amounts[place : place + 2]
        if not ends or (ends == (0, 0) and is_constant):
            yield call.axis(dim, self=dim)
        elif call["mode"] != "circular" and all(
            isinstance(end, int) and (end >= 0 or is_constant) for end in ends
        ):
            yield call.axis(dim, Window(1, 1, *ends), self=dim)


@rule("zeros ones full empty.memory_format new_empty new_zeros new_ones new_full lastuse.empty lastuse.zeros")
def filled(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension."""
    for dim in range(call.out.rank):
        yield call.axis(dim)


@rule("arange scalar_tensor")
def untiled(call: KernelCall) -> Iterator[Axis]:
    """Give no axes, as the result is small. Having a rule says that it is a new tensor."""
    return iter(())
