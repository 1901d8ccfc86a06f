"""Make torch's own layers do under capture what they do in eager. Some act otherwise when traced."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lastuse.capture.overrides import overridden
from lastuse.errors import CaptureError
from lastuse.internals import (
    DETECT_CAUSAL_MASK,
    SUBMODULES,
    UPDATE_RECURRENT_WEIGHTS,
    is_caching_parametrizations,
    list_recurrent_weights,
    submodules_of,
)


@contextmanager
def as_in_eager() -> Iterator[None]:
    """Patch those layers inside the block."""
    if is_caching_parametrizations():
        raise CaptureError(
            "it is called under parametrize.cached(), whose cache a planned call would not fill"
        )
    # Whether a mask is causal is only a hint, for which eager looks at its values.
    with (
        overridden(nn.TransformerEncoder, "forward", _encode),
        overridden(*DETECT_CAUSAL_MASK, lambda original, mask, is_causal=None, size=None: is_causal is True),
        overridden(*UPDATE_RECURRENT_WEIGHTS, lambda original, layer: list_recurrent_weights(layer)),
    ):
        yield


def _encode(
    forward: Any,
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """Where all padding is on the right, eager leaves it out of the layers, and puts zeros in its place."""
    if src_key_padding_mask is None:
        return forward(encoder, src, mask, None, is_causal)
    layers = copy.copy(encoder)
    vars(layers).update({"use_nested_tensor": False, SUBMODULES: {**submodules_of(encoder), "norm": None}})
    vars(layers).pop("norm", None)
    if mask is not None or not _leaves_padding_out(encoder, src):
        result = forward(layers, src, mask, src_key_padding_mask, is_causal)
    else:
        given = src_key_padding_mask != 0
        padding = torch.arange(src.size(1), device=src.device) >= (~given).sum(1, keepdim=True)
        if getattr(encoder, "mask_check", True):
            dropped = padding & (padding == given).all()
            hidden = src_key_padding_mask.masked_fill(
                dropped, -torch.inf if src_key_padding_mask.is_floating_point() else True
            )
        else:
            dropped = hidden = padding
        result = forward(layers, src, None, hidden, is_causal).masked_fill(dropped[..., None], 0)
    return result if encoder.norm is None else encoder.norm(result)


def _leaves_padding_out(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    first = encoder.layers[0]
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not first.training
        and src.dim() == 3
        and not torch.is_autocast_enabled()
        and not (torch.is_grad_enabled() and any(item.requires_grad for item in (src, *first.parameters())))
    )
