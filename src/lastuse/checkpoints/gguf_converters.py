"""The GGUF architectures that transformers describes by converters, and not by tables as in `gguf_models`.

The converters run on stored tensors. Only those that reorder heads would decode a matrix, so they are
done here.
"""

from __future__ import annotations

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.gguf import gguf_conversion_mapping as mappings

from lastuse.checkpoints.gguf_files import Contents
from lastuse.errors import FormatError
from lastuse.memory.access import recipe_of
from lastuse.memory.encodings import Reordered
from lastuse.memory.recipes import Recipe
from lastuse.memory.records import Record
from lastuse.memory.tensor import StoredTensor


def has_converters(contents: Contents) -> bool:
    """Return whether transformers has converters for the file's architecture."""
    return contents.metadata["general.architecture"] in mappings.GGUF_ARCHS


def converted(contents: Contents, cls: Any, config: Any, file_name: str) -> dict[str, Tensor]:
    """Convert a file's tensors to a state_dict. Extra blocks that predict further tokens are skipped."""
    mapping = mappings.GGUF_ARCHS[contents.metadata["general.architecture"]](config)
    renamings = [item for item in mapping if isinstance(item, WeightRenaming)]
    converters = [item for item in mapping if isinstance(item, WeightConverter)]
    sources: dict[str, dict[str | None, Tensor]] = {}
    for name, tensor in contents.tensors.items():
        key, pattern = rename_source_key(name, renamings, converters)
        sources.setdefault(key, {})[pattern] = tensor
    with torch.device("meta"):
        wanted = cls(copy.deepcopy(config)).state_dict().keys()
    layers = {key.partition("layers.")[2] for key in wanted}
    saved = {}
    for key, parts in sources.items():
        if key.startswith("model.layers.") and key.partition("layers.")[2] not in layers:
            raise FormatError(f"a {cls.__name__} has no place for {key} of {file_name}")
        converter = next((item for item in converters if parts.keys() & set(item.source_patterns)), None)
        try:
            saved[key] = parts[None] if converter is None else _made_by(converter, parts)
        except (ValueError, LookupError, RuntimeError) as error:
            raise FormatError(f"cannot make {key} of the tensors in {file_name}: {error!r}") from None
    return saved


def _made_by(converter: Any, parts: dict[Any, Tensor]) -> Tensor:
    patterns = {"source_patterns": converter.source_patterns, "target_patterns": converter.target_patterns}
    tensors = {pattern: parts[pattern] for pattern in converter.source_patterns}
    for step in converter.operations:
        if isinstance(step, mappings.PermuteRows | mappings.PermuteInputFeatures):
            ((key, tensor),) = tensors.items()
            reorder = _with_rows if isinstance(step, mappings.PermuteRows) else _with_columns
            first = getattr(step, "offset", 0)
            tensors = {key: reorder(tensor, torch.cat([torch.arange(first), step.permutation + first]))}
        else:
            tensors = step.convert({key: item.float() for key, item in tensors.items()}, **patterns)
    (made,) = tensors.values()
    return made


def _with_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Compute `tensor[rows]` without decoding, by concatenating the runs of consecutive rows."""
    if len(tensor) != len(rows):
        raise ValueError(f"it has {len(tensor)} rows, and not {len(rows)}")
    ends = [0, *((rows.diff() != 1).nonzero().flatten() + 1).tolist(), len(rows)]
    return torch.cat([tensor.narrow(0, int(rows[first]), stop - first) for first, stop in pairwise(ends)])


def _with_columns(tensor: Tensor, columns: Tensor) -> Tensor:
    """Compute `tensor[:, columns]` without decoding, for a tensor that is one whole record."""
    recipe = recipe_of(tensor)
    if recipe is None or tensor.shape[1:] != columns.shape:
        raise ValueError(f"it does not have {len(columns)} columns")
    if (columns.diff() == 1).all():
        return tensor
    (old,) = recipe.records
    record = Record(old.store, old.offset, Reordered.of(old.encoding, columns.argsort()), old.count)
    return StoredTensor.dense(Recipe.whole(record), tensor)
