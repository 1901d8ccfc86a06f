"""Canonicalise views into a few forms that hold for any strides and any tile size.

Every view that keeps the order of elements becomes `reshape`, and every exchange of dimensions `permute`.
Chains of them collapse. `reshape` may copy, so views of storage that is written or has escaped are kept.

For example,

    def @main(%x: Tensor[(2, 3, 4), float32]) {
      let %flat: Tensor[(24,), float32] = aten.view.default(%x, [-1]);
      let %row: Tensor[(1, 24), float32] = aten.unsqueeze.default(%flat, 0);
      let %y: Tensor[(1, 24), float32] = aten.sin.default(%row);
      %y
    }

becomes

      let %row: Tensor[(1, 24), float32] = aten.reshape.default(%x, [1, 24]);
      let %y: Tensor[(1, 24), float32] = aten.sin.default(%row);
      %y
"""

from __future__ import annotations

from dataclasses import replace

from lastuse.analysis.aliases import aliases_in
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import depends_on_data, same
from lastuse.ir.types import TensorType

RESHAPE, PERMUTE = "aten.reshape.default", "aten.permute.default"
_SLICES = ("aten.slice.Tensor", "aten.alias.default")
_RESHAPES = frozenset(
    "view _unsafe_view reshape flatten unflatten squeeze unsqueeze view_as reshape_as ravel".split()
)
_SAME = frozenset({"alias", "detach", "expand", "slice", "reshape", "flatten"})


def permuted(builder: Builder, var: Var, dims: tuple[int, ...]) -> Var:
    """Emit a `permute` of `var`, and return the view."""
    type_ = var.tensor
    shape, strides = (tuple(items[dim] for dim in dims) for items in (type_.shape, type_.strides))
    return builder.define(
        var.with_type(TensorType(type_.dtype, shape, strides, type_.device)), PERMUTE, var, dims
    )


def simplify_views(block: Block, operators: Operators) -> Block:
    """Canonicalise the block's views, collapse chains of them, and remove those that change nothing."""
    aliases = aliases_in(block, operators)
    results = set(block.returned)
    producers: dict[Var, Op] = {}
    renamed: dict[Var, Var] = {}
    ops = []
    for original, facts in zip(block.ops, aliases.facts, strict=True):
        op = original.substitute(renamed)
        if op.name in _SLICES and op.result not in results and _changes_nothing(op):
            renamed[op.result] = op.args[0]  # it is its operand, whatever is written to either
            continue
        if _is_simple(op) and aliases.is_plain(original.args[0]) and aliases.is_plain(op.result):
            if facts.is_view:
                op = _collapsed(_canonical(op), producers)
            if op.result in results and _changes_nothing(original):
                op = original.substitute(renamed)  # it may return its very operand, which a caller can tell
            elif op.result not in results and _changes_nothing(op):
                renamed[op.result] = op.args[0]
                continue
            producers[op.result] = op
        ops.append(op)
    return block.with_ops(ops)


def _is_simple(op: Op) -> bool:
    if (
        not (op.name.startswith("aten.") and op.args and isinstance(op.args[0], Var))
        or op.unpack
        or not op.results
    ):
        return False
    before, after = op.args[0].type, op.result.type
    return isinstance(before, TensorType) and isinstance(after, TensorType) and before.dtype == after.dtype


def _canonical(op: Op) -> Op:
    name, source = op.name.split(".")[1], op.args[0]
    dims = list(range(source.tensor.rank))
    # A size that depends on data has no value when the program runs, but `reshape` can work one out.
    shape = tuple(-1 if depends_on_data(size) else size for size in op.result.tensor.shape)
    if name in _RESHAPES and (-1 not in shape or (shape.count(-1) == 1 and 0 not in shape)):
        return replace(op, name=RESHAPE, args=(source, shape), kwargs={})
    # To `expand`, -1 is the size that the operand has there.
    given = (*[1] * (len(shape) - len(dims)), *source.tensor.shape)
    keeps_counts = all(new != -1 or old != 1 for old, new in zip(given, shape, strict=False))
    if name in ("expand", "expand_as", "broadcast_to") and keeps_counts:
        return replace(op, name="aten.expand.default", args=(source, shape), kwargs={})
    if name == "permute":
        dims = [dim % len(dims) for dim in op.args[1]]
    elif name in ("t", "numpy_T"):
        dims.reverse()
    elif name in ("transpose", "swapaxes", "swapdims", "mT") and dims:
        first, second = op.args[1:] or (-2, -1)
        dims[first], dims[second] = dims[second], dims[first]
    else:
        return op
    return replace(op, name=PERMUTE, args=(source, tuple(dims)), kwargs={})


def _collapsed(op: Op, producers: dict[Var, Op]) -> Op:
    inner = producers.get(op.args[0])
    if inner is None or inner.name != op.name:
        return op
    if op.name == PERMUTE:
        return replace(op, args=(inner.args[0], tuple(inner.args[1][dim] for dim in op.args[1])))
    return op.with_arg(0, inner.args[0]) if op.name == RESHAPE else op


def _changes_nothing(op: Op) -> bool:
    before, after = op.args[0].tensor, op.result.tensor
    if op.name == PERMUTE:
        return bool(op.args[1] == tuple(range(before.rank)))
    alike = before.rank == after.rank and all(map(same, before.shape, after.shape))
    return op.name.split(".")[1] in _SAME and alike
