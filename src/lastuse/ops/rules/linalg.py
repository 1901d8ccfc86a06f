"""Rules for linear algebra, which works matrix by matrix."""

from __future__ import annotations

from collections.abc import Iterator

from lastuse.ir.operators import Axis
from lastuse.ir.types import TensorType
from lastuse.ops.rules.table import KernelCall, aligned_dim, rule


@rule(
    """
    cholesky cholesky_inverse geqrf lu_unpack _linalg_eigh _linalg_eigvals
    _linalg_svd linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det linalg_eig linalg_eigh
    linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_ldl_factor
    linalg_ldl_factor_ex linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_matrix_exp linalg_matrix_power
    linalg_matrix_rank linalg_pinv linalg_qr linalg_slogdet linalg_svd linalg_svdvals
    """
)
def by_matrix(call: KernelCall) -> Iterator[Axis]:
    """Tile along the batch dimensions."""
    batch = call.type().shape[:-2]
    tolerances = [name for name in ("atol", "rtol", "tol", "rcond") if call.rank(name) is not None]
    if all(call.type(name).rank <= len(batch) for name in tolerances):
        for dim in range(len(batch)):
            given = {name: aligned_dim(call[name], dim, batch) for name in tolerances}
            yield from _if_broadcast_like(call, batch, dim, {**call.everywhere(dim), **given})


@rule("_linalg_det _linalg_slogdet")
def factored_determinant(call: KernelCall) -> Iterator[Axis]:
    """Tile along the first dimension only, since the factors depend on the operand being contiguous."""
    if call.type().rank > 2:
        yield call.axis(0, A=0)


def _if_broadcast_like(
    call: KernelCall, batch: tuple[object, ...], dim: int, dims: dict[str, int | None]
) -> Iterator[Axis]:
    """The axis, provided that every result has the whole batch."""
    results = [var.type for var in call.op.results if isinstance(var.type, TensorType)]
    if all(item.shape[: len(batch)] == batch for item in results):
        yield call.axis(dim, **dims)


# The argument that holds a solver's right-hand sides.
_RIGHT_SIDES = {
    **dict.fromkeys("linalg_solve linalg_solve_ex _linalg_solve_ex linalg_solve_triangular".split(), "B"),
    **dict.fromkeys("linalg_lu_solve linalg_ldl_solve".split(), "B"),
    **dict.fromkeys("cholesky_solve triangular_solve".split(), "self"),
    "ormqr": "input3",
}


@rule(" ".join(_RIGHT_SIDES))
def solve(call: KernelCall) -> Iterator[Axis]:
    """Tile by matrix, and by right-hand side where the factors are not among the results."""
    name = call.op.name.split(".")[1]
    sides, vectors = _RIGHT_SIDES[name], {"pivots", "input2" if name == "ormqr" else ""}
    names = [item for item in call.given if call.rank(item) is not None]
    if "A" in names and name != "triangular_solve" and call.type("A").rank != call.type(sides).rank:
        # The shapes then decide whether the right-hand sides are vectors, and a tile's might differ.
        if call.type(sides).shape == call.type("A").shape[:-1]:
            vectors.add(sides)
        elif call.type("A").rank > 2 or call.type(sides).rank < 2:
            return
    batches = {item: call.type(item).shape[: -1 if item in vectors else -2] for item in names}
    batch = call.out.shape[: -1 if sides in vectors else -2]
    for dim in range(len(batch)):
        dims = {item: _batch_dim(shape, dim - len(batch)) for item, shape in batches.items()}
        if len(call.op.results) == 1 or None not in dims.values():
            yield from _if_broadcast_like(call, batch, dim, dims)
    if len(call.op.results) == 1 and sides not in vectors:
        from_end = 2 if call["left"] is False else 1
        yield call.axis(call.out.rank - from_end, **{sides: call.type(sides).rank - from_end})


def _batch_dim(batch: tuple[object, ...], from_end: int) -> int | None:
    return len(batch) + from_end if -from_end <= len(batch) and batch[from_end] != 1 else None


@rule("linalg_cross")
def cross(call: KernelCall) -> Iterator[Axis]:
    """Tile along any dimension but that of the vectors."""
    for dim in call.other_dims("dim", call.out.rank):
        yield call.axis(dim, **call.broadcast(dim))


@rule("linalg_vander")
def vandermonde(call: KernelCall) -> Iterator[Axis]:
    """Tile by batch, and by point if `N` is given. Otherwise the number of points sets that of the powers."""
    for dim in range(call.type().rank - (call["N"] is None)):
        yield call.axis(dim, x=dim)
