"""Keep tensors in the layout that their kernels want, from one such kernel to the next.

`lastuse.convolve` reads and gives channels-last tensors, and a layer norm copies an input that is not
contiguous. So such a value gets a *twin* in that layout. Operators that keep their operand's layout pass
twins on. Any other reader, and the caller, gets a copy in the layout that the model as written has there.

For example,

    def @main(%x: Tensor[(4, 8), float32, strides=(1, 4)]) {
      let %norm: Tensor[(4, 8), float32] = aten.layer_norm.default(%x, [8], none, none, 1e-05, true);
      let %sum: Tensor[(4, 8), float32, strides=(1, 4)] = aten.add.Tensor(%x, %norm);
      let %y: Tensor[(4, 8), float32] = aten.layer_norm.default(%sum, [8], none, none, 1e-05, true);
      %y
    }

becomes

      let %x_1: Tensor[(4, 8), float32] = aten.clone.default(%x, memory_format=contiguous_format);
      let %norm: Tensor[(4, 8), float32] = aten.layer_norm.default(%x_1, [8], none, none, 1e-05, true);
      let %sum: Tensor[(4, 8), float32] = aten.add.Tensor(%x_1, %norm);
      let %y: Tensor[(4, 8), float32] = aten.layer_norm.default(%sum, [8], none, none, 1e-05, true);
      %y
"""

from __future__ import annotations

from lastuse.analysis.aliases import Aliases, aliases_in
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Block, Name, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.types import TensorType, channels_last, dense_strides, tensor
from lastuse.passes.dead_code import remove_dead_code
from lastuse.passes.native.products import CONVOLVE
from lastuse.passes.views import PERMUTE, permuted

Order = tuple[int, ...]

_KEEP_LAYOUT = frozenset(
    """
    add sub mul div relu relu6 gelu silu mish elu tanh sigmoid leaky_relu hardtanh hardswish hardsigmoid clamp
    """.split()
)
_KEEP_CHANNELS_LAST = frozenset(
    """
    cat constant_pad_nd batch_norm max_pool2d avg_pool2d adaptive_avg_pool2d upsample_nearest2d
    upsample_bilinear2d
    """.split()
)


def is_dense(type_: TensorType) -> bool:
    """Return whether a type has known sizes, and neither gaps nor overlap."""
    return _lies_in(type_, type_.order) and not type_.depends_on_data


def _lies_in(type_: TensorType, order: Order) -> bool:
    return type_.rank == len(order) and type_.has_strides(dense_strides(type_.shape, order))


def keep_layouts(block: Block, operators: Operators) -> Block:
    """Propagate the layouts that convolutions and layer norms want.

    Assumes that each `lastuse.convolve` still has the type of the convolution that it replaced.
    """
    twins = _Twins(aliases_in(block, operators))
    ops: list[Op] = []
    for op in block.ops:
        twins.add(op, Builder(op.source, ops))
    return remove_dead_code(block.with_ops(ops), operators)


class _Twins:
    """The values that have a twin. Both are made, and the one that nothing reads is dead code."""

    def __init__(self, aliases: Aliases) -> None:
        self._is_plain = aliases.is_plain
        self._twins: dict[Var, Var] = {}

    def add(self, op: Op, builder: Builder) -> None:
        if op.name == CONVOLVE:
            order = channels_last(op.result.tensor.rank)
            self._make(op.with_arg(0, self._in_order(op.args[0], order, builder)), order, builder)
        elif op.name == "aten.layer_norm.default" and op.result.tensor.is_contiguous:
            order = tuple(range(op.result.tensor.rank))
            builder.ops.append(op.with_arg(0, self._in_order(op.args[0], order, builder)))
        elif op.name == PERMUTE and op.args[0] in self._twins and self._is_plain(op.result):
            builder.ops.append(op)
            self._twins[op.result] = permuted(builder, self._twins[op.args[0]], op.args[1])
        elif _pools_whole_planes(op) and self._is_plain(op.args[0]):
            builder.ops.append(op.substitute(self._twins))
        elif kept := self._kept_order(op):
            self._make(op.substitute(self._twins), kept, builder)
        else:
            builder.ops.append(op)

    def _in_order(self, var: Var, order: Order, builder: Builder) -> Var:
        for candidate in (self._twins.get(var, var), var):
            if _lies_in(candidate.tensor, order):
                return candidate
        if not (self._is_plain(var) and is_dense(var.tensor)):
            return var
        self._twins[var] = _copy(builder, _twin(var, order), var)
        return self._twins[var]

    def _make(self, op: Op, order: Order, builder: Builder) -> None:
        """`op` gives its result in `order`, whatever its type says."""
        twin = op.result if _lies_in(op.result.tensor, order) else _twin(op.result, order)
        builder.ops.append(op.with_operands(op.operands, (twin,)))
        if twin is not op.result:
            _copy(builder, op.result, twin)
        if self._is_plain(op.result):
            self._twins[op.result] = twin

    def _kept_order(self, op: Op) -> Order | None:
        """That of the result if the call is given twins, where that is known."""
        if not (op.name.startswith("aten.") and len(op.results) == 1 and op.operands):
            return None
        if op.operands[0] not in self._twins or not all(map(self._is_plain, (*op.operands, op.result))):
            return None
        first, *others = (self._twins.get(var, var).type for var in op.operands)
        assert isinstance(first, TensorType)
        name = op.name.split(".")[1]
        if name in _KEEP_CHANNELS_LAST and _lies_in(first, channels_last(4)):
            order = channels_last(4)
        elif name in _KEEP_LAYOUT and first.shape == op.result.tensor.shape:
            order = first.order
        else:
            return None
        all_follow = all(_follows(type_, order) for type_ in others if isinstance(type_, TensorType))
        return order if all_follow and is_dense(op.result.tensor) else None


def _pools_whole_planes(op: Op) -> bool:
    """Whether it leaves one number of each channel, so that its result has only one layout."""
    if op.name not in ("aten.mean.dim", "aten.sum.dim_IntList", "aten.amax.default") or not op.args[1]:
        return False
    rank = op.args[0].tensor.rank
    return rank > 2 and {dim % rank for dim in op.args[1]} == set(range(2, rank))


def _follows(type_: TensorType, order: Order) -> bool:
    """Whether an operand, which may lack the first dimensions, lies in that order."""
    missing = len(order) - type_.rank
    return type_.rank <= 1 or _lies_in(type_, tuple(dim - missing for dim in order if dim >= missing))


def _twin(var: Var, order: Order) -> Var:
    return var.with_type(tensor(var.tensor.dtype, var.tensor.shape, var.tensor.device, order))


def _copy(builder: Builder, result: Var, source: Var) -> Var:
    """Torch has names for two layouts. A copy in any other is a view of a contiguous one."""
    type_, order = result.tensor, result.tensor.order
    if type_.is_contiguous or _lies_in(type_, channels_last(4)):
        layout = "contiguous_format" if type_.is_contiguous else "channels_last"
        return builder.define(result, "aten.clone.default", source, memory_format=Name(layout))
    turned = permuted(builder, source, order)
    copied = _copy(builder, _twin(turned, tuple(range(type_.rank))), turned)
    return builder.define(result, PERMUTE, copied, tuple(map(order.index, range(type_.rank))))
