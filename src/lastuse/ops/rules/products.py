"""Rules for matrix products and attention."""

from __future__ import annotations

from collections.abc import Iterator

from lastuse.devices.table import device_named
from lastuse.ir.attention import described
from lastuse.ir.operators import SUM, Axis
from lastuse.ops.equation import labels
from lastuse.ops.rules.table import KernelCall, aligned_dim, rule

BY_PRODUCT = 1  # the `compute_mode` in which `cdist` finds Euclidean distances by a matrix product
_FEW_ROWS = 25  # left to choose, it does so if either side has more


@rule("linear")
def linear(call: KernelCall) -> Iterator[Axis]:
    """Tile by rows, by output columns, or along the summed dimension if there is no bias."""
    last = call.out.rank - 1
    if call.type("weight").rank != 2:
        return
    for dim in range(last):
        yield call.axis(dim, input=dim, **call.broadcast(dim, "bias"))
    yield call.axis(last, weight=0, **call.broadcast(last, "bias"))
    if call["bias"] is None:
        yield call.axis(SUM, input=last, weight=1)


@rule("mm bmm matmul linalg_matmul _int_mm addmm.default _addmm_activation baddbmm.default mv addmv dot vdot")
def product(call: KernelCall) -> Iterator[Axis]:
    """Tile by batch, rows or columns, or along the summed dimension if there is no addend."""
    *addend, left, right = [name for name, value in call.given.items() if hasattr(value, "tensor")][:3]
    left_rank, right_rank, rank = call.type(left).rank, call.type(right).rank, call.out.rank
    rows, columns = left_rank > 1, right_rank > 1
    batch = call.out.shape[: rank - rows - columns]

    def added(dim: int) -> dict[str, object]:
        return call.broadcast(dim, *addend) if addend else {}

    for dim in range(len(batch)):
        sides = {name: aligned_dim(call[name], dim, (*batch, 0, 0)) for name in (left, right)}
        yield call.axis(dim, **sides, **added(dim))
    if rows:
        yield call.axis(len(batch), **{left: left_rank - 2}, **added(len(batch)))
    if columns:
        yield call.axis(rank - 1, **{right: right_rank - 1}, **added(rank - 1))
    if not addend:
        yield call.axis(SUM, **{left: left_rank - 1, right: right_rank - 1 - columns})


@rule("linalg_multi_dot")
def chain(call: KernelCall) -> Iterator[Axis]:
    """Tile by the rows of the first matrix, or by the columns of the last."""
    others = [None] * (len(call["tensors"]) - 1)
    if call.out.rank == 2:
        yield call.axis(0, tensors=[0, *others])
        yield call.axis(1, tensors=[*others, 1])


@rule("addr addbmm")
def added_outer_products(call: KernelCall) -> Iterator[Axis]:
    """Tile by rows or by columns."""
    yield call.axis(0, vec1=0, batch1=1, **call.broadcast(0, "self"))
    yield call.axis(1, vec2=0, batch2=2, **call.broadcast(1, "self"))


@rule("_weight_int8pack_mm _weight_int4pack_mm_for_cpu")
def quantised_product(call: KernelCall) -> Iterator[Axis]:
    """Tile by rows, and by columns where each has its own scale."""
    yield call.axis(0, self=0)
    if "scales" in call.given:
        yield call.axis(1, mat2=0, scales=0)


@rule("_trilinear")
def trilinear(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension of the expanded factors, summing where the call sums."""
    rank = call.type("i1").rank + len(call["expand1"])
    own = {
        f"i{at}": call.other_dims(f"expand{at}", rank) if call[f"expand{at}"] else range(rank)
        for at in (1, 2, 3)
    }
    kept = [dim for dim in range(rank) if dim not in {item % rank for item in call["sumdim"]}]
    for dim in range(rank) if len(kept) == call.out.rank else ():
        dims = {name: list(found).index(dim) for name, found in own.items() if dim in found}
        if dims and all(call.type(name).shape[at] != 1 for name, at in dims.items()):
            yield call.axis(kept.index(dim) if dim in kept else SUM, **dims)


@rule("lastuse.add_product")
def add_product(call: KernelCall) -> Iterator[Axis]:
    """Tile along the summed dimension, each tile adding to the same total."""
    yield call.axis([], left=1, right=0)


@rule("einsum")
def einsum(call: KernelCall) -> Iterator[Axis]:
    """Tile along any label that no term repeats, summing if the result lacks it."""
    inputs, arrow, output = call["equation"].replace(" ", "").partition("->")
    types = [var.tensor for var in call["tensors"]]
    terms = [labels(term, item.rank) or [] for term, item in zip(inputs.split(","), types, strict=True)]
    results = labels(output, call.out.rank)
    if not arrow or results is None:
        return
    for label in dict.fromkeys(label for term in terms for label in term):
        dims = [
            term.index(label) if label in term and item.shape[term.index(label)] != 1 else None
            for term, item in zip(terms, types, strict=True)
        ]
        if all(term.count(label) <= 1 for term in terms) and any(dim is not None for dim in dims):
            yield call.axis(results.index(label) if label in results else SUM, tensors=dims)


@rule("cdist _cdist_forward _euclidean_dist")
def distances(call: KernelCall) -> Iterator[Axis]:
    """Tile by batch, and by either side's rows where a tile can be told to use the whole's formula.

    With few rows torch changes its formula.
    """
    rank, rows = call.out.rank, call.out.shape[-2:]
    for dim in range(rank - 2):
        yield call.axis(dim, **call.broadcast(dim))
    chooses = call["p"] == 2 and not call["compute_mode"]
    if not chooses or any(isinstance(size, int) and size > _FEW_ROWS for size in rows):
        yield call.axis(rank - 2, x1=call.type("x1").rank - 2)
        yield call.axis(rank - 1, x2=call.type("x2").rank - 2)


@rule("_cdist_backward")
def distances_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by batch, by the rows of `x1`, or by those of `x2` with a sum."""
    rank, gradient = call.type("cdist").rank, next(iter(call.given))  # its name depends on torch's version
    if call.out.rank == call.type("x1").rank == rank:
        for dim in range(rank - 2):
            yield call.axis(dim, **call.broadcast(dim, shape=call.type("cdist").shape))
        yield call.axis(rank - 2, x1=rank - 2, cdist=rank - 2, **{gradient: rank - 2})
        yield call.axis(SUM, x2=call.type("x2").rank - 2, cdist=rank - 1, **{gradient: rank - 1})


@rule("cosine_similarity linalg_vecdot")
def cosine_similarity(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension but the reduced one."""
    reduced = call["dim"] % (call.out.rank + 1)
    shape = (*call.out.shape[:reduced], 0, *call.out.shape[reduced:])
    for dim in range(call.out.rank):
        yield call.axis(dim, **call.broadcast(dim + (dim >= reduced), shape=shape))


@rule(
    "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu lastuse.attention "
    "lastuse.causal_attention"
)
def attention(call: KernelCall) -> Iterator[Axis]:
    """Tile by batch and head, and by queries if there is no dropout and causality can be kept."""
    rank = call.out.rank
    if call.type("query").rank != rank:
        return
    for dim in range(rank - 2):
        yield call.axis(dim, **call.broadcast(dim))
    if not call["dropout_p"] and (not call["is_causal"] or _splits_causally(call)):
        yield call.axis(rank - 2, query=rank - 2, **call.broadcast(rank - 2, "attn_mask"))


def _splits_causally(call: KernelCall) -> bool:
    """Whether `lastuse.causal_attention` can run a block of the queries."""
    query, key, value = (call.type(name) for name in ("query", "key", "value"))
    return (
        len(call.op.results) == 1
        and call["attn_mask"] is None
        and query.rank == 4
        and key.shape == value.shape
        and (query.shape[0], *query.shape[2:]) == (key.shape[0], *key.shape[2:])
        and (query.shape[1] == key.shape[1] or bool(call["enable_gqa"]))
        and device_named(query.device).attention_kernel(described(call.op)) is not None
    )


@rule("_scaled_dot_product_flash_attention_for_cpu_backward lastuse.attention_backward")
def attention_backward(call: KernelCall) -> Iterator[Axis]:
    """Tile by batch and by head."""
    for dim in (0, 1):
        if call.type("key").shape[dim] != 1:
            yield call.axis(dim, **{**call.everywhere(dim), **call.broadcast(dim, "attn_mask")})
