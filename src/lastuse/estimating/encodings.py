"""The sizes of a quantized checkpoint's weights, predicted from its configuration alone."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from lastuse.checkpoints.planes import block_for

_SKIPPING = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers")


class Encoded(NamedTuple):
    """The bytes of an element of each encoded weight, and a line that says what has been assumed."""

    sizes: Mapping[Tensor, float] = {}
    note: str = ""


def encoded_weights(model: Any, settings: Mapping[str, Any] | None) -> Encoded:
    """Predict which weights the quantization `settings` encode, and their bytes an element.

    Those are the matrices of linear layers and of experts, except the head and the modules that are skipped.
    """
    if settings is None:
        return Encoded()
    method = settings["quant_method"]
    if (scheme := _scheme(settings)) is None:
        return Encoded(note=f"The checkpoint is quantized by {method}, which this estimate leaves out.")
    (kind, group), head = scheme, model.get_output_embeddings()
    skipped = [item for key in _SKIPPING for item in settings.get(key) or ()]
    sizes = {}
    for path, module in model.named_modules():
        is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        if module is head or any(_names(pattern, path) for pattern in skipped):
            continue
        for weight in module.parameters(recurse=False):
            is_experts = weight.dim() == 3 and hasattr(module, "num_experts") and method != "bitsandbytes"
            if is_experts or (is_linear and weight.dim() == 2 and method != "mxfp4"):
                block = block_for(kind, group if group > 0 else weight.size(-1) + weight.size(-1) % 2)
                sizes[weight] = block.block_bytes / block.block_elements
    return Encoded(sizes, f"{len(sizes)} weights are taken to stay quantized by {method}, in eager too.")


def _scheme(settings: Mapping[str, Any]) -> tuple[str, int] | None:
    """The kind of block, and the elements that share a scale, or 0 for a whole row."""
    match settings["quant_method"]:
        case "bitsandbytes":
            return ("NF4", 64) if settings.get("load_in_4bit") else ("ABSMAX8", 0)
        case "fp8":
            return "E4M3", (settings.get("weight_block_size") or (0, 0))[1]
        case "mxfp4":
            return "E2M1", 32
        case "gptq" | "awq":
            return "INT4" if settings.get("bits", 4) <= 4 else "INT8", settings.get("group_size", 128)
        case "compressed-tensors":
            groups = (settings.get("config_groups") or {}).values()
            if weights := next(filter(None, (group.get("weights") for group in groups)), None):
                is_wide, group = weights.get("num_bits", 8) > 4, weights.get("group_size") or 0
                if weights.get("type", "int") == "int":
                    return "INT8" if is_wide else "INT4", group
                return ("E4M3", group) if is_wide else None
    return None


def _names(pattern: str, path: str) -> bool:
    """Whether an entry of a list of modules means this one, or one around it."""
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), path) is not None
    return re.search(rf"(^|\.){re.escape(pattern).replace(re.escape('*'), '.*')}($|\.)", path) is not None
