"""The saved form of encoded storages: each record as a vector of bytes, and each recipe as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lastuse.errors import FormatError
from lastuse.ir.nodes import Name
from lastuse.memory.access import is_encoded, recipe_of
from lastuse.memory.encodings import Encoding, Reordered
from lastuse.memory.recipes import Extent, Geometry, Recipe
from lastuse.memory.records import Record
from lastuse.memory.scaled import scaled_encoding
from lastuse.memory.source import StoredSource
from lastuse.memory.tensor import StoredTensor
from lastuse.ops.resolve import constant, name_of


def taken_apart(storages: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Split storages into tensors that safetensors can hold, and a description of the encoded ones.

    The description is empty if none is encoded.
    """
    plain = {key: item for key, item in storages.items() if not is_encoded(item)}
    recipes = {
        key: recipe for key, item in storages.items() if key not in plain and (recipe := recipe_of(item))
    }
    keys: dict[Record, str] = {}
    records = {}
    for key, recipe in recipes.items():
        for record in recipe.records:
            if record in keys:
                continue
            keys[record] = own = f"{key}:blocks{len(keys)}"
            as_bytes = Record(record.store, record.offset, Encoding.plain(torch.uint8), record.nbytes)
            plain[own], encoding = _vector(Recipe.whole(as_bytes)), record.encoding
            if isinstance(encoding, Reordered):
                plain[f"{own}:order"], encoding = encoding.order, encoding.inner
            records[own] = [encoding.name if encoding.decode else "", name_of(record.dtype), record.count]
    extents = {key: [[keys[record], *part] for record, part in item.extents] for key, item in recipes.items()}
    return plain, {"records": records, "extents": extents} if recipes else {}


def put_together(tensors: Mapping[str, Tensor], described: Mapping[str, Any]) -> dict[str, Tensor]:
    """Rebuild the encoded storages from what `taken_apart` gave, as vectors that stay in the file."""
    records = {key: _record(key, tensors, *item) for key, item in described["records"].items()}
    found: dict[str, Tensor] = {}
    for key, parts in described["extents"].items():
        extents = [
            Extent(records[record], Geometry(offset, tuple(shape), tuple(strides)))
            for record, offset, shape, strides in parts
        ]
        for record, part in extents:
            if min(part.offset, *part.strides) < 0 or part.offset + part.span > record.count:
                raise FormatError(f"{key} reaches past its blocks")
        found[key] = _vector(Recipe(extents))
    return found


def _record(key: str, tensors: Mapping[str, Tensor], name: str, dtype: str, count: int) -> Record:
    encoding = _encoding_named(name, key) if name else Encoding.plain(constant(Name(dtype)))
    if (order := tensors.get(f"{key}:order")) is not None:
        encoding = Reordered.of(encoding, torch.tensor(order.tolist(), device="cpu"))
    recipe = recipe_of(tensors[key])
    if recipe is None or tensors[key].nbytes != encoding.bytes_of(count):
        raise FormatError(f"{key} does not have the blocks of {count} elements")
    return Record(recipe.records[0].store, recipe.records[0].offset, encoding, count)


def _encoding_named(name: str, key: str) -> Encoding:
    kind, _, elements = name.partition("/")
    try:
        if elements:
            return scaled_encoding(kind, int(elements))
        from lastuse.checkpoints.gguf_files import encoding_named

        return encoding_named(name)
    except ImportError:
        raise FormatError(f"{key} is in GGUF's {name}; install lastuse with its extra `gguf`") from None
    except (LookupError, NotImplementedError):
        raise FormatError(f"{key} has the encoding {name}, which this lastuse lacks") from None


def _vector(recipe: Recipe) -> StoredTensor:
    return StoredTensor(StoredSource(recipe, recipe.dtype), Geometry.run(0, recipe.count))
