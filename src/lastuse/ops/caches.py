"""The kernels of the operators in `ir.caches`, and the models of their scratch."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from lastuse.internals import kernel_of
from lastuse.ir.caches import APPEND, APPEND_IN_STORE, BLOCKWISE_ATTENTION, DROP_PAGES, PUT_IN_STORE
from lastuse.ir.devices import is_host
from lastuse.ir.nodes import Op
from lastuse.ir.sizes import Sizes
from lastuse.memory import access, offloading, page_cache, scratch
from lastuse.memory.growth import write_in_order
from lastuse.memory.recipes import WINDOW_BYTES, Geometry
from lastuse.ops import native

IN_STORE = frozenset({APPEND_IN_STORE, PUT_IN_STORE, DROP_PAGES})
BLOCK_BYTES = 4 << 20  # of keys, and likewise of values, that attention reads at once
_SCORES = 1 << 20  # the most that are made at once without the native kernel
_NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def append(cache: Tensor, new: Tensor, dim: int) -> Tensor:
    """Write `new` into the room behind `cache` along `dim`, and return the longer view."""
    grown = _longer(cache, new.size(dim), dim)
    grown.narrow(dim, cache.size(dim), new.size(dim)).copy_(new)
    return grown


def append_in_store(cache: Tensor, new: Tensor, dim: int) -> Tensor:
    """Append to a cache that lives in a store, without keeping the written pages in memory."""
    if source := offloading.source_of(cache):
        grown = _longer(cache, new.size(dim), dim)
        source.write(Geometry.of(grown).narrowed(dim, cache.size(dim), new.size(dim)), new)
        return grown
    if page_cache.is_used():
        scratch.put_away(grown := append(cache, new, dim))
        return grown
    end = (int(cache.storage_offset()) + cache.size(dim) * cache.stride(dim)) * cache.itemsize
    write_in_order(cache, new.movedim(dim, 0), end)
    return _longer(cache, new.size(dim), dim)


def _longer(cache: Tensor, added: int, dim: int) -> Tensor:
    shape = list(cache.shape)
    shape[dim] += added
    return cache.as_strided(shape, cache.stride()).data


def put_in_store(value: Tensor) -> Tensor:
    """Copy a tensor to its device's store, keeping the order of its dimensions in memory."""
    if not value.numel():
        return value.clone()
    if not value.is_cpu:
        return offloading.copy_of(value)
    order = Geometry.of(value).order
    ordered, vector = value.permute(order), scratch.allocate(value.numel(), value.dtype)
    write_in_order(vector, ordered)
    return vector.view(ordered.shape).permute([order.index(dim) for dim in range(value.dim())]).data


def blockwise_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, scale: float | None
) -> Tensor:
    """Attend to keys and values a block at a time, merging the softmaxes by their log-sum-exps."""
    made = torch.empty_like(query)
    wide = torch.promote_types(query.dtype, torch.float32)
    total, weight = (
        torch.zeros_like(query, dtype=wide),
        query.new_full(query.shape[:3], -torch.inf, dtype=wide),
    )
    step = max(BLOCK_BYTES * key.size(2) // max(key.nbytes, 1), 1)
    attend = _attend_natively
    if not (query.is_cpu and query.dtype in _NATIVE_DTYPES and native.available()):
        attend, step = _attend, max(min(step, _SCORES // max(weight.numel(), 1)), 1)
    starts = range(0, key.size(2), step)
    access.announce(item[:, :, start : start + step] for start in starts for item in (key, value))
    for start in starts:
        keys = slice(start, start + step)
        mask = attn_mask if attn_mask is None or attn_mask.size(3) == 1 else attn_mask[..., keys]
        part, added = attend(query, _in_memory(key[:, :, keys]), _in_memory(value[:, :, keys]), mask, scale)
        before, weight = weight, torch.logaddexp(weight, added)
        # A mask of the lowest float swallows the scores of a row that it hides, whose keys then weigh alike.
        is_swallowed, stop = (before == added) & (weight == added), min(start + step, key.size(2))
        share = added.sub(weight).exp_().masked_fill_(is_swallowed, (stop - start) / stop)
        share = share.masked_fill_(added == -torch.inf, 0).unsqueeze(3)
        total.mul_(1 - share).addcmul_(part, share)
        del part
    return made.copy_(total)


def _in_memory(block: Tensor) -> Tensor:
    return block if access.recipe_of(block) is None else access.fetch(block, block.dtype)


def _attend_natively(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: Any
) -> tuple[Tensor, Tensor]:
    totals = query.new_empty(query.shape[:3], dtype=torch.float32)
    attend = kernel_of(native.operator("lastuse.attend_totalling"))
    return attend(totals, query, key, value, mask, None, scale, (0, 1, 2, 3)), totals


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: Any) -> tuple[Tensor, Tensor]:
    """Attend to one block in plain torch, treating the heads that share keys as further queries."""
    wide, (batch, heads, _, depth) = torch.promote_types(query.dtype, torch.float32), key.shape
    scores = query.to(wide).reshape(batch, heads, -1, depth) @ key.to(wide).mT
    each = scores.mul_(depth**-0.5 if scale is None else scale).view(*query.shape[:3], -1)
    if mask is not None:
        each.masked_fill_(~mask, -torch.inf) if mask.dtype is torch.bool else each.add_(mask)
    totals = each.logsumexp(3)
    each.sub_(totals.nan_to_num(torch.nan, torch.inf, 0).unsqueeze(3)).exp_()
    each.div_(each.sum(3, keepdim=True).clamp_(min=0.5))  # not 1 where a mask has swallowed the scores
    return (scores @ value.to(wide)).view(query.shape), totals


KERNELS: dict[str, Callable[..., Any]] = {
    APPEND: append,
    APPEND_IN_STORE: append_in_store,
    PUT_IN_STORE: put_in_store,
    BLOCKWISE_ATTENTION: blockwise_attention,
    DROP_PAGES: lambda cache: scratch.put_away(cache),
}


def hidden_scratch(op: Op, sizes: Sizes) -> int:
    """Return the pages of stores that a call has in memory for a moment."""
    if op.name == BLOCKWISE_ATTENTION:
        return 2 * min(op.args[1].tensor.bytes_at(sizes), BLOCK_BYTES) + WINDOW_BYTES
    if op.name == APPEND_IN_STORE:  # a cache that has no room is copied first
        return int(op.args[1].tensor.bytes_at(sizes)) + 3 * scratch.CHUNK_BYTES
    return scratch.CHUNK_BYTES


def scratch_bytes(op: Op, sizes: Sizes) -> int:
    """Return what a call takes from its device's allocator for a moment.

    Attention has a total and a part, in float32. On a GPU, what goes to the host is first put in order, and
    a cache that is written is brought to the device for that.
    """
    if op.name == BLOCKWISE_ATTENTION:
        return 2 * 4 * int(prod(op.result.tensor.sizes_at(sizes)))
    moved = op.args[1 if op.name == APPEND_IN_STORE else 0].tensor
    return 0 if is_host(moved.device) else int(moved.bytes_at(sizes))
