"""`lastuse.from_pretrained`, which loads a Hugging Face model without reading its weights.

transformers does the loading, from a state_dict of stored tensors. Its own tables rename, fuse and transpose
them. On stored tensors that only builds recipes, and reads nothing.
"""

from __future__ import annotations

import copy
import importlib
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lastuse.checkpoints import quantized
from lastuse.checkpoints.reading import read_checkpoint
from lastuse.errors import FormatError, UsageError

_HUB_DEFAULTS = {
    "cache_dir": None, "force_download": False, "local_files_only": False, "proxies": None,
    "revision": "main", "subfolder": "", "token": None,
}  # fmt: skip
_READ_EVERYTHING = ("device_map", "quantization_config", "tp_plan", "distributed_config")
_NEEDS_GGUF = "gguf_file= needs gguf and a recent transformers: install lastuse with its extra `gguf`"
_NEEDS_DIFFUSERS = "this is a checkpoint of diffusers: install that"
_SHOWN = 3


def from_pretrained(name_or_folder: str | os.PathLike[str], cls: Any = None, **options: Any) -> Any:
    """Load a model of transformers, peft or diffusers, or a pipeline, whose weights stay in their files.

    See `docs/checkpoints.md`.
    """
    name = os.fspath(name_or_folder)
    for option in _READ_EVERYTHING:
        if options.get(option) is not None:
            raise UsageError(f"{option}= would read all weights; give lastuse.apply memory= instead")
    hub = {option: options.pop(option, default) for option, default in _HUB_DEFAULTS.items()}
    older_dtype = options.pop("torch_dtype", None)
    options["dtype"] = options.get("dtype") or older_dtype
    return _opener(name, hub, options)(name, cls, hub, **options)


def _opener(name: str, hub: Mapping[str, Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """Choose the loader for what a folder holds."""
    transformers = import_transformers()
    if transformers.utils.find_adapter_config_file(name, **hub):
        return _imported("adapters", "an adapter needs peft: install that").open_adapter
    if options.get("gguf_file") or options.get("config"):
        return open_model
    path = find_file(name, hub, transformers.utils.CONFIG_NAME)
    try:
        keys = dict(json.loads(path.read_bytes())).keys() if path else set[str]()
    except (ValueError, TypeError) as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    if "model_type" in keys and "_diffusers_version" not in keys:
        return open_model
    if find_file(name, hub, "model_index.json"):
        return _imported("diffusion", _NEEDS_DIFFUSERS).open_pipeline
    if "_class_name" in keys and "architectures" not in keys:
        return _imported("diffusion", _NEEDS_DIFFUSERS).open_diffusers_model
    return open_model


def open_model(name: str, cls: Any, hub: Mapping[str, Any], **options: Any) -> Any:
    """Load a model of transformers, from safetensors, pickles or a GGUF file."""
    transformers, dtype = import_transformers(), options.pop("dtype") or "auto"
    code = {option: options.pop(option, None) for option in ("trust_remote_code", "code_revision")}
    device, variant = options.pop("device", "cpu"), options.pop("variant", None)
    use_safetensors = options.pop("use_safetensors", None)
    config, generation = options.pop("config", None) or name, options.pop("generation_config", None)
    gguf_file = options.pop("gguf_file", None)
    if gguf_file is not None:  # its header is checked before transformers believes it
        gguf, gguf_file = _imported("gguf_models", _NEEDS_GGUF), os.fspath(gguf_file)
        contents = gguf.open_gguf(gguf_file, partial(find_file, name, hub))
    if not isinstance(config, transformers.PreTrainedConfig):
        options |= {"gguf_file": gguf_file} if gguf_file and config == name else {}
        reader = getattr(cls, "config_class", None) or transformers.AutoConfig
        options |= code if reader is transformers.AutoConfig else {}
        config, options = reader.from_pretrained(config, return_unused_kwargs=True, **hub, **options)
        options = {key: item for key, item in options.items() if key not in ("name_or_path", "gguf_file")}
    if gguf_file is not None:
        gguf.complete(config := copy.deepcopy(config), contents)
    if quantization := quantized.quantization_of(config):
        config = quantized.without_quantization(config)
    is_trusted = bool(code["trust_remote_code"])
    cls, config = _resolved(cls or named_class(config, is_trusted), config, name, hub, **code)
    if gguf_file is None:
        utils, named = transformers.utils, getattr(config, "transformers_weights", None)
        files = weights_names(utils.SAFE_WEIGHTS_NAME, utils.WEIGHTS_NAME, variant, use_safetensors)
        saved, listed_dtype = read_weights(
            name, [named] if named else files, hub, getattr(config, "extra_files", ())
        )
    else:
        saved, listed_dtype = gguf.state_dict_of(contents, cls, config, gguf_file), "float32"
    if quantization and gguf_file is None:
        with torch.device("meta"):
            skeleton = cls(copy.deepcopy(config))
        saved = quantized.plain_state_dict(saved, quantization, skeleton, name)
    if dtype == "auto" and config.dtype is None:
        dtype = listed_dtype or "auto"
    model = built_from(saved, cls, name, is_strict=False, config=config, dtype=dtype, **options)
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate() and (gguf_file is None or generation):
        model.adjust_generation_fn(generation, False, None, name, **hub, trust_remote_code=is_trusted)
    return model.to(device)


def import_transformers() -> Any:
    """Import transformers, or raise a `UsageError` that says how to install it."""
    try:
        import transformers
    except ImportError:
        raise UsageError("this needs transformers: install lastuse with its extra `hf`") from None
    return transformers


def _imported(module: str, advice: str) -> Any:
    """Import a module of this folder that needs a further library, or raise `UsageError` with `advice`."""
    try:
        return importlib.import_module(f"lastuse.checkpoints.{module}")
    except ImportError as error:
        raise UsageError(advice) from error


def find_file(name: str, hub: Mapping[str, Any], file: str) -> Path | None:
    """Return the path of a file in a folder or on the hub, downloading it if need be; None if it is
    absent.
    """
    found = import_transformers().utils.cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, **hub
    )
    return Path(found) if found else None


def named_class(config: Any, is_trusted: bool = False) -> Any:
    """Return the model class that a configuration names, or else `AutoModel`.

    A class in the checkpoint's own code is reached through the `AutoModel…` class that is mapped to it.
    """
    transformers, names = import_transformers(), config.architectures or []
    if is_trusted or not type(config).__module__.startswith("transformers."):
        mapped = getattr(config, "auto_map", {}).items()
        names = [auto for auto, path in mapped if path.rpartition(".")[2] in names] + names
    named = (getattr(transformers, name, None) for name in names)
    return next(filter(None, named), transformers.AutoModel)


def _resolved(cls: Any, config: Any, name: str, hub: Mapping[str, Any], **code: Any) -> tuple[Any, Any]:
    """The model's own class, and its configuration. An `AutoModel…` class may choose a part of both."""
    if isinstance(cls, type) and issubclass(cls, import_transformers().PreTrainedModel):
        return cls, config
    if not hasattr(cls, "from_config"):
        raise UsageError(f"cls must be a model class of transformers, or an AutoModel… class, not {cls!r}")
    if remote := _remote_class(cls, config, name, hub, **code):
        return remote, config
    with torch.device("meta"):
        chosen = cls.from_config(copy.deepcopy(config), trust_remote_code=False)
    return type(chosen), config if isinstance(config, type(chosen.config)) else config.get_text_config()


def _remote_class(
    auto: Any,
    config: Any,
    name: str,
    hub: Mapping[str, Any],
    trust_remote_code: bool | None,
    code_revision: str | None,
) -> Any:
    """The class in the checkpoint's own code, if that is to run. `from_config` would fetch it from `main`."""
    from transformers import dynamic_module_utils as modules
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    reference = getattr(config, "auto_map", {}).get(auto.__name__)
    if reference is None:
        return None
    known = auto._model_mapping.get(type(config), None)
    if isinstance(known, type) and not known.__module__.startswith(
        ("transformers.", "transformers_modules.")
    ):
        return None  # the user has registered a class
    upstream = reference.rpartition("--")[0] or None
    if not modules.resolve_trust_remote_code(
        trust_remote_code, name, bool(known), True, upstream_repo=upstream
    ):
        return None
    found = modules.get_class_from_dynamic_module(reference, name, code_revision=code_revision, **hub)
    if not known:
        auto.register(type(config), found, exist_ok=True)
    found.register_for_auto_class(auto_class=auto)
    return add_generation_mixin_to_remote_model(found)


def weights_names(safe: str, pickled: str, variant: str | None, use_safetensors: bool | None) -> list[str]:
    """List the names that the weights or their index may have, the preferred one first."""
    wholes = [safe] * (use_safetensors is not False) + [pickled] * (not use_safetensors)
    files = [file for whole in wholes for file in (whole, f"{whole}.index.json")]
    return [f".{variant}.".join(file.rsplit(".", 1)) if variant else file for file in files]


def read_weights(
    name: str, files: Sequence[str], hub: Mapping[str, Any], extra_files: Sequence[str] = ()
) -> tuple[dict[str, Tensor], str | None]:
    """Read the first of `files` that exists. Also returns the dtype that an index of shards may give."""
    find = partial(find_file, name, hub)
    path = next(filter(None, map(find, files)), None)
    if path is None:
        raise FormatError(f"{name} has no weights: none of {', '.join(files)}")
    saved = read_checkpoint(path, lambda shard: find(shard) or path.parent / shard)
    for extra in filter(None, map(find, extra_files)):
        saved |= read_checkpoint(extra)
    index = json.loads(path.read_bytes()) if path.suffix == ".json" else {}
    tensors = {key: item for key, item in saved.items() if isinstance(item, Tensor)}
    return tensors, (index.get("metadata") or {}).get("dtype")


def built_from(saved: Mapping[str, Tensor], cls: Any, name: str, is_strict: bool, **options: Any) -> Any:
    """Build a `cls` from a state_dict of stored tensors, and raise `FormatError` if weights are missing.

    transformers would fill those at random, which is allowed only for a head that the saved class lacked.
    `is_strict` allows not even that, nor a key that is left over in a part that the model has.
    """
    may_mismatch = options.pop("ignore_mismatched_sizes", False)
    wants_report = options.pop("output_loading_info", False)
    if wants_report:
        raise UsageError("output_loading_info= is not taken: a missing or misshapen weight is an error")
    with torch.inference_mode(False):
        try:
            model, report = cls.from_pretrained(
                None,
                state_dict=dict(saved),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
        except RuntimeError as error:
            raise FormatError(f"the weights of {name} do not fit a {cls.__name__}: {error}") from error
    for key, in_file, in_model in () if may_mismatch else sorted(report["mismatched_keys"]):
        raise FormatError(f"{key} has the shape {list(in_file)} in {name}, but {list(in_model)} in the model")
    missing = set(report["missing_keys"])
    if not is_strict and type(model).__name__ not in (options["config"].architectures or ()):
        missing -= _new_heads(model, missing)
    if missing:
        raise FormatError(f"{name} lacks {listed(sorted(missing))}")
    parts = tuple(f"{part}." for holder in (model, model.base_model) for part, _ in holder.named_children())
    keys = ((key, key.removeprefix(f"{model.base_model_prefix}.")) for key in report["unexpected_keys"])
    if is_strict and (unexpected := sorted(key for key, inner in keys if inner.startswith(parts))):
        raise FormatError(f"the model has no place for {listed(unexpected)} of {name}")
    return model


def _new_heads(model: Any, missing: set[str]) -> set[str]:
    """The missing keys beside the base model, and in a part of it, such as a pooler, that is all new."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    found = {key for key in missing if not key.startswith(prefix)}
    for name, part in model.base_model.named_children():
        keys = {f"{prefix}{name}.{key}" for key in part.state_dict()}
        if keys <= missing and next(part.children(), None) is not None:
            found |= keys
    return found


def listed(names: Collection[str]) -> str:
    """Join the first few names for a message, and count the rest."""
    shown = ", ".join(list(names)[:_SHOWN])
    return shown if len(names) <= _SHOWN else f"{shown} and {len(names) - _SHOWN} more"
