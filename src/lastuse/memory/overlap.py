"""Which tensors share memory. No stored tensor is loaded to find that out."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastuse.memory.access import ordinary
from lastuse.memory.recipes import Geometry
from lastuse.memory.tensor import StoredTensor


class _Range(NamedTuple):
    """The bytes from a tensor's first element to its last, with its position in a list."""

    start: int
    end: int
    position: int


def overlapping(tensors: Sequence[Any], positions: Iterable[int]) -> dict[int, int]:
    """Map each of `positions` whose bytes overlap another tensor's to the position of one such tensor."""
    spaces: dict[Hashable, list[_Range]] = {}
    for position, item in enumerate(tensors):
        if isinstance(item, Tensor) and item.layout == torch.strided and item.numel() and not item.is_meta:
            space, start = _place(item)
            length = item.nbytes if item.is_contiguous() else Geometry.of(item).span * item.element_size()
            spaces.setdefault(space, []).append(_Range(start, start + length, position))
    met: dict[int, int] = {}
    for ranges in spaces.values():
        furthest = _Range(0, -1, -1)
        for item in sorted(ranges):
            if item.start < furthest.end:
                met[item.position], met[furthest.position] = furthest.position, item.position
            if item.end > furthest.end:
                furthest = item
    return {position: met[position] for position in positions if position in met}


def _place(tensor: Tensor) -> tuple[Hashable, int]:
    """An address space, and the tensor's first byte in it."""
    if type(tensor) is StoredTensor and not tensor.is_loaded:
        return tensor._source, int(tensor.storage_offset()) * tensor.element_size()
    return tensor.device, ordinary(tensor).data_ptr()
