"""Below autograd, kernels also return what backward needs. If nothing reads that, call the plain form."""

from __future__ import annotations

from lastuse.ir.nodes import Block, Op

_FLASH = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_POOLS = {f"aten.max_pool{rank}d_with_indices.default": f"aten.max_pool{rank}d.default" for rank in (2, 3)}


def drop_unread_results(block: Block) -> Block:
    read = {*block.returned, *(var for op in block.ops for var in op.uses)}
    return block.with_ops(
        _plain(op) if op.unpack and read.isdisjoint(op.results[1:]) else op for op in block.ops
    )


def _plain(op: Op) -> Op:
    if op.name in _POOLS:
        return Op(_POOLS[op.name], op.args, op.kwargs, op.results[:1], op.source)
    if op.name != _FLASH:
        return op
    args = (*op.args[:3], op.kwargs.get("attn_mask"), *op.args[3:])
    shares_heads = op.args[0].tensor.shape[1] != op.args[1].tensor.shape[1]
    kwargs = {"scale": op.kwargs.get("scale"), "enable_gqa": shares_heads}
    return Op("aten.scaled_dot_product_attention.default", args, kwargs, op.results[:1], op.source)
