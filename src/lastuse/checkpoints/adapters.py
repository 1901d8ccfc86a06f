"""The loader of peft adapters, over a base model whose weights stay in their files."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import peft
import safetensors
import transformers

from lastuse.checkpoints.pretrained import find_file, open_model
from lastuse.errors import FormatError

_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def open_adapter(name: str, cls: Any, hub: Mapping[str, Any], **options: Any) -> Any:
    """Load a `PeftModel`. Its base is in the same folder, or where the adapter's configuration says."""
    own = {option: options.pop(option) for option in ("adapter_name", "is_trainable") if option in options}
    where = {key: item for key, item in hub.items() if item and key != "proxies"}
    try:
        config = peft.PeftConfig.from_pretrained(name, **where)
    except (ValueError, LookupError, TypeError) as error:
        raise FormatError(f"the adapter_config.json of {name} is damaged: {error!r}") from None
    cls = cls or _base_class(config)
    if find_file(name, hub, transformers.utils.CONFIG_NAME):
        base = open_model(name, cls, hub, **options)
    elif config.base_model_name_or_path:
        elsewhere = {**hub, "subfolder": "", "revision": config.revision or "main"}
        base = open_model(config.base_model_name_or_path, cls, elsewhere, **options)
    else:
        raise FormatError(f"the adapter in {name} does not name its base model")
    if find_file(name, hub, "tokenizer_config.json"):  # words may have been added
        is_trusted = options.get("trust_remote_code")
        words = len(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=is_trusted, **hub))
        if words > len(base.get_input_embeddings().weight):
            base.resize_token_embeddings(words)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys", UserWarning)
        try:
            return peft.PeftModel.from_pretrained(base, name, **own, **where)
        except (UserWarning, RuntimeError, safetensors.SafetensorError) as error:
            raise FormatError(f"the adapter in {name} is damaged or does not fit its base: {error}") from None


def _base_class(config: Any) -> Any:
    """Return the transformers class that the adapter asks for, or None to use the base's own."""
    named = _CLASSES.get(config.task_type) or (config.auto_mapping or {}).get("base_model_class", "")
    return getattr(transformers, named, None)
