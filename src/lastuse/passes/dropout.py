"""Separate dropout's random draw from its arithmetic, and keep the mask as bits (as bytes on a GPU).

Torch draws the mask into a tensor like the input, scales it and multiplies. Here the draw stays where it
is among the other draws but reads nothing, and the scaling is plain arithmetic that may be tiled or repeated.

For example,

    def @main(%x: Tensor[(4, 64), float32]) {
      let %y: Tensor[(4, 64), float32] = aten.dropout.default(%x, 0.5, true);
      %y
    }

becomes

      let %draw_bits: Tensor[(4, 8), uint8] = lastuse.draw_bits([4, 8], 64, 0.5, "cpu");
      let %unpack_bits: Tensor[(4, 64), bool] = lastuse.unpack_bits(%draw_bits);
      ...
      let %div: Tensor[(4, 64), float32] = aten.div.Scalar(%to_copy, 0.5);
      let %y: Tensor[(4, 64), float32] = aten.mul.Tensor(%x, %div);
      ...
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from lastuse.ir.attention import FUSED, FUSED_BACKWARD, is_drawing
from lastuse.ir.builder import Builder, dense, narrowed
from lastuse.ir.devices import HOST_SPACE, Feature, is_host
from lastuse.ir.nodes import Block, Name, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Size, Sizes, floor_divide, is_symbolic
from lastuse.ir.types import TensorType, tensor
from lastuse.passes.views import PERMUTE

_BITS = 8
_KERNEL, _STATE = 7, 11  # among the arguments of fused attention, and of its backward
_EMPTY = ("aten.empty_like.default", "aten.empty.memory_format")


def split_dropout(block: Block, operators: Operators) -> Block:
    """Replace `dropout`, and `bernoulli_` into a new tensor, by a draw of the same random numbers."""
    producers = {var: op for op in block.ops for var in op.results}
    used: set[Var] = set()
    ops: list[Op] = []
    renamed: dict[Var, Var] = {}
    for original in block.ops:
        op = original.substitute(renamed)
        builder = Builder(op.source, ops)
        if op.name == "aten.dropout.default" and op.args[2] and _can_draw(op.result, op.args[1], operators):
            keep = 1 - op.args[1]
            noise = builder.call("aten.div.Scalar", op.result.type, _draw(builder, op.result, keep), keep)
            builder.define(op.result, "aten.mul.Tensor", op.args[0], noise)
        elif op.name == "aten.bernoulli_.float" and _fills_new_tensor(op, producers, used, operators):
            renamed[op.args[0]] = _draw(builder, op.args[0], op.args[1])
        else:
            ops.append(op)
        used.update(original.uses)
    return replace(block.substitute(renamed), ops=tuple(ops)) if len(ops) != len(block.ops) else block


def split_fused_dropout(block: Block) -> Block:
    """Split a GPU's `native_dropout` into a draw and a scaling, which may round differently."""
    ops: list[Op] = []
    for op in block.ops:
        if op.name == "aten.native_dropout.default" and _is_plain_draw(op):
            builder, (result, mask), (data, probability, _) = Builder(op.source, ops), op.results, op.args
            type_ = data.tensor
            layout = type_.shape, type_.order, Name(type_.dtype)
            builder.define(mask, "lastuse.draw_fused", *layout, probability, type_.device)
            builder.define(result, "aten.native_dropout_backward.default", data, mask, 1 / (1 - probability))
        else:
            ops.append(op)
    return block.with_ops(ops)


def split_attention_dropout(block: Block, operators: Operators, sizes: Sizes) -> Block:
    """Take the draw out of a GPU's fused attention, which can then be tiled by batch and head, or repeated.

    out, total, seed, offset = attention(q, ...)   =>   starts = draw_states(batch, heads, ...)
    attention_backward(..., (seed, offset), ...)        out, total = attention(q, ..., starts, heads)
                                                        attention_backward(..., (), ..., starts, heads)
    """
    read = {*block.returned, *(var for op in block.ops if op.name != FUSED_BACKWARD for var in op.uses)}
    drawn: dict[tuple[Var, ...], tuple[Var, Size]] = {}  # by the state that forward gave
    ops: list[Op] = []
    for op in block.ops:
        if op.name == FUSED and is_drawing(op) and read.isdisjoint(state := op.results[2:]):
            if starts := _draw_states(op, Builder(op.source, ops), operators, sizes):
                drawn[state] = starts, starts.tensor.shape[1]
                op = replace(op, args=(*op.args, *drawn[state]), results=op.results[:2])
        elif op.name == FUSED_BACKWARD and (more := drawn.get(op.args[_STATE])):
            op = replace(op, args=(*op.with_arg(_STATE, ()).args, *more))
        ops.append(op)
    return block.with_ops(ops) if drawn else block


def _draw_states(op: Op, builder: Builder, operators: Operators, sizes: Sizes) -> Var | None:
    query, key = (var.tensor for var in op.args[:2])
    if query.depends_on_data or key.depends_on_data:
        return None
    batch, heads, rows, _ = query.shape
    count = prod(query.sizes_at(sizes)[:2])
    each = operators.device(query.device).draws_per_head(op.args[_KERNEL], rows * key.shape[2], count)
    if each is None:
        return None
    type_ = tensor("int64", (batch, heads, 1, 2), HOST_SPACE)
    return builder.call("lastuse.draw_states", type_, batch, heads, each, query.device)


def _is_plain_draw(op: Op) -> bool:
    """The kernel walks a tensor with gaps in another way, and so draws another mask."""
    type_, probability, is_training = op.args[0].tensor, *op.args[1:]
    is_proper = isinstance(probability, float) and 0 < probability < 1 and is_training is not False
    return is_proper and not type_.depends_on_data and type_.has_strides(dense(type_).strides)


def _can_draw(like: Var, probability: object, operators: Operators) -> bool:
    type_ = like.type
    if (
        not isinstance(type_, TensorType)
        or type_.depends_on_data
        or not type_.is_floating
        or 0 in type_.shape
    ):
        return False
    is_proper = isinstance(probability, float) and 0 < probability < 1
    return is_proper and operators.device(type_.device).has(Feature.BYTE_DRAWS)


def _fills_new_tensor(op: Op, producers: dict[Var, Op], used: set[Var], operators: Operators) -> bool:
    target = op.args[0]
    fresh = target in producers and producers[target].name in _EMPTY and target not in used
    return fresh and op.kwargs.get("generator") is None and _can_draw(target, op.args[1], operators)


def _draw(builder: Builder, like: Var, probability: float) -> Var:
    type_ = like.tensor
    columns = type_.shape[type_.order[-1]] if type_.rank else 1
    if is_host(type_.device) and (is_symbolic(columns) or columns >= _BITS):
        mask = _packed_mask(builder, type_, probability)
    else:
        args = type_.shape, type_.order, probability, type_.device
        mask = builder.call("lastuse.draw", dense(type_, "bool"), *args)
    return builder.call("aten._to_copy.default", dense(type_), mask, dtype=Name(type_.dtype))


def _packed_mask(builder: Builder, type_: TensorType, probability: float) -> Var:
    """Torch draws in the order of memory, so the bits have their dimensions in that order."""
    *rows, columns = (type_.shape[dim] for dim in type_.order)
    packed = tensor("uint8", (*rows, floor_divide(columns + _BITS - 1, _BITS)), type_.device)
    bits = builder.call("lastuse.draw_bits", packed, packed.shape, columns, probability, type_.device)
    padded = tensor("bool", (*rows, _BITS * packed.shape[-1]), type_.device)
    mask = builder.call("lastuse.unpack_bits", padded, bits)
    if padded.shape[-1] != columns:
        mask = narrowed(builder, mask, len(rows), 0, columns)
    dims = tuple(map(type_.order.index, range(type_.rank)))
    strides = tuple(padded.strides[dim] for dim in dims)
    return builder.call(PERMUTE, TensorType("bool", type_.shape, strides, type_.device), mask, dims)
