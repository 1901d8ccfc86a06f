"""Replace a kernel that also returns values for backward by its plain form, if nothing reads them.

For example,

    def @main(%x: Tensor[(3, 8, 8), float32]) {
      let (%y: Tensor[(3, 4, 4), float32], %indices: Tensor[(3, 4, 4), int64]) =
          aten.max_pool2d_with_indices.default(%x, [2], [2], [0], [1], false);
      %y
    }

becomes

      let %y: Tensor[(3, 4, 4), float32] = aten.max_pool2d.default(%x, [2], [2], [0], [1], false);
      %y
"""

from __future__ import annotations

from lastuse.ir.attention import FUSED, ON_CPU, PLACES, PLAIN, described, mask_of
from lastuse.ir.nodes import Block, Op

_POOLS = {f"aten.max_pool{rank}d_with_indices.default": f"aten.max_pool{rank}d.default" for rank in (2, 3)}


def drop_unread_results(block: Block) -> Block:
    """Rewrite the poolings and attentions of which only the first result is read."""
    read = {*block.returned, *(var for op in block.ops for var in op.uses)}
    return block.with_ops(
        _plain(op) if op.unpack and read.isdisjoint(op.results[1:]) else op for op in block.ops
    )


def _plain(op: Op) -> Op:
    if op.name in _POOLS:
        return Op(_POOLS[op.name], op.args, op.kwargs, op.results[:1], op.source)
    if op.name not in (ON_CPU, FUSED):
        return op
    places = PLACES[op.name]
    args = (*op.args[:3], mask_of(op), op.args[places.dropout], op.args[places.causal])
    kwargs = {
        "scale": op.kwargs.get("scale") if op.name == ON_CPU else op.args[6],
        "enable_gqa": described(op).shares_heads,
    }
    return Op(PLAIN, args, kwargs, op.results[:1], op.source)
