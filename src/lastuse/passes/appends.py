"""Grow a cache in place: a `cat` onto a donated input becomes a write into the room behind it.

The dimension that grows is put outermost, so the cache has other strides than in eager. That is done only
where no reader could pass those strides on.

For example,

    def @main(%host: _Host, %old: Tensor[(8, 99, 64), float32], %new: Tensor[(8, 1, 64), float32]) {
      let %keys: Tensor[(8, 100, 64), float32] = aten.cat.default([%old, %new], 1);
      lastuse.store(%host, 0, %keys);
      %keys
    }

becomes, if `%old` is donated,

      let %keys: Tensor[(8, 100, 64), float32, strides=(64, 512, 1)] = lastuse.append(%old, %new, 1);
      %keys
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from lastuse.analysis.aliases import Aliases, aliases_in
from lastuse.ir.attention import PLAIN
from lastuse.ir.caches import APPEND, HAND_OVER, LEAST_BYTES
from lastuse.ir.devices import is_host
from lastuse.ir.nodes import Block, Name, Op, Var
from lastuse.ir.types import tensor
from lastuse.passes.stage import PassContext
from lastuse.passes.views import PERMUTE, RESHAPE

_CAT = "aten.cat.default"
_VIEWS = (PERMUTE, "aten.slice.Tensor", "aten.narrow.default", "aten.expand.default")  # which never copy
_HIDE_LAYOUT = (PLAIN, "aten.matmul.default", "aten.bmm.default", HAND_OVER)


def extended_inputs(block: Block) -> dict[Var, Op]:
    """Map each input whose only use is a `cat` onto its end to that `cat`. Its strides do not matter."""
    readers = _readers(block)
    cats = {
        var: readers[var][0] for var in block.params if len(readers[var]) == 1 and var not in block.returned
    }
    return {var: op for var, op in cats.items() if op.name == _CAT and _extends(op, var)}


def grow_in_place(block: Block, donated: Collection[Var], in_store: bool, context: PassContext) -> Block:
    """Replace the `cat` onto each `donated` cache by an `append`, where that cannot be observed.

    A GPU's cache grows so only if it is `in_store`.
    """
    aliases, readers = aliases_in(block, context.operators), _readers(block)
    renamed: dict[Var, Var] = {}
    replaced: dict[Op, Op | None] = {}
    for cache, cat in extended_inputs(block).items():
        if cache not in donated or not _can_grow(cat, aliases, context):
            continue
        if not (in_store or is_host(cache.tensor.device)):
            continue
        users = list(_users(cat.result, readers))
        hand_overs = [op for op in users if op.name == HAND_OVER]
        if hand_overs and all(map(_hides_layout, users)):
            made = cat.result.tensor
            dim = cat.args[1] % made.rank
            order = (dim, *(other for other in range(made.rank) if other != dim))
            renamed[cat.result] = grown = cat.result.with_type(
                tensor(made.dtype, made.shape, made.device, order)
            )
            replaced[cat] = Op(APPEND, (*cat.args[0], dim), {}, (grown,), cat.source)
            replaced.update(dict.fromkeys(hand_overs))  # there is nothing to free
    if not replaced:
        return block
    ops = (replaced.get(op, op) for op in block.ops)
    results = tuple(renamed.get(item, item) if isinstance(item, Var) else item for item in block.results)
    return Block(block.params, tuple(op.substitute(renamed) for op in ops if op is not None), results)


def _readers(block: Block) -> defaultdict[Var, list[Op]]:
    readers: defaultdict[Var, list[Op]] = defaultdict(list)
    for op in block.ops:
        for var in op.uses:
            readers[var].append(op)
    return readers


def _extends(cat: Op, cache: Var) -> bool:
    parts, made = cat.args[0], cat.result.tensor
    is_alike = all((var.tensor.dtype, var.tensor.rank) == (made.dtype, made.rank) for var in parts)
    return bool(len(parts) == 2 and parts[0] is cache and parts[1] is not cache and is_alike)


def _can_grow(cat: Op, aliases: Aliases, context: PassContext) -> bool:
    made = cat.result.tensor
    is_plain = aliases.is_plain(cat.args[0][0]) and aliases.is_plain(cat.result)
    return is_plain and not made.depends_on_data and made.bytes_at(context.sizes) >= LEAST_BYTES


def _users(var: Var, readers: defaultdict[Var, list[Op]]) -> Iterator[Op]:
    """The calls that read a value or a view of it."""
    for op in readers[var]:
        if op.name in _VIEWS or (op.name == RESHAPE and _long_sizes(op.result) == _long_sizes(var)):
            yield from _users(op.result, readers)
        else:
            yield op


def _long_sizes(var: Var) -> list[object]:
    return [size for size in var.tensor.shape if size != 1]


def _hides_layout(op: Op) -> bool:
    """Whether the layout of a call's result is the same for any of its operand."""
    if op.name == "aten.clone.default":
        return bool(op.kwargs.get("memory_format") == Name("contiguous_format"))
    if op.name == RESHAPE:  # of repeated heads, so a copy
        operand = op.args[0].tensor
        return any(
            stride == 0 and size != 1 for size, stride in zip(operand.shape, operand.strides, strict=True)
        )
    return op.name in _HIDE_LAYOUT
