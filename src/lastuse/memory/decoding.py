"""A GPU's encoded weight crosses to it as blocks, which torch's operators decode there a piece at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from lastuse.memory import link
from lastuse.memory.encodings import Reordered
from lastuse.memory.mappings import bytes_of
from lastuse.memory.recipes import Extent, Geometry, Recipe
from lastuse.memory.records import Record

_LEAST_PIECE, _MOST_PIECE, _PIECES = 1 << 16, 1 << 22, 8  # elements, and how many pieces a weight has between
_TEMPORARY_BYTES = 24  # that a decoder takes for each element, at most
_UNSPLIT_BYTES = 4 << 20  # what the allocator may add to the large ones of those


class _OnDevice(NamedTuple):
    """What the pieces of one view share, so that it crosses at most once."""

    pins: Mapping[Record, Tensor]
    copy_of: Callable[[Tensor], Tensor]  # the places of a weight's columns


def can_decode(recipe: Recipe) -> bool:
    """Whether it is encoded, and only in ways that a GPU can decode."""
    return all(record.encoding.decode_anywhere is not None for record in recipe.records)


def scratch_bytes(count: int) -> int:
    """What decoding this many elements takes on the device, besides the result."""
    temporaries = _TEMPORARY_BYTES * _piece(count)
    return temporaries + (_UNSPLIT_BYTES if temporaries > _UNSPLIT_BYTES else 0)


def uploaded(record: Record, first: int, length: int, device: torch.device) -> Tensor:
    """Copy some of a record's bytes to a GPU."""

    def fill(start: int, chunk: Tensor) -> None:
        record.store.read_into(bytes_of(chunk), record.offset + first + start)

    made = torch.empty(length, dtype=torch.uint8, device=device)
    link.link_to(device).upload(made, torch.uint8, link.in_threads(fill))
    return made


def decode_into(flat: Tensor, recipe: Recipe, view: Geometry, pins: Mapping[Record, Tensor]) -> None:
    """Fill a vector on the device with a view's elements. `pins` has the records that are there already."""
    position, most = 0, _piece(view.numel)
    on_device = _OnDevice(pins, cache(lambda places: link.sent(places, torch.int64, flat.device)))
    for extent in recipe.extents_of(view) if view.numel else ():
        count = extent.geometry.numel
        _decode(flat[position : position + count].view(extent.geometry.shape), extent, most, on_device)
        position += count


def _piece(count: int) -> int:
    return min(max(count // _PIECES, _LEAST_PIECE), _MOST_PIECE)


def _decode(target: Tensor, extent: Extent, most: int, on_device: _OnDevice) -> None:
    """An extent is halved until the blocks around it have no more than `most` elements."""
    (record, geometry), encoding = extent, extent.record.encoding
    skipped = geometry.offset % encoding.block_elements
    length = encoding.bytes_of(skipped + geometry.span)
    if length // encoding.block_bytes * encoding.block_elements > most and geometry.numel > 1:
        for part, place in extent.halves(target):
            _decode(place, part, most, on_device)
        return
    first = encoding.bytes_of(geometry.offset - skipped)
    blocks = (
        on_device.pins[record][first : first + length]
        if record in on_device.pins
        else uploaded(record, first, length, target.device)
    )
    assert encoding.decode_anywhere is not None
    values = encoding.decode_anywhere(blocks.view(-1, encoding.block_bytes))
    if isinstance(encoding, Reordered):
        values = values.index_select(1, on_device.copy_of(encoding.places))
    target.copy_(values.reshape(-1)[skipped:].as_strided(geometry.shape, geometry.strides))
