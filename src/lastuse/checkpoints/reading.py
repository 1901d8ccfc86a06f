"""The readers of safetensors files, shards and folders. They read only headers, and give stored tensors."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from lastuse.checkpoints.pickled import is_pickled, read_pickled
from lastuse.errors import FormatError, UsageError
from lastuse.memory.files import File
from lastuse.memory.overwriting import protect
from lastuse.memory.tensor import stored_at

# The names of safetensors' dtypes, and torch's for them. `F4` differs in its shape too.
DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}  # fmt: skip
# What a folder's weights may be called, the best first. Shards are found only through their index.
_PATTERNS = (
    "*.safetensors.index.json",
    "*.safetensors",
    "*.bin.index.json",
    "*model*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
)


def read_checkpoint(path: Path, find_shard: Callable[[str], Path] | None = None) -> dict[str, Any]:
    """Read a file, an index of shards or a folder. Shards are by default beside their index.

    Only a file from `torch.save` has entries other than tensors.
    """
    if path.is_dir():
        return _read_folder(path)
    if path.suffix.lower() == ".json":
        return _read_shards(path, find_shard or path.parent.joinpath)
    return _read_file(path)


def _read_folder(folder: Path) -> dict[str, Any]:
    visible = sorted(folder.glob("[!.]*"))  # macOS leaves a hidden twin of each file that it copies
    matches = ([path for path in visible if path.match(pattern)] for pattern in _PATTERNS)
    found = next(filter(None, matches), None)
    if found is None:
        raise UsageError(f"there are no weights in {folder}: it has no safetensors file and no index")
    tensors = read_checkpoint(found[0])
    for path in found[1:]:
        part = read_checkpoint(path)
        if twice := tensors.keys() & part.keys():
            raise UsageError(
                f"several files in {folder} hold {min(map(str, twice))}; name the one that you mean"
            )
        tensors |= part
    return tensors


def _read_shards(index: Path, find_shard: Callable[[str], Path]) -> dict[str, Tensor]:
    """Read the shards that an index names, in the order of their names."""
    try:
        shard_of = json.loads(index.read_bytes())["weight_map"]
        paths = {name: find_shard(name) for name in sorted(set(shard_of.values()))}
    except OSError as error:
        raise UsageError(f"cannot read {index}: {error.strerror or error}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FormatError(f"{index} is not an index of shards, with a weight_map ({error!r})") from None
    for name, path in paths.items():
        if not os.path.isfile(path):
            raise FormatError(f"the shard {name}, which {index} names, is missing")
    shards = {name: _read_file(path) for name, path in paths.items()}
    for key, name in shard_of.items():
        if key not in shards[name]:
            raise FormatError(f"{key} is missing from {name}, where {index} says that it is")
    return {
        key: item
        for name, shard in shards.items()
        for key, item in shard.items()
        if shard_of.get(key) == name
    }


def _read_file(path: Path) -> dict[str, Any]:
    file = File.open(path)
    found = read_pickled(file) if is_pickled(file) else read_safetensors(file)[0]
    protect(file)
    return found


def read_safetensors(file: File) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a file's tensors by name, and its metadata.

    Offsets are counted back from the file's end, since the format leaves no gaps.
    """
    try:
        with safetensors.safe_open(file.alias, "numpy") as opened:
            slices = {key: opened.get_slice(key) for key in opened.offset_keys()}
            types = {key: (item.get_dtype(), item.get_shape()) for key, item in slices.items()}
            metadata = opened.metadata() or {}
    except safetensors.SafetensorError as error:
        raise FormatError(f"{file.name} is cut short, damaged or not a safetensors file: {error}") from None
    tensors, end = {}, file.size
    for key, (name, shape) in reversed(types.items()):
        if name == "F4" and shape[-1] % 2 == 0:  # torch counts pairs
            like = torch.empty((*shape[:-1], shape[-1] // 2), dtype=torch.float4_e2m1fn_x2, device="meta")
        elif name in DTYPES:
            like = torch.empty(shape, dtype=DTYPES[name], device="meta")
        else:
            raise FormatError(f"{key} in {file.name} has the dtype {name}, which torch cannot hold")
        end -= like.nbytes
        tensors[key] = stored_at(file, end, like)
    return dict(sorted(tensors.items())), metadata
