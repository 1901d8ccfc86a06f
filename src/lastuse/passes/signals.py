"""Rewrite the framing of a signal, and the trimming after an overlap-add, into forms that tile with halos.

For example,

    def @main(%x: Tensor[(1024,), float32]) {
      let %frames: Tensor[(5, 512), float32, strides=(128, 1)] =
          aten.as_strided.default(%x, [5, 512], [128, 1], none);
      %frames
    }

becomes

      let %frames: Tensor[(5, 512), float32, strides=(128, 1)] = aten.unfold.default(%x, 0, 512, 128);
      %frames
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from lastuse.analysis.aliases import aliases_in
from lastuse.ir.builder import dense
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import exact_quotient, floor_divide, same

_OVERLAP_ADDS = ("aten.unfold_backward.default", "aten.col2im.default")


def name_frames(block: Block) -> Block:
    """Replace `as_strided` by `unfold` where that is the same view.

    `as_strided` sees the layout in memory, so no loop can pass through it.
    """
    return block.with_ops((op.name == "aten.as_strided.default" and _as_unfold(op)) or op for op in block.ops)


def _as_unfold(op: Op) -> Op | None:
    signal, frames = op.args[0].tensor, op.result.tensor
    if op.args[3] is not None or frames.rank != signal.rank + 1 or op.depends_on_data:
        return None
    size = frames.shape[-1]
    for dim, (length, stride) in enumerate(zip(signal.shape, signal.strides, strict=True)):
        step = exact_quotient(frames.strides[dim], stride) if stride != 0 else None
        if not isinstance(size, int) or not isinstance(step, int) or step < 1 or size < 1:
            continue
        shape, strides = [*signal.shape, size], [*signal.strides, stride]
        shape[dim], strides[dim] = floor_divide(length - size, step) + 1, step * stride
        if shape[dim] != 0 and all(map(same, shape, frames.shape)) and frames.has_strides(tuple(strides)):
            return replace(op, name="aten.unfold.default", args=(op.args[0], dim, size, step))
    return None


def trim_by_padding(block: Block, operators: Operators) -> Block:
    """Replace a slice that trims an overlap-add's ends by a negative padding.

    A slice names rows of the whole tensor, while a padding names those at the ends of any tile.
    """
    added = {op.result for op in block.ops if op.name in _OVERLAP_ADDS}
    if not added:
        return block
    aliases = aliases_in(block, operators)
    sharers = Counter(root for var in set(block.returned) for root in aliases.roots(var))
    renamed: dict[Var, Var] = {}
    ops = []
    for original in block.ops:
        op = original.substitute(renamed)
        if op.name == "aten.slice.Tensor" and aliases.is_plain(op.result):
            root = aliases.roots(op.result)[0]
            if root in added and sharers[root] <= 1 and (amounts := _trimmed(op)):
                renamed[op.result] = copy = op.result.with_type(dense(op.result.tensor))
                op = Op("aten.constant_pad_nd.default", (op.args[0], amounts, 0), {}, (copy,), op.source)
        ops.append(op)
    return Block(block.params, tuple(ops), Block((), (), block.results).substitute(renamed).results)


def _trimmed(op: Op) -> tuple[int, ...] | None:
    """The padding that does what a slice does, if that keeps most of the rows."""
    whole, (dim, start, end, step) = op.args[0].tensor, op.args[1:]
    if not whole.is_static or step != 1 or not all(isinstance(item, int | None) for item in (start, end)):
        return None
    size = whole.shape[dim]
    kept = range(size)[start:end]
    if not size / 2 < len(kept) < size:
        return None
    return (*[0, 0] * (whole.rank - 1 - dim % whole.rank), -kept.start, kept.stop - size)
