"""A Hugging Face model by name, with random inputs of the kind that it takes."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch

from lastuse.checkpoints.pretrained import from_pretrained, import_transformers, named_class
from lastuse.errors import UsageError
from lastuse.measuring.models import ModelOptions, Weights

_SAMPLES_A_TOKEN = 320  # of raw audio


class _KeywordAdapter(torch.nn.Module):
    """A wrapper that passes one dict of inputs to a model as keyword arguments."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, Any]) -> Any:
        return self.model(**inputs)


def from_hub(name: str, request: ModelOptions) -> tuple[torch.nn.Module, tuple[Any, ...]]:
    """Load a model of the hub, and make up the arguments of one call."""
    transformers, dtype = import_transformers(), getattr(torch, request.dtype or "float32")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    kind = named_class(config)
    if request.weights is Weights.ON_META:
        with torch.device("meta"):
            model = (getattr(kind, "from_config", None) or kind._from_config)(config, dtype=dtype)
    elif request.weights is Weights.IN_FILES:
        model = from_pretrained(name, dtype=dtype)
    else:
        model = kind.from_pretrained(name, dtype=dtype)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()  # out of the mapped file, whose pages would count as the call's
    torch.manual_seed(0)
    return called(model, request.batch or 1, request.seq or 128, request.train)


def published_dtype(name: str) -> torch.dtype:
    """The dtype of a checkpoint, as its configuration says."""
    return import_transformers().AutoConfig.from_pretrained(name).dtype or torch.float32


def with_lora(model: Any, rank: int) -> torch.nn.Module:
    """Add LoRA to the layers that peft chooses for the architecture, or else to every linear one."""
    try:
        import peft
    except ImportError:
        raise UsageError("--lora needs peft; install that") from None
    inner = model.model if isinstance(model, _KeywordAdapter) else model
    kind = getattr(getattr(inner, "config", None), "model_type", None)
    targets = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind, "all-linear")
    try:
        with warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules=targets), inner)
    except (ValueError, AttributeError) as error:
        raise UsageError(f"cannot add LoRA to this model: {error}") from None
    adapted: torch.nn.Module = model
    return adapted


def generating(model: Any, inputs: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """The inputs of the first and the last call that make `count` tokens, for a model on the meta device."""
    if not model.can_generate():
        raise UsageError(f"--generate needs a model that generates, and a {type(model).__name__} does not")
    first: dict[str, Any] = inputs | {"use_cache": True}
    key = "input_ids"
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        first["logits_to_keep"] = 1
    if model.config.is_encoder_decoder:
        key = "decoder_input_ids"
        first[key] = first[key][:, :1]
    if count == 1:
        return [first]
    batch, length = first[key].shape
    with torch.no_grad(), torch.device("meta"):
        output = model(**first | {key: _tokens(model.config, batch, length + count - 2)})
    last = {name: item for name, item in first.items() if not isinstance(item, torch.Tensor)}
    last |= {name: item for name, item in output.items() if isinstance(item, import_transformers().Cache)}
    if model.config.is_encoder_decoder:
        last["encoder_outputs"] = (output.encoder_last_hidden_state,)
    return [first, last | {key: first[key][:, :1].clone()}]


def called(model: Any, batch: int, seq: int, train: bool) -> tuple[torch.nn.Module, tuple[Any, ...]]:
    """Wrap the model so that it takes one dict of keyword arguments, and make up such a dict."""
    config = model.config
    with torch.device(model.device):
        inputs = {model.main_input_name: _main_input(model, batch, seq)}
        if config.is_encoder_decoder and not train:
            inputs["decoder_input_ids"] = _tokens(config, batch, seq)
        if train:
            inputs["labels"] = _labels(model, batch, seq)
    if hasattr(config, "use_cache"):
        inputs["use_cache"] = False
    return _KeywordAdapter(model).train(train), (inputs,)


def _tokens(config: Any, batch: int, seq: int) -> torch.Tensor:
    if seq > getattr(config, "max_position_embeddings", seq):
        raise UsageError(
            f"that takes {seq} tokens, but the model has only {config.max_position_embeddings} positions"
        )
    return torch.randint(config.vocab_size, (batch, seq))


def _main_input(model: Any, batch: int, seq: int) -> Any:
    config, kind = model.config, model.main_input_name
    if kind == "input_ids":
        return _tokens(config, batch, seq)
    if kind == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = [side] * 2 if isinstance(side, int) else side
        return torch.randn(batch, getattr(config, "num_channels", 3), *sides, dtype=model.dtype)
    if kind == "input_features":
        return torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, dtype=model.dtype)
    if kind == "input_values":
        return torch.randn(batch, seq * _SAMPLES_A_TOKEN, dtype=model.dtype)
    raise UsageError(f"cannot make up {kind} for this model: name it as file.py:function instead")


def _labels(model: Any, batch: int, seq: int) -> torch.Tensor:
    """One for each token of a model that predicts tokens, and otherwise one for each example."""
    if model.get_output_embeddings() is not None:
        return _tokens(model.config, batch, seq)
    if model.base_model is model:
        raise UsageError(
            "this model has no head, so no loss to train on: name it as file.py:function instead"
        )
    return torch.randint(model.config.num_labels, (batch,))
