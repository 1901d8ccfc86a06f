"""The conversion of a quantized checkpoint to the plain model's state_dict, whose weights stay encoded.

Each method of quantization has a reader in `methods.py`. Activations are never quantized, so their scales
are passed over.
"""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from lastuse.checkpoints.methods import METHODS, Checkpoint
from lastuse.errors import FormatError

_OF_ACTIVATIONS = tuple(
    f".{name}"
    for name in """activation_scale input_scale input_zero_point output_scale output_zero_point kv_scale
    q_scale k_scale v_scale q_zero_point k_zero_point v_zero_point""".split()
)
# These put a linear layer in the place of transformers' `Conv1D`, whose weight is the transpose.
_TRANSPOSING = ("gptq", "awq", "bitsandbytes")


def quantization_of(config: Any) -> dict[str, Any] | None:
    """Return the `quantization_config` of a configuration or of its language model, if there is one."""
    holders = (config, config.get_text_config())
    found = next(filter(None, (getattr(item, "quantization_config", None) for item in holders)), None)
    return None if found is None else with_method(found if isinstance(found, Mapping) else found.to_dict())


def with_method(given: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a `quantization_config` with `quant_method` as a string. Old files of bitsandbytes have none."""
    settings = dict(given)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        settings["quant_method"] = "bitsandbytes"
    method = settings.get("quant_method")
    return settings | {"quant_method": getattr(method, "value", method)}


def without_quantization(config: Any) -> Any:
    """Copy a configuration without its `quantization_config`, so that it builds the plain model."""
    config = copy.deepcopy(config)
    for holder in (config, config.get_text_config()):
        vars(holder).pop("quantization_config", None)
    return config


def plain_state_dict(
    saved: Mapping[str, Tensor], settings: Mapping[str, Any], skeleton: Any, name: str
) -> dict[str, Tensor]:
    """Convert a quantized checkpoint to the state_dict of a model like `skeleton`.

    It reads only what is small: shapes, tables and the groups of columns.
    """
    method = settings["quant_method"]
    if method not in METHODS:
        example = next(filter(lambda key: _is_codes(key, saved[key]), saved), "each weight")
        raise FormatError(
            f"{example} of {name} is quantized by {method}, and lastuse decodes only {', '.join(METHODS)}; "
            "load it with its own library, and give lastuse.apply memory="
        )
    checkpoint, weights = Checkpoint(dict(saved), settings), dict[str, Tensor]()
    for key in saved:
        try:
            if key in checkpoint.tensors:
                weights |= METHODS[method](checkpoint, key)
        except (ValueError, LookupError, TypeError) as error:
            raise FormatError(f"cannot decode {key} of {name}: {error}") from None
    rest = {key: item for key, item in checkpoint.tensors.items() if not key.endswith(_OF_ACTIVATIONS)}
    for key, item in rest.items():
        if _is_codes(key, item) or key in weights:
            raise FormatError(f"cannot decode {key} of {name}: it is no weight that {method} describes")
        if _is_unused_scale(key, rest, weights):
            raise FormatError(f"the model has no place for {key} of {name}")
    return _fitted(rest | weights, weights if method in _TRANSPOSING else (), skeleton, name)


def _is_codes(key: str, tensor: Tensor) -> bool:
    """Whether it can only be part of a quantized matrix. Old models saved their masks as a `bias`."""
    is_narrow = tensor.element_size() == 1 or tensor.dtype in (torch.int16, torch.int32)
    return is_narrow and tensor.dim() > 1 and tensor.dtype != torch.bool and not key.endswith("bias")


def _is_unused_scale(key: str, plain: Container[str], decoded: Container[str]) -> bool:
    """Whether it is left over beside a weight that needs it. This holds for renamed layers too."""
    layer, _, own_name = key.rpartition(".")
    if f"{layer}.weight" in decoded:
        return not own_name.endswith("bias")
    return f"{layer}.weight" in plain and own_name.startswith("weight_scale")


def _fitted(
    saved: Mapping[str, Tensor], linear: Container[str], skeleton: Any, name: str
) -> dict[str, Tensor]:
    """Transpose the `linear` weights that `Conv1D` layers take, and refuse tensors that the model would
    ignore.

    Such a tensor may be a scale that the weights beside it need. A bias of zeros, which some makers save, is
    dropped.
    """
    prefix = f"{getattr(skeleton, 'base_model_prefix', '')}."
    modules = {path.removeprefix(prefix): module for path, module in skeleton.named_modules()}
    kept = {}
    for key, tensor in saved.items():
        path, _, own_name = key.removeprefix(prefix).rpartition(".")
        module = modules.get(path)
        if module is None or getattr(module, own_name, None) is not None:
            kept[key] = tensor.t() if key in linear and type(module).__name__ == "Conv1D" else tensor
        elif own_name == "bias" and tensor.dim() == 1 and not tensor.any():
            continue
        elif not _is_old_buffer(own_name, tensor):
            raise FormatError(f"the model has no place for {key} of {name}")
    return kept


def _is_old_buffer(own_name: str, tensor: Tensor) -> bool:
    """Whether transformers once saved it, and now computes it."""
    return own_name in ("inv_freq", "masked_bias", "position_ids") or (
        own_name == "bias" and tensor.dim() == 4
    )
