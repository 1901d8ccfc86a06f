"""Notice that a tensor has changed between a call and the later work that reads it.

A write through `.data` or NumPy, and `tensor.data = other`, leave the version as it was. So the elements
themselves are compared, by a checksum that takes one pass over them.
"""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from lastuse.capture.stand_ins import dispatches_itself
from lastuse.internals import version_of
from lastuse.memory.access import is_in_scratch, is_in_use, ordinary, read, recipe_of
from lastuse.memory.gradients import in_memory_order
from lastuse.memory.recipes import Geometry
from lastuse.memory.source import Source
from lastuse.memory.tensor import StoredTensor

_COLUMNS = 509  # of 8-byte words, which are summed apart. A prime, so that rows which change places show
_ROW_BYTES = 8 * _COLUMNS
_READ_BYTES = 256 * _ROW_BYTES  # at once, of a tensor in a store
_COPIED_BYTES = 64 << 10  # at once, of a tensor with gaps


class Fingerprint:
    """A tensor's form and a checksum of its elements.

    One that is still in its checkpoint is not read: any write takes it out of there, and only then are the
    two compared.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._form = _form(tensor)
        is_in_checkpoint = type(tensor) is StoredTensor and not tensor.is_loaded and not is_in_scratch(tensor)
        self._recipe = recipe_of(tensor) if is_in_checkpoint else None
        self._geometry = Geometry.of(tensor) if is_in_checkpoint else None
        self._checksum = None if self._recipe else _checksum(tensor, tensor.device)

    def matches(self, tensor: Tensor) -> bool:
        """Whether the tensor has the same values, wherever it lives by now."""
        return bool(self.compare(tensor))

    def compare(self, tensor: Tensor) -> bool | Tensor:
        """The same answer, but left on a GPU if it is made there."""
        if _form(tensor) != self._form:
            return False
        expected = self._checksum
        if self._recipe and self._geometry:
            if recipe_of(tensor) is self._recipe and Geometry.of(tensor) == self._geometry:
                return True
            earlier = StoredTensor(Source(self._recipe, tensor.dtype), self._geometry)
            expected = _checksum(earlier, tensor.device)
        return _checksum(tensor, tensor.device) == expected


def mismatches(answers: Mapping[int, bool | Tensor]) -> list[int]:
    """The keys for which `Fingerprint.compare` says no. It waits for each GPU once."""
    found = dict(answers)
    waiting = {key: item for key, item in answers.items() if isinstance(item, Tensor)}
    for device in {item.device for item in waiting.values()}:
        there = {key: item for key, item in waiting.items() if item.device == device}
        found.update(zip(there, torch.stack(list(there.values())).tolist(), strict=True))
    return [key for key, is_same in found.items() if not is_same]


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _checksum(tensor: Tensor, device: torch.device) -> int | Tensor:
    """As it is taken on that device. It is 0 for a tensor whose elements cannot be reached."""
    if dispatches_itself(type(tensor)) or tensor.is_meta or not tensor.numel():
        return 0
    pieces: Iterable[Tensor]
    if is_in_use() and (type(tensor := ordinary(tensor)) is StoredTensor or is_in_scratch(tensor)):
        pieces = _read_in_pieces(in_memory_order(tensor.detach()))
    elif not tensor.untyped_storage().nbytes():  # as when FSDP has freed it
        return 0
    else:
        pieces = [tensor] if tensor.is_contiguous() else _without_gaps(in_memory_order(tensor.detach()))
    if device.type == "cpu":
        return _column_sums(pieces)
    return reduce(torch.add, (_sum_of_words(piece.to(device)) for piece in pieces))


def _read_in_pieces(ordered: Tensor) -> Iterator[Tensor]:
    if not ordered.is_contiguous():
        yield from _without_gaps(read(ordered, ordered.dtype))
        return
    flat, length = ordered.view(-1), _READ_BYTES // ordered.element_size()
    for start in range(0, len(flat), length):
        yield read(flat[start : start + length], flat.dtype)


def _without_gaps(tensor: Tensor) -> Iterator[Tensor]:
    """Contiguous tensors that together have each of its elements once. Any that are copies are small."""
    tensor = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    if tensor.nbytes <= _COPIED_BYTES or tensor.is_contiguous():
        yield tensor.contiguous()
    elif len(tensor) == 1:
        yield from _without_gaps(tensor[0])
    else:
        for part in tensor.split(max(_COPIED_BYTES // tensor[0].nbytes, 1)):
            yield from _without_gaps(part)


def _column_sums(pieces: Iterable[Tensor]) -> int:
    """A CRC of the sums of whole rows, and of what is left over. Torch allocates nothing for it."""
    checksum, sums = 0, np.zeros(_COLUMNS, np.uint64)
    for piece in pieces:
        data = memoryview((ctypes.c_char * piece.nbytes).from_address(piece.data_ptr()))
        if rows := len(data) // _ROW_BYTES:
            sums += np.frombuffer(data, np.uint64, rows * _COLUMNS).reshape(rows, _COLUMNS).sum(0)
        checksum = zlib.crc32(data[rows * _ROW_BYTES :], checksum)
    return zlib.crc32(sums.data, checksum)


def _sum_of_words(piece: Tensor) -> Tensor:
    """A checksum that stays on its GPU, so that forward does not wait for it."""
    data = piece.detach().view(-1).view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    return data.view(torch.int64).sum()


class Lent:
    """A tensor that its owner may change, with what it takes to notice that."""

    def __init__(self, owner: Tensor, name: str) -> None:
        self.owner, self.tensor, self.name = owner, owner.detach(), name
        self._version, self._fingerprint = version_of(owner), Fingerprint(owner)

    def is_unchanged(self) -> bool:
        return version_of(self.tensor) == self._version and self._fingerprint.matches(self.tensor)
