"""A builder that infers the result types of simple calls, for passes that decompose one operator into
others.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from lastuse.analysis.splits import is_half
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Argument, Name, Var
from lastuse.ir.sizes import Size
from lastuse.ir.types import TensorType, tensor
from lastuse.passes.precision import converted
from lastuse.passes.views import PERMUTE, RESHAPE


class Arithmetic(Builder):
    """A builder of elementwise calls, reductions and views."""

    def map(self, name: str, *args: Argument, dtype: str | None = None, like: Var | None = None) -> Var:
        """Emit an elementwise ATen call.

        By default its result has the dtype and layout of its first operand.
        """
        types = [arg.type for arg in args if isinstance(arg, Var) and isinstance(arg.type, TensorType)]
        columns = zip_longest(*(reversed(item.shape) for item in types), fillvalue=1)
        shape = tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]
        first = like.tensor if like else types[0]
        order = first.order if first.shape == shape else None
        return self.call(f"aten.{name}", tensor(dtype or types[0].dtype, shape, first.device, order), *args)

    def convert(self, var: Var, dtype: str) -> Var:
        """Cast a tensor, unless it has that dtype already."""
        return converted(self, var, dtype)

    def wide(self, var: Var) -> Var:
        """Cast a half-precision tensor to float32, and leave any other as it is."""
        return self.convert(var, "float32") if is_half(var) else var

    def sum(self, var: Var, dims: Sequence[int]) -> Var:
        """Sum over `dims`, which are kept with size 1."""
        type_ = tensor(var.tensor.dtype, _reduced(var, dims), var.tensor.device)
        return (
            var
            if type_.shape == var.tensor.shape
            else self.call("aten.sum.dim_IntList", type_, var, tuple(dims), True)
        )

    def summary(self, name: str, parts: int, dtype: str, dims: Sequence[int], *args: Argument) -> list[Var]:
        """Emit an online reduction of the first argument over `dims`, and return each of its `parts`."""
        part = tensor(dtype, _reduced(args[0], dims), args[0].tensor.device)
        stacked = self.call(name, tensor(dtype, (parts, *part.shape), part.device), *args)
        return [self.call("aten.select.int", part, stacked, 0, place) for place in range(parts)]

    def arange(self, count: Size, device: str) -> Var:
        """Emit the int64 vector `0 .. count - 1`."""
        type_ = tensor("int64", (count,), device)
        return self.call("aten.arange.default", type_, count, dtype=Name("int64"), device=device)

    def lookup(self, vector: Var, indices: Var) -> Var:
        """Emit `vector[indices]`, for indices of one dimension."""
        type_ = tensor(vector.tensor.dtype, indices.tensor.shape, vector.tensor.device)
        return self.call("aten.index_select.default", type_, vector, 0, indices)

    def view(self, var: Var, shape: tuple[Size, ...]) -> Var:
        """Reshape a tensor, unless it has that shape already."""
        if shape == var.tensor.shape:
            return var
        type_ = tensor(var.tensor.dtype, shape, var.tensor.device)
        return self.call(RESHAPE, type_, var, shape)

    def transposed(self, var: Var) -> Var:
        """Swap the last two dimensions."""
        type_, rank = var.tensor, var.tensor.rank
        dims = (*range(rank - 2), rank - 1, rank - 2)
        shape, strides = (tuple(values[dim] for dim in dims) for values in (type_.shape, type_.strides))
        return self.call(PERMUTE, replace(type_, shape=shape, strides=strides), var, dims)

    def split_dimension(self, var: Var, dim: int, sizes: tuple[Size, Size]) -> Var:
        """View one dimension as two, which is possible for any strides."""
        type_, stride = var.tensor, var.tensor.strides[dim]
        shape = (*type_.shape[:dim], *sizes, *type_.shape[dim + 1 :])
        strides = (*type_.strides[:dim], stride * sizes[1], *type_.strides[dim:])
        return self.call(RESHAPE, replace(type_, shape=shape, strides=strides), var, shape)

    def give(self, result: Var, value: Var) -> None:
        """Define `result` as `value`, in its own dtype and shape."""
        self.define(result, RESHAPE, self.convert(value, result.tensor.dtype), result.tensor.shape)


def _reduced(var: Var, dims: Sequence[int]) -> tuple[Size, ...]:
    return tuple(1 if dim in dims else size for dim, size in enumerate(var.tensor.shape))
