"""Bounds on the CPU kernels' scratch that no probe sees: it comes from `malloc`, or is not needed for zeros.

`benchmarks/sweep.py memory` finds such kernels by the growth of the resident set, and holds these bounds
against it.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from lastuse.ir.caches import BLOCKWISE_ATTENTION
from lastuse.ir.fetching import FETCHING, adds_in_store
from lastuse.ir.nodes import Op
from lastuse.ir.sizes import Sizes
from lastuse.ir.types import itemsize
from lastuse.ops import caches, fetching
from lastuse.ops.cost import tensor_bytes
from lastuse.ops.resolve import arguments, base_name

_INDEX_BYTES = 8
_TENSOR_BYTES = 256  # of a tensor's own record
_SORTED_WIDTH = 16  # rows at least this wide are scattered in the order of their indices
_LARGEST_RADIX = 13  # an FFT whose length has a larger prime factor may be padded, and done as a convolution


class _SizedArguments:
    """A call's arguments by name, with their shapes at given sizes."""

    def __init__(self, op: Op, sizes: Sizes, threads: int) -> None:
        self.op, self.sizes, self.threads, self.given = op, sizes, threads, arguments(op)

    def shape(self, name: str | None = None) -> tuple[int, ...]:
        """Return an argument's shape, by default the first operand's. A scalar counts as `(1,)`."""
        value: Any = self.op.operands[0] if name is None else self.given[name]
        return (value.tensor.sizes_at(self.sizes) if hasattr(value, "tensor") else ()) or (1,)

    @property
    def operand_bytes(self) -> int:
        """The bytes of the first operand."""
        return tensor_bytes(self.op.operands[0], self.sizes)

    def lines(self, dim: int | None) -> int:
        """The elements in the lines along `dim` that threads work on at once."""
        shape = self.shape()
        return prod(shape) if dim is None else min(self.threads * shape[dim], prod(shape))


def hidden_scratch(op: Op, sizes: Sizes, threads: int) -> int:
    """Bound the bytes that a call takes on the host outside torch's allocator."""
    if adds_in_store(op):
        return fetching.mapped_bytes(op, sizes)
    if op.name in FETCHING:
        return fetching.hidden_scratch(op, sizes)
    if op.name in caches.IN_STORE or op.name == BLOCKWISE_ATTENTION:
        return caches.hidden_scratch(op, sizes)
    bound = _BOUNDS.get(base_name(op.name).removesuffix("_"))
    return bound(_SizedArguments(op, sizes, threads)) if bound else 0


def _selection(call: _SizedArguments) -> int:
    """A line is copied as pairs of a value and its index."""
    return 2 * _INDEX_BYTES * call.lines(call.given.get("dim", -1))


def _median(call: _SizedArguments) -> int:
    return _INDEX_BYTES * call.lines(call.given["dim"]) if "dim" in call.given else 0


def _unique(call: _SizedArguments) -> int:
    """Along a dimension, each slice becomes a tensor of its own."""
    if call.given.get("dim") is not None:
        return _TENSOR_BYTES * call.shape()[call.given["dim"]] + call.operand_bytes
    return 0 if "consecutive" in call.op.name else 2 * _INDEX_BYTES * call.lines(None)


def _membership(call: _SizedArguments) -> int:
    return 4 * _INDEX_BYTES * sum(prod(var.tensor.sizes_at(call.sizes)) for var in call.op.operands)


def _scattered_rows(call: _SizedArguments) -> int:
    """A radix sort of the indices, and a list of the rows that they name."""
    rows, *width = call.shape()
    if prod(width) < _SORTED_WIDTH or call.given.get("dim", 0) % len(call.shape()):
        return 0
    if "scatter" in call.op.name:
        count = call.shape("index")[0] * (0 in call.given["index"].tensor.strides)
    else:
        count = prod(call.shape("index" if "index" in call.given else "indices"))
    return int(_INDEX_BYTES * (4 * count + 2 * min(count, rows)))


def _table_gradient(call: _SizedArguments) -> int:
    counts = call.given["num_weights"] if call.given["scale_grad_by_freq"] else 0
    if "bag" not in call.op.name:
        return int(_INDEX_BYTES * counts)
    columns = call.shape()[1] if call.given["mode"] == 2 else 0  # a maximum's goes column by column
    return int(_INDEX_BYTES * (3 * prod(call.shape("indices")) + counts) + _TENSOR_BYTES * columns)


def _transform(call: _SizedArguments) -> int:
    """Tables and buffers for one line a thread, and a copy between dimensions.

    A variable length may later be a prime.
    """
    type_, given = call.op.result.tensor, call.given["dim"]
    before, after, dims = (
        call.shape(),
        type_.sizes_at(call.sizes),
        (given,) if isinstance(given, int) else given,
    )
    elements = float(min(prod(before), prod(after)) if len(dims) > 1 else 0)
    for dim in dims:
        length = max(before[dim], after[dim], call.given.get("n") or 0)
        lines = min(call.threads, max(prod(after) // max(after[dim], 1), 1))
        if not isinstance(type_.shape[dim], int):
            elements += 13.5 * length * lines
        elif _is_smooth(length):
            elements += 2.5 * length * lines
        else:
            elements += (3.5 * length + 2.5 * (1 << (2 * length - 2).bit_length())) * lines
    return int(elements * itemsize(type_.dtype) * (1 if "complex" in type_.dtype else 2))


def _is_smooth(length: int) -> bool:
    for factor in range(2, _LARGEST_RADIX + 1):
        while length and length % factor == 0:
            length //= factor
    return length <= 1


def _decomposition(call: _SizedArguments) -> int:
    """LAPACK's own copies of the square part."""
    return 3 * min(call.shape()[-2:]) ** 2 * itemsize(call.op.operands[0].tensor.dtype)


def _exponential(call: _SizedArguments) -> int:
    """Zeros need no squaring, and a single matrix of them the shortest series."""
    return (11 if prod(call.shape()[:-2]) == 1 else 3) * call.operand_bytes


_BOUNDS: dict[str, Callable[[_SizedArguments], int]] = {
    name: bound
    for names, bound in (
        ("topk sort argsort mode multinomial", _selection),
        ("median nanmedian", _median),
        ("_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive", _unique),
        ("isin", _membership),
        ("scatter_add scatter_reduce index_add index_reduce lastuse.add_rows", _scattered_rows),
        ("embedding_dense_backward _embedding_bag_backward _embedding_bag_dense_backward", _table_gradient),
        ("embedding_renorm", lambda call: _INDEX_BYTES * prod(call.shape("indices"))),
        ("_fft_r2c _fft_c2r _fft_c2c fft_rfft fft_irfft fft_fft fft_ifft", _transform),
        ("_linalg_svd linalg_svd linalg_pinv linalg_eig linalg_lstsq", _decomposition),
        ("linalg_matrix_exp matrix_exp", _exponential),
        ("linalg_tensorsolve linalg_tensorinv", lambda call: 2 * call.operand_bytes),
        ("nonzero_static", lambda call: _INDEX_BYTES * len(call.shape()) * prod(call.shape())),
        ("masked_scatter_backward", lambda call: 2 * _INDEX_BYTES * prod(call.shape())),
    )
    for name in names.split()
}
