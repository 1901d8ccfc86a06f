"""Tensors with room behind them, in memory or in a store, into which a cache grows in place.

The dimension that grows is outermost. So the tensor stays dense, and its strides never change.
"""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from weakref import WeakSet

import torch
from torch import Tensor

from lastuse.internals import body_address, storage_holders
from lastuse.memory import access, offloading, scratch
from lastuse.memory.ledger import HOST_LEDGER
from lastuse.memory.recipes import Geometry

_ROOM_SHARE, _LEAST_ROOM = 4, 64  # a cache gets room for a quarter more positions, or at least so many
# The storages that `with_room` has made. Any other may have an owner that torch cannot count.
_roomy: WeakSet[torch.UntypedStorage] = WeakSet()


@lru_cache(maxsize=64)
def growing_strides(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    """Return the dense strides with which `dim` is outermost."""
    others = [max(size, 1) for at, size in enumerate(shape) if at != dim]
    strides = [prod(others[at + 1 :]) for at in range(len(others))]
    return (*strides[:dim], prod(others), *strides[dim:])


def has_room(cache: Tensor, dim: int, length: int, in_store: bool) -> bool:
    """Whether it can grow to `length` where it is, unseen: no other tensor may have its storage."""
    strides = cache.stride()
    return (
        strides == growing_strides(cache.shape, dim)
        and cache.storage_offset() + length * strides[dim] <= _private_elements(cache)
        and cache.is_inference() == torch.is_inference_mode_enabled()
        and (not in_store or access.is_in_scratch(cache))
    )


def _private_elements(cache: Tensor) -> int:
    """Return the length of a storage that `with_room` made and only `cache` has. For any other it is 0."""
    if not cache.is_cpu:
        source = offloading.source_of(cache)
        return len(source.on_host) if source and source.on_host is not None and source.has_one_tensor else 0
    storage = cache.untyped_storage()
    is_alone = storage_holders(body_address(storage)) == 2  # the tensor and `storage` itself
    is_private = is_alone and storage in _roomy and not storage.is_shared()
    return storage.nbytes() // cache.itemsize if is_private else 0


def with_room(cache: Tensor, dim: int, length: int, most: int, in_store: bool) -> Tensor:
    """Copy a cache so that it can grow to `length` and further: in memory, never beyond `most`."""
    strides, roomy = growing_strides(cache.shape, dim), length + max(length // _ROOM_SHARE, _LEAST_ROOM)
    count = max((roomy if in_store else min(roomy, most)) * strides[dim], 1)
    if not cache.is_cpu:
        return offloading.copy_with_room(cache, Geometry(0, tuple(cache.shape), strides), count)
    if in_store:
        vector = scratch.allocate(count, cache.dtype)
        write_in_order(vector, cache.movedim(dim, 0))
    elif HOST_LEDGER.has_net:  # which can then move it
        vector = torch.empty(count, dtype=cache.dtype, device="cpu")
    else:  # room that is not touched takes no memory, whatever `malloc` would do
        vector = torch.frombuffer(
            mmap.mmap(-1, count * cache.itemsize, access=mmap.ACCESS_COPY), dtype=cache.dtype
        )
    made = vector.as_strided(cache.shape, strides)
    _roomy.add(made.untyped_storage())
    return (made if in_store else made.copy_(cache)).data


def write_in_order(new: Tensor, source: Tensor, start: int = 0) -> None:
    """Fill a new scratch tensor from a byte on with the elements of `source`, a few at a time."""
    if not source.numel():
        return
    row_bytes = source.nbytes // len(source)
    if row_bytes > scratch.CHUNK_BYTES:
        for number, row in enumerate(source):
            write_in_order(new, row, start + number * row_bytes)
        return
    for number, rows in enumerate(source.split(step := scratch.CHUNK_BYTES // row_bytes)):
        rows = access.read(rows, rows.dtype) if access.is_in_scratch(rows) else rows
        scratch.write(new, start + number * step * row_bytes, rows.contiguous())
