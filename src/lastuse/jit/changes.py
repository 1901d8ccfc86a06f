"""Notice that a tensor has been written: between forward and backward, or since a weight was frozen.

Torch's version counter shows most writes. One through `.data` or NumPy, and `tensor.data = other`, leave it
as it was, so a `WriteWatch` also compares a checksum of the elements.

Frozen weights on the CPU use `MemoryWatch` instead, in `devices/cpu/writes.py`. They are checked at every
call, from C++, where there is no time to read them, so it asks the kernel for the written pages. That needs a
compiler, and a tensor that stays at its address. Neither can be assumed here.
"""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from functools import reduce
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastuse.capture.stand_ins import dispatches_itself
from lastuse.internals import version_of
from lastuse.memory.access import is_in_scratch, is_in_use, ordinary, read, recipe_of
from lastuse.memory.gradients import in_memory_order
from lastuse.memory.recipes import Geometry
from lastuse.memory.source import StoredSource
from lastuse.memory.tensor import StoredTensor

_COLUMNS = 509  # of 8-byte words, which are summed apart. A prime, so that rows which change places show
_ROW_BYTES = 8 * _COLUMNS
_READ_BYTES = 256 * _ROW_BYTES  # at once, of a tensor in a store
_COPIED_BYTES = 64 << 10  # at once, of a tensor with gaps


class WriteWatch:
    """A watch for writes to the tensors among `values`, each of which is named by its position.

    It keeps the versions of those at `positions`, and the fingerprints of those that are `summed`. By default
    all are watched in both ways.
    """

    def __init__(
        self,
        values: Sequence[Any],
        positions: Iterable[int] | None = None,
        summed: Collection[int] | None = None,
        ordered: bool = False,
    ) -> None:
        self._values = values
        self._versions = versions(values, range(len(values)) if positions is None else positions)
        self._fingerprints = {
            at: Fingerprint(values[at], ordered)
            for at in (self._versions if summed is None else summed)
            if at in self._versions
        }

    @property
    def checksums(self) -> list[Hashable]:
        """The checksums of the summed tensors, as keys."""
        return [item.digest() for item in self._fingerprints.values()]

    def counted_writes(self, positions: Iterable[int]) -> list[int]:
        """Return the positions whose tensor has another version by now."""
        watched = sorted(self._versions.keys() & set(positions))
        return [at for at in watched if version_of(self._values[at]) != self._versions[at]]

    def overwritten(self, positions: Iterable[int]) -> list[int]:
        """Return the positions whose tensor has other values by now. This waits for each GPU once."""
        watched = sorted(self._fingerprints.keys() & set(positions))
        answers = {at: self._fingerprints[at].compare(self._values[at]) for at in watched}
        waiting = {at: item for at, item in answers.items() if isinstance(item, Tensor)}
        for device in {item.device for item in waiting.values()}:
            there = {at: item for at, item in waiting.items() if item.device == device}
            answers.update(zip(there, torch.stack(list(there.values())).tolist(), strict=True))
        return [at for at, is_same in answers.items() if not is_same]

    def is_unchanged(self) -> bool:
        """Return whether every tensor still has its version and its values."""
        return not self.counted_writes(self._versions) and not self.overwritten(self._versions)


def versions(values: Sequence[Any], positions: Iterable[int]) -> dict[int, int]:
    """The version of each tensor at these positions."""
    return {at: version_of(values[at]) for at in positions if isinstance(values[at], Tensor)}


class Fingerprint:
    """A tensor's form and a checksum of its elements, which takes one pass over them.

    An `ordered` one takes a second pass, and then notices on any device that elements have changed places.
    A tensor that is still in its checkpoint is not read: any write takes it out of there, and only then are
    the two compared.
    """

    def __init__(self, tensor: Tensor, ordered: bool = False) -> None:
        self._form, self._ordered = _form(tensor), ordered
        is_in_checkpoint = type(tensor) is StoredTensor and not tensor.is_loaded and not is_in_scratch(tensor)
        self._recipe = recipe_of(tensor) if is_in_checkpoint else None
        self._geometry = Geometry.of(tensor) if is_in_checkpoint else None
        self._checksum = None if self._recipe else _checksum(tensor, tensor.device, ordered)

    def digest(self) -> Hashable:
        """The checksum as a key."""
        found = self._checksum
        return sha256(found.cpu().numpy().data).digest() if isinstance(found, Tensor) else found

    def compare(self, tensor: Tensor) -> bool | Tensor:
        """Whether the tensor has the same values, wherever it lives by now. A GPU's answer stays there."""
        if _form(tensor) != self._form:
            return False
        expected = self._checksum
        if self._recipe and self._geometry:
            if recipe_of(tensor) is self._recipe and Geometry.of(tensor) == self._geometry:
                return True
            earlier = StoredTensor(StoredSource(self._recipe, tensor.dtype), self._geometry)
            expected = _checksum(earlier, tensor.device, self._ordered)
        found = _checksum(tensor, tensor.device, self._ordered)
        if isinstance(found, Tensor) and isinstance(expected, Tensor) and found.dim():
            return found.shape == expected.shape and (found == expected).all()
        return found == expected


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _checksum(tensor: Tensor, device: torch.device, ordered: bool) -> int | Tensor:
    """A tensor's checksum, as `device` takes it. It is 0 if the elements cannot be reached."""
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
        return _crc_of_sums(pieces, ordered)
    if ordered:
        return torch.cat([_sums_both_ways(piece.to(device)) for piece in pieces])
    return reduce(torch.add, (_words(piece.to(device)).sum() for piece in pieces))


def _read_in_pieces(tensor: Tensor) -> Iterator[Tensor]:
    if not tensor.is_contiguous():
        yield from _without_gaps(read(tensor, tensor.dtype))
        return
    flat, length = tensor.view(-1), _READ_BYTES // tensor.element_size()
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


def _crc_of_sums(pieces: Iterable[Tensor], ordered: bool) -> int:
    """A CRC of the columns' sums, if `ordered` of the rows' too, and of the rest. Torch allocates nothing."""
    checksum, sums = 0, np.zeros(_COLUMNS, np.uint64)
    for piece in pieces:
        data = memoryview((ctypes.c_char * piece.nbytes).from_address(piece.data_ptr()))
        if rows := len(data) // _ROW_BYTES:
            words = np.frombuffer(data, np.uint64, rows * _COLUMNS).reshape(rows, _COLUMNS)
            sums += words.sum(0)
            if ordered:
                checksum = zlib.crc32(words.sum(1).data, checksum)
        checksum = zlib.crc32(data[rows * _ROW_BYTES :], checksum)
    return zlib.crc32(sums.data, checksum)


def _sums_both_ways(piece: Tensor) -> Tensor:
    """The same sums in torch, with the words that are left over. They stay on their GPU, so nothing waits."""
    words = _words(piece)
    whole = len(words) // _COLUMNS * _COLUMNS
    matrix = words[:whole].view(-1, _COLUMNS)
    return torch.cat([matrix.sum(0), matrix.sum(1), words[whole:]]) if whole else words


def _words(piece: Tensor) -> Tensor:
    """A contiguous tensor's bytes as 8-byte integers, filled up with zeros."""
    data = piece.detach().view(-1).view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    return data.view(torch.int64)
