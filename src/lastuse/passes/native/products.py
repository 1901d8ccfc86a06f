"""Hand matrix products to `lastuse.product`, and fuse epilogues into it and into `lastuse.convolve`.

Both compute `activation(product + bias + addend)`, so a residual addition and an activation cost no pass
over memory, and the result can be written over the addend.

For example,

    def @main(%x: Tensor[(4, 256), float32], %w: Tensor[(256, 256), float32]) {
      let %linear: Tensor[(4, 256), float32] = aten.linear.default(%x, %w, none);
      let %sum: Tensor[(4, 256), float32] = aten.add.Tensor(%linear, %x);
      let %y: Tensor[(4, 256), float32] = aten.relu.default(%sum);
      %y
    }

becomes

      let %y: Tensor[(4, 256), float32] = lastuse.product(%x, %w, none, %x, "relu");
      %y
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from math import prod
from typing import NamedTuple

from lastuse.analysis.aliases import aliases_in
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes
from lastuse.ir.types import TensorType
from lastuse.passes.native.formulas import are_alike
from lastuse.passes.views import PERMUTE

PRODUCT, CONVOLVE = "lastuse.product", "lastuse.convolve"
ADDEND, ACTIVATION = 3, 4  # positions among the arguments of both
_FEW_ROWS, _MOST_ROWS = 16, 320
_ACTIVATIONS = {
    f"aten.{name}.default": name for name in "relu relu6 hardsigmoid hardswish gelu silu tanh sigmoid".split()
}


class Native(NamedTuple):
    """The properties of this machine's native kernels."""

    panel_width: int
    has_pairs: bool = False  # they multiply bfloat16 twice as fast as float32
    outdone_in: tuple[str, ...] = ()  # the dtypes for which ATen has matrix instructions, and they have none

    def has_instructions(self, dtype: str) -> bool:
        """Return whether the CPU multiplies numbers of a half-precision dtype without widening them."""
        return dtype in self.outdone_in or (self.has_pairs and dtype == "bfloat16")

    def suits(self, input: Var, sizes: Sizes) -> bool:
        """Return whether the native kernels are as fast as ATen's at multiplying these rows."""
        return (
            input.tensor.dtype not in self.outdone_in or prod(input.tensor.sizes_at(sizes)[:-1]) <= _FEW_ROWS
        )


class Linear(NamedTuple):
    """A matrix product, `input @ matrix + bias`.

    If it `is_transposed`, the matrix is as `aten.linear` has it.
    """

    input: Var
    matrix: Var
    bias: Var | None
    is_transposed: bool

    @property
    def columns(self) -> int:
        """The number of the result's columns."""
        return int(self.matrix.tensor.shape[not self.is_transposed])

    def weight(self, builder: Builder) -> Var:
        """Return the matrix with a row for each column of the result."""
        if self.is_transposed:
            return self.matrix
        type_ = self.matrix.tensor
        flipped = TensorType(type_.dtype, type_.shape[::-1], type_.strides[::-1])
        return builder.define(self.matrix.with_type(flipped), PERMUTE, self.matrix, (1, 0))


def as_linear(op: Op) -> Linear | None:
    """Describe a call as a `Linear`, if it is a product that the native kernel could compute."""
    if op.name == "aten.linear.default":
        found = Linear(op.args[0], op.args[1], op.args[2], True)
    elif op.name in ("aten.mm.default", "aten.matmul.default"):
        found = Linear(op.args[0], op.args[1], None, False)
    elif op.name == "aten.addmm.default" and all(factor == 1 for factor in op.kwargs.values()):
        found = Linear(op.args[1], op.args[2], op.args[0], False)
    else:
        return None
    if not are_alike((*op.operands, op.result)) or not op.result.tensor.is_contiguous:
        return None
    if found.matrix.tensor.rank != 2 or not found.matrix.tensor.is_static:
        return None
    return found if found.bias is None or found.bias.tensor.shape == (found.columns,) else None


def choose_products(block: Block, sizes: Sizes, native: Native) -> Block:
    """Use the native product where it beats the maths library.

    That packs the whole weight at each call, which matters when there are few rows. In half precision it is
    slower for any number of rows.
    """
    ops: list[Op] = []
    for op in block.ops:
        found, builder = as_linear(op), Builder(op.source, ops)
        if found and _is_faster(found, sizes) and native.suits(found.input, sizes):
            builder.define(op.result, PRODUCT, found.input, found.weight(builder), found.bias, None, "")
        else:
            ops.append(op)
    return block.with_ops(ops)


def _is_faster(linear: Linear, sizes: Sizes) -> bool:
    """The kernel reads the input where it lies, which is slow unless its rows are contiguous."""
    *rows, depth = linear.input.tensor.sizes_at(sizes)
    if linear.input.tensor.strides[-1] != 1:
        return False
    if linear.input.tensor.dtype != "float32":
        return linear.columns > 1
    is_large = min(depth, linear.columns) >= 64 and depth * linear.columns >= 1 << 16
    return is_large and prod(rows) <= _MOST_ROWS


def absorb_followers(block: Block, operators: Operators) -> Block:
    """Fuse an addition or an activation into the native product or convolution that only it reads."""
    if not any(op.name in (PRODUCT, CONVOLVE) for op in block.ops):
        return block
    aliases = aliases_in(block, operators)
    reads = Counter(
        [*(var for op in block.ops for var in (op.uses if op.blocks else op.operands)), *block.returned]
    )
    ops: list[Op] = []
    places: dict[Var, int] = {}
    for op in block.ops:
        place = max((places.get(var, -1) for var in op.operands), default=-1)
        is_open = place >= 0 and ops[place].name in (PRODUCT, CONVOLVE) and reads[ops[place].result] == 1
        if is_open and all(map(aliases.is_plain, op.operands)) and (merged := _merged(ops[place], op)):
            ops[place] = merged
        else:
            place = len(ops)
            ops.append(op)
        places.update(dict.fromkeys(op.results, place))
    return block.with_ops(ops)


def _merged(product: Op, follower: Op) -> Op | None:
    made = product.result
    if product.args[ACTIVATION] or len(follower.results) != 1 or not are_alike((made, follower.result)):
        return None
    if follower.result.tensor.shape != made.tensor.shape or not made.tensor.has_strides(
        follower.result.tensor.strides
    ):
        return None
    product = replace(product, results=follower.results)
    if follower.name == "aten.hardtanh.default" and follower.args[1:] == (0, 6):
        return product.with_arg(ACTIVATION, "relu6")
    if follower.name in _ACTIVATIONS:
        suffix = "_tanh" if follower.kwargs.get("approximate") == "tanh" else ""
        return product.with_arg(ACTIVATION, _ACTIVATIONS[follower.name] + suffix)
    if follower.name != "aten.add.Tensor" or follower.kwargs.get("alpha", 1) != 1 or product.args[ADDEND]:
        return None
    addend = follower.args[follower.args[0] is made]
    fits = are_alike((made, addend)) and addend.tensor.shape == made.tensor.shape
    return product.with_arg(ADDEND, addend) if fits else None
