"""The reader of format 1, which release 0.1.0 wrote. Every byte lies under a checksum.

    magic (8 bytes) | format (4) | length of the header (8) | header | SHA-256 of all that
    the data of each storage in turn | SHA-256 of the data

Numbers are little-endian. The header is JSON under zlib: `{"sizes": [...], "description": {...}}`.
"""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from typing import Any

import torch
from torch import Tensor

from lastuse.errors import FormatError
from lastuse.ir.nodes import Name
from lastuse.memory.files import File
from lastuse.memory.tensor import stored_at
from lastuse.ops.resolve import constant

MAGIC = b"\x89LASTUSE"
_PREFIX = struct.Struct("<8sIQ")
_DIGEST_BYTES = hashlib.sha256().digest_size
_MOST_HEADER_BYTES = 256 << 20


def read(file: File) -> tuple[Any, list[Tensor]]:
    """Check a file, and return its description and each storage as a vector that stays in the file."""
    header, offset = _read_header(file)
    description, sizes = header["description"], [abs(int(size)) for size in header["sizes"]]
    end = offset + sum(sizes)
    _require_length(file, end + _DIGEST_BYTES)
    if (extra := file.size - end - _DIGEST_BYTES) > 0:
        raise FormatError(f"it has {extra:,} bytes after its end; copy or save it again")
    if file.digest((offset, end)) != file.read(end, _DIGEST_BYTES):
        raise FormatError("its weights have been altered or damaged; copy or save it again")
    dtypes: list[set[torch.dtype]] = [set() for _ in sizes]
    for item in description["tensors"]:
        dtypes[item["storage"]].add(constant(Name(item["dtype"])))
    storages = []
    for size, found in zip(sizes, dtypes, strict=True):
        dtype = found.pop() if len(found) == 1 else torch.uint8
        storages.append(
            stored_at(file, offset, torch.empty(size // dtype.itemsize, dtype=dtype, device="meta"))
        )
        offset += size
    return description, storages


def _read_header(file: File) -> tuple[Any, int]:
    """Check and decode the header, and return it with the offset of the data."""
    _require_length(file, _PREFIX.size)
    _, version, size = _PREFIX.unpack(file.read(0, _PREFIX.size))
    end = _PREFIX.size + size
    _require_length(file, end + _DIGEST_BYTES)
    if version != 1 or file.digest((0, end)) != file.read(end, _DIGEST_BYTES):
        raise FormatError("its header has been altered or damaged; copy or save it again")
    packed = file.read(_PREFIX.size, size)
    return json.loads(zlib.decompressobj().decompress(packed, _MOST_HEADER_BYTES)), end + _DIGEST_BYTES


def _require_length(file: File, least: int) -> None:
    if file.size < least:
        raise FormatError(
            f"it is cut short, at {file.size:,} bytes of at least {least:,}; copy or save it again"
        )
