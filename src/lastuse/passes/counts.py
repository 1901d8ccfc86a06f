"""Read each data-dependent size early, so that it does not force a large tensor to be held whole.

Such a size is read from the first tensor that has it, and not from a later one that a loop could make in
tiles. A mean over such a size becomes a sum and a division, which is right even if a loop makes no trip.

For example,

    def @main(%x: Tensor[(64,), float32], %mask: Tensor[(64,), bool]) {
      let %kept: Tensor[(u0,), float32] = aten.masked_select.default(%x, %mask);
      let %mean: Tensor[(), float32] = aten.mean.default(%kept);
      %mean
    }

becomes

      let %kept: Tensor[(u0,), float32] = aten.masked_select.default(%x, %mask);
      let %sym_size: Int = aten.sym_size.int(%kept, 0);
      let %mul: Int = py.mul(1, %sym_size);
      let %sum: Tensor[(1,), float32] = aten.sum.dim_IntList(%kept, [0], true);
      let %div: Tensor[(1,), float32] = aten.div.Scalar(%sum, %mul);
      let %mean: Tensor[(), float32] = aten.reshape.default(%div, []);
      %mean
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from lastuse.ir.nodes import Argument, Block, Op, Var
from lastuse.ir.sizes import Size, depends_on_data
from lastuse.ir.types import INT, TensorType
from lastuse.passes.arithmetic import Arithmetic

SIZE = "aten.sym_size.int"
_MEANS = ("aten.mean.default", "aten.mean.dim")
_NONE, _MEAN = 0, 1
# Elementwise losses, with the argument that is the reduction.
_LOSSES = {"mse_loss": 2, "l1_loss": 2, "smooth_l1_loss": 2, "huber_loss": 2, "binary_cross_entropy": 3}
_LOSSES["binary_cross_entropy_with_logits"] = 4


def spell_out_counts(block: Block) -> Block:
    """Read each data-dependent size once, and rewrite the sizes and means that use it."""
    if not any(has_count(var) for op in block.ops for var in op.results):
        return block
    ops: list[Op] = []
    firsts: dict[Size, Var] = {}
    for op in block.ops:
        math = Arithmetic(op.source, ops)
        if not (op.is_kernel and op.operands and has_count(op.operands[0]) and _rewrite(op, math, firsts)):
            ops.append(op)
        for var in filter(has_count, op.results):
            for dim, size in enumerate(var.tensor.shape):
                if depends_on_data(size) and size not in firsts:
                    firsts[size] = math.call(SIZE, INT, var, dim)
    return block.with_ops(ops)


def _product(math: Arithmetic, sizes: Iterable[Size], known: dict[Size, Var]) -> Argument:
    """The product of some sizes, as a number when the program runs."""
    total: Argument = 1
    for size in sizes:
        total = math.call("py.mul", INT, total, known.get(size, size))
    return total


def has_count(var: Var) -> bool:
    """Return whether it is a tensor with a size that depends on data."""
    return isinstance(var.type, TensorType) and var.type.depends_on_data


def _rewrite(op: Op, math: Arithmetic, known: dict[Size, Var]) -> bool:
    data, name = op.operands[0], op.name.split(".")[1]
    shape = data.tensor.shape
    if not all(size in known for size in shape if depends_on_data(size)):
        return False
    if op.name in (SIZE, "aten.sym_numel.default"):
        sizes = [shape[op.args[1]]] if op.name == SIZE else shape
        math.define(op.result, "py.int", _product(math, sizes, known))
    elif op.name in _MEANS and not op.kwargs.get("dtype"):
        named = op.args[1] if len(op.args) > 1 and op.args[1] else range(len(shape))
        dims = [dim % len(shape) for dim in named]
        if has_count(op.result):
            return False
        _divided(math, op.result, data, dims, _product(math, (shape[dim] for dim in dims), known))
    elif name in _LOSSES and op.args[_LOSSES[name]] != _NONE and op.args[1].tensor.shape == shape:
        each = data.with_type(replace(data.tensor, dtype=op.result.tensor.dtype))
        math.ops.append(replace(op.with_arg(_LOSSES[name], _NONE), results=(each,)))
        divisor = _product(math, shape, known) if op.args[_LOSSES[name]] == _MEAN else 1
        _divided(math, op.result, each, range(len(shape)), divisor)
    else:
        return False
    return True


def _divided(math: Arithmetic, result: Var, data: Var, dims: Iterable[int], divisor: Argument) -> None:
    total = math.sum(math.wide(data), list(dims))
    math.give(result, math.map("div.Scalar", total, divisor))
