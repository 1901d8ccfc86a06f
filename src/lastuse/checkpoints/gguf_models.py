"""The conversion of GGUF files to the state_dict of a transformers model.

transformers' own tables rename the tensors and undo llama.cpp's changes. On stored tensors that only builds
recipes, and reads nothing.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils as tables

from lastuse.checkpoints import gguf_converters
from lastuse.checkpoints.gguf_files import Contents, read_gguf
from lastuse.errors import FormatError, UsageError

_FIRST_PART = re.compile(r"-00001-of-(\d{5})\.gguf$")
_EXPERTS = re.compile(r"(blk\.\d+\.ffn_)(gate|up|down)(_exps)\.weight")
_IN_LAYER = re.compile(r"blk\.(\d+)\.")


def open_gguf(name: str, find: Callable[[str], Path | None]) -> Contents:
    """Read a GGUF file, or all parts of a split one. `find` gives the path for a file's name."""

    def read(part: str) -> Contents:
        if (path := find(part)) is None:
            raise FormatError(f"the file {part} is missing")
        return read_gguf(path)

    metadata, tensors = read(name)
    if (count := metadata.get("split.count") or 1) != 1:
        if (first := _FIRST_PART.search(name)) is None or int(first[1]) != count:
            raise UsageError(
                f"{name} is one of {count} parts; name the first, which ends in -00001-of-….gguf"
            )
        for number in range(2, count + 1):
            tensors |= read(f"{name[: first.start()]}-{number:05}-of-{count:05}.gguf").tensors
        if len(tensors) != metadata.get("split.tensors.count", len(tensors)):
            raise FormatError(f"the parts of {name} do not belong together")
    if not isinstance(metadata.get("general.architecture"), str):
        raise FormatError(f"{name} does not name its architecture")
    return Contents(metadata, tensors)


def complete(config: Any, contents: Contents) -> None:
    """Add to `config` what transformers does not read: the model's class, and a head in a later part."""
    if "split.count" in contents.metadata and "output.weight" in contents.tensors:
        config.tie_word_embeddings = False
    for classes in (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if not config.architectures and type(config) in classes:
            config.architectures = [classes[type(config)].__name__]


def state_dict_of(contents: Contents, cls: Any, config: Any, file_name: str) -> dict[str, Tensor]:
    """Rename and rearrange a GGUF file's tensors into the state_dict of a `cls` with this `config`."""
    if gguf_converters.has_converters(contents):
        return gguf_converters.converted(contents, cls, config, file_name)
    kind = tables.TENSOR_PROCESSORS.get(contents.metadata["general.architecture"], tables.TensorProcessor)
    processor: Any = kind(config.to_dict())
    with torch.device("meta"):
        names = tables.get_gguf_hf_weights_map(cls(copy.deepcopy(config)), processor)
    saved: dict[str, Tensor] = {}
    for name, tensor in contents.tensors.items():
        if (experts := _EXPERTS.fullmatch(name)) and (key := names.get(name.removesuffix(".weight"))):
            saved[key] = _stacked_experts(experts, contents.tensors, file_name)
            continue
        values, key, _ = processor.process(
            tensor.float(), name, tensor_key_mapping=names, parsed_parameters={"tensors": saved}
        )
        layer = _IN_LAYER.match(key or "")
        if key in names:
            saved[names[key]] = torch.as_tensor(values).contiguous()
        elif layer and int(layer[1]) < config.num_hidden_layers:
            raise FormatError(f"a {cls.__name__} has no place for {name} of {file_name}")
    return saved


def _stacked_experts(name: re.Match[str], tensors: Mapping[str, Tensor], file_name: str) -> Tensor:
    """Join the experts' gate and up projections as the model has them. transformers would decode them."""
    keys = [
        name.expand(rf"\1{part}\3.weight") for part in (["down"] if name[2] == "down" else ["gate", "up"])
    ]
    if len({tensors[key].shape if key in tensors else None for key in keys}) > 1:
        raise FormatError(f"{file_name} lacks one of {' and '.join(keys)}, or they differ in shape")
    return torch.cat([tensors[key].float() for key in keys], 1)
