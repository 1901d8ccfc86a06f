"""The reader of GGUF files, whose tensors stay encoded in the file.

The header is walked here, since the `gguf` package believes its sizes and keeps an array for each word of
the vocabulary. That package has the types and their decoders, and transformers has some for a GPU.
"""

from __future__ import annotations

import mmap
import os
import struct
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers.integrations.gguf import dequant

from lastuse.errors import FormatError
from lastuse.memory.encodings import Encoding
from lastuse.memory.files import File
from lastuse.memory.overwriting import protect
from lastuse.memory.tensor import stored_at

_PLAIN = {
    "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64,
    "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by their type's code
_VERSIONS = (2, 3)
_MOST_COUNT = 1 << 26  # the longest text in a header is a whole tokenizer


class Contents(NamedTuple):
    """The metadata and the tensors of a GGUF file. Arrays in the metadata are not read."""

    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


class _TensorInfo(NamedTuple):
    """A tensor's entry in the header. Its offset counts from the end of the header."""

    name: str
    shape: tuple[int, ...]
    code: int  # of its type
    offset: int


def read_gguf(path: Path) -> Contents:
    """Check a GGUF file's header, and return its metadata and its tensors as stored tensors."""
    file = File.open(path)
    try:
        with mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ) as data:
            metadata, entries = _header(data)
            end = data.tell()
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise FormatError(f"{file.name} is cut short, damaged or not a GGUF file: {error}") from None
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise FormatError(f"{file.name} is damaged: its alignment is {alignment!r}")
    start = free = end + -end % alignment
    tensors = {}
    for entry in sorted(entries, key=lambda entry: entry.offset):
        encoding, offset = _encoding_of(entry, file.name), start + entry.offset
        if offset < free or offset % alignment or entry.name in tensors:
            raise FormatError(f"{file.name} is damaged: {entry.name} is listed twice, or in another's place")
        if (free := offset + encoding.bytes_of(prod(max(size, 1) for size in entry.shape))) > file.size:
            raise FormatError(f"{file.name} is cut short or damaged: {entry.name} lies beyond its end")
        like = torch.empty(entry.shape, dtype=encoding.dtype, device="meta")
        tensors[entry.name] = stored_at(file, offset, like, encoding)
    protect(file)
    return Contents(metadata, tensors)


def _header(data: mmap.mmap) -> tuple[dict[str, Any], list[_TensorInfo]]:
    if data.read(4) != b"GGUF" or _number(data, "I") not in _VERSIONS:
        raise ValueError("it does not start as versions 2 and 3 do on a little-endian machine")
    tensors, keys = _count(data), _count(data)
    metadata = {_text(data): _value(data, _number(data, "I")) for _ in range(keys)}
    entries = []
    for _ in range(tensors):
        name, innermost_first = _text(data), [_number(data, "Q") for _ in range(_count(data, "I"))]
        entries.append(
            _TensorInfo(name, tuple(reversed(innermost_first)), _number(data, "I"), _number(data, "Q"))
        )
    return metadata, entries


def _number(data: mmap.mmap, letter: str) -> Any:
    return struct.unpack(f"<{letter}", data.read(struct.calcsize(f"<{letter}")))[0]


def _count(data: mmap.mmap, letter: str = "Q") -> int:
    """Read a count of items, which must be plausible given that each takes at least a byte of the file."""
    count: int = _number(data, letter)
    if count > min(len(data) - data.tell(), _MOST_COUNT):
        raise ValueError(f"its header has a count of {count}")
    return count


def _text(data: mmap.mmap) -> str:
    return data.read(_count(data)).decode()


def _value(data: mmap.mmap, code: int) -> Any:
    if code == gguf.GGUFValueType.STRING:
        return _text(data)
    if code != gguf.GGUFValueType.ARRAY:
        return _number(data, _NUMBERS[code])
    code, count = _number(data, "I"), _count(data)
    if code != gguf.GGUFValueType.STRING:
        data.seek(count * struct.calcsize(f"<{_NUMBERS[code]}"), os.SEEK_CUR)
        return None
    for _ in range(count):
        data.seek(_count(data), os.SEEK_CUR)
    return None


def _encoding_of(entry: _TensorInfo, file_name: str) -> Encoding:
    try:
        encoding = encoding_named(gguf.GGMLQuantizationType(entry.code).name)
    except (ValueError, NotImplementedError):
        raise FormatError(
            f"{entry.name} in {file_name} has the type {entry.code}, which the gguf package cannot decode"
        ) from None
    if (entry.shape or (1,))[-1] % encoding.block_elements:
        raise FormatError(f"{file_name} is damaged: the rows of {entry.name} are not whole blocks")
    return encoding


@cache
def encoding_named(name: str) -> Encoding:
    """Return the encoding of a GGUF type, or raise `NotImplementedError` if `gguf` cannot decode it."""
    if name in _PLAIN:
        return Encoding.plain(_PLAIN[name])
    elements, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[name]]
    gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    in_torch = partial(dequant.dequantize, ggml_type=int(kind)) if kind in dequant.GGML_BLOCK else None
    return Encoding(torch.float32, elements, size, partial(_decoded, kind), name, decode_anywhere=in_torch)


def _decoded(kind: Any, blocks: Tensor) -> Tensor:
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
