"""The container format of a saved file.

Format 2 is a safetensors file, with the program in its metadata. Format 3 also has encoded storages, and is
written only for a model that has some.

The metadata opens with a SHA-256 of every other byte of the file. The safetensors library reads and checks
the layout. It is written here, a slice at a time, because that library wants all tensors in memory at once.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from lastuse.checkpoints.reading import DTYPES, read_safetensors
from lastuse.errors import FormatError
from lastuse.memory import access
from lastuse.memory.files import File
from lastuse.memory.mappings import bytes_of
from lastuse.memory.overwriting import protect
from lastuse.saved import encoded, format_1
from lastuse.support.files import as_path, replacing

FORMAT, _WITHOUT_ENCODINGS = 3, 2
_OPENING = b'{"__metadata__":{"lastuse.sha256":"'
_LENGTH_BYTES = 8  # of the number with which a safetensors file starts
_DIGEST_START = _LENGTH_BYTES + len(_OPENING)
_DIGEST_END = _DIGEST_START + 2 * hashlib.sha256().digest_size
_ALIGNMENT = 64
_CHUNK_BYTES = 1 << 20  # is still in the processor's cache when it is hashed
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write(path: str | os.PathLike[str], description: Any, storages: Mapping[str, Tensor]) -> None:
    """Write a file atomically. `storages` must be contiguous, and have dtypes that safetensors knows."""
    plain, recipes = encoded.taken_apart(storages)
    widest_first = dict(sorted(plain.items(), key=lambda item: -item[1].element_size()))
    front = _front(description, list(storages), recipes, widest_first)
    digest = hashlib.sha256(front[:_DIGEST_START] + front[_DIGEST_END:])
    with replacing(path) as file:
        file.write(front)
        for storage in widest_first.values():
            for chunk in _chunks(storage):
                digest.update(bytes_of(chunk))
                file.write(bytes_of(chunk))
        file.seek(_DIGEST_START)
        file.write(digest.hexdigest().encode())


def _front(description: Any, keys: list[str], recipes: Any, storages: Mapping[str, Tensor]) -> bytes:
    """All that comes before the data, with zeros for the digest."""
    metadata = {
        "lastuse.sha256": "0" * (_DIGEST_END - _DIGEST_START),
        "lastuse.format": str(FORMAT if recipes else _WITHOUT_ENCODINGS),
        "lastuse.storages": json.dumps(keys),
        "lastuse.description": json.dumps(description),
        "format": "pt",
        **({"lastuse.encoded": json.dumps(recipes)} if recipes else {}),
    }
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for key, item in storages.items():
        offsets = [offset, offset := offset + item.nbytes]
        header[key] = {"dtype": _DTYPE_NAMES[item.dtype], "shape": list(item.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _chunks(storage: Tensor) -> Iterator[Tensor]:
    flat, step = storage.view(-1), _CHUNK_BYTES // storage.element_size()
    for start in range(0, len(flat), step):
        yield access.read(flat[start : start + step], flat.dtype).cpu()


def read(path: str | os.PathLike[str], stays_open: bool = False) -> tuple[Any, list[Tensor]]:
    """Check a file, and return its description and each storage as a vector that stays in the file.

    Pass `stays_open` if a model will keep those vectors. It always keeps the encoded ones.
    """
    found = _read(file := File.open(as_path(path)))
    if stays_open or any(map(access.is_encoded, found[1])):
        protect(file)
    return found


def _read(file: File) -> tuple[Any, list[Tensor]]:
    front = file.read(0, _DIGEST_END)
    if front.startswith(format_1.MAGIC):
        return format_1.read(file)
    if front[_LENGTH_BYTES:_DIGEST_START] != _OPENING:
        raise FormatError("it is not a file that lastuse saved, or its start is damaged")
    tensors, metadata = read_safetensors(file)
    if (version := int(metadata["lastuse.format"])) > FORMAT:
        raise FormatError(
            f"it has format {version}, but this lastuse reads up to {FORMAT}; install a newer one"
        )
    if file.digest((0, _DIGEST_START), (_DIGEST_END, file.size)).hex().encode() != front[_DIGEST_START:]:
        raise FormatError("its program or its weights have been altered or damaged; copy or save it again")
    if version > _WITHOUT_ENCODINGS:
        tensors |= encoded.put_together(tensors, json.loads(metadata["lastuse.encoded"]))
    keys = json.loads(metadata["lastuse.storages"])
    return json.loads(metadata["lastuse.description"]), [tensors[key].view(-1) for key in keys]
