"""The loaders of diffusers' models and pipelines, whose weights stay in their files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch
import transformers

from lastuse.checkpoints import quantized
from lastuse.checkpoints.pretrained import open_model, read_weights, weights_names
from lastuse.checkpoints.weights import give_weights
from lastuse.errors import UsageError


def open_pipeline(name: str, cls: Any, hub: Mapping[str, Any], **options: Any) -> Any:
    """Load a pipeline. Its models are opened here unless the caller gives them; diffusers loads the rest."""
    cls, device = cls or diffusers.DiffusionPipeline, options.pop("device", "cpu")
    if not os.path.isdir(name):
        where = {key: item for key, item in hub.items() if key != "subfolder"}
        name = diffusers.DiffusionPipeline.download(name, **where, **options)
    folder, dtype, variant = Path(name, hub["subfolder"]), options.pop("dtype"), options.get("variant")
    for part, entry in diffusers.DiffusionPipeline.load_config(folder).items():
        if part in options or (kind := _model_class(entry)) is None:
            continue
        own: dict[str, Any] = {
            "dtype": dtype.get(part, dtype.get("default", torch.float32))
            if isinstance(dtype, dict)
            else dtype,
            "variant": variant if variant and any((folder / part).glob(f"*.{variant}[.-]*")) else None,
            "use_safetensors": options.get("use_safetensors"),
            "device": device,
        }
        opener = open_diffusers_model if issubclass(kind, diffusers.ModelMixin) else open_model
        options[part] = opener(str(folder / part), kind, {**hub, "subfolder": ""}, **own)
    pipeline = cls.from_pretrained(folder, dtype=_as_dtype(dtype), **options)
    return pipeline.to(device)


def _model_class(entry: Any) -> Any:
    """Return the model class for an entry of `model_index.json`, or None if it is not a model."""
    if not isinstance(entry, list) or len(entry) != 2 or not all(isinstance(item, str) for item in entry):
        return None
    libraries = {"diffusers": diffusers, "transformers": transformers}
    found = getattr(libraries.get(entry[0]) or getattr(diffusers.pipelines, entry[0], None), entry[1], None)
    is_model = isinstance(found, type) and issubclass(
        found, diffusers.ModelMixin | transformers.PreTrainedModel
    )
    return found if is_model else None


def open_diffusers_model(name: str, cls: Any, hub: Mapping[str, Any], **options: Any) -> Any:
    """Load one model of diffusers. Unknown `options` override its configuration."""
    dtype, device = _as_dtype(options.pop("dtype")), options.pop("device", "cpu")
    utils, variant = diffusers.utils, options.pop("variant", None)
    files = weights_names(
        utils.SAFETENSORS_WEIGHTS_NAME, utils.WEIGHTS_NAME, variant, options.pop("use_safetensors", None)
    )
    config = diffusers.AutoModel.load_config(name, **{**hub, "subfolder": hub["subfolder"] or None})
    if cls in (None, diffusers.AutoModel):
        cls = _model_class(["diffusers", config.get("_class_name")])
    if not isinstance(cls, type) or not issubclass(cls, diffusers.ModelMixin):
        raise UsageError(f"{name} has a {config.get('_class_name')}; give its class of diffusers as cls")
    settings = config.pop("quantization_config", None)
    model = _without_weights(cls, config, dtype, options)
    saved = read_weights(name, files, hub)[0]
    if settings:
        saved = quantized.plain_state_dict(saved, quantized.with_method(settings), model, name)
    model._fix_state_dict_keys_on_load(saved)  # the old names in attention
    wanted = model.state_dict()
    give_weights(model, {key: item for key, item in saved.items() if key in wanted}, name)
    model.register_to_config(_name_or_path=name)
    return model.eval().to(device)


def _without_weights(cls: Any, config: Any, dtype: torch.dtype | None, options: Mapping[str, Any]) -> Any:
    """Build a model with meta parameters. Its buffers are real, since a file may not have them."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        with torch.inference_mode(False), accelerate.init_empty_weights(include_buffers=False):
            model = cls.from_config(config, **options)
    finally:
        torch.set_default_dtype(before)
    kept = model._keep_in_fp32_modules or ()
    exact = {kept} if isinstance(kept, str) else set(kept)
    for key, tensor in model.state_dict(keep_vars=True).items() if dtype else ():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype if exact.isdisjoint(key.split(".")) else torch.float32)
    return model


def _as_dtype(dtype: Any) -> Any:
    """Convert a dtype's name to the dtype, and "auto" to None, since diffusers takes neither."""
    if (
        isinstance(dtype, str)
        and dtype != "auto"
        and not isinstance(getattr(torch, dtype, None), torch.dtype)
    ):
        raise UsageError(f"there is no dtype {dtype!r}")
    return getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
