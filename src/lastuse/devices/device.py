"""The `Device` protocol as torch answers it, and the answers for an accelerator of which nothing is known."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lastuse.devices.settings import TorchSettings, torch_settings
from lastuse.internals import FakeTensorMode, no_autocast
from lastuse.ir.devices import AttentionCall, Feature
from lastuse.ir.operators import View
from lastuse.ir.sizes import Size
from lastuse.ir.types import aligned

_ATTENTION_KERNELS = {"FlashAttention": "flash", "EfficientAttention": "efficient", "Cudnn": "cudnn"}
_ANY_LENGTH = 128


@dataclass(frozen=True)
class Rates:
    """The modelled speeds of a device, per second. They are the same on every run, so plans repeat."""

    call_seconds: float
    product_flops: Mapping[int, float]  # by the bytes of an element
    convolution_flops: Mapping[int, float]
    packed_bytes: float  # operands through a product's or a convolution's packing
    cached_bytes: float
    memory_bytes: float
    cache_size: int
    busy_elements: int = 1  # a product with a smaller result leaves part of the device idle
    link_bytes: float = 20e9  # to or from the host
    sync_seconds: float = 0.0  # what a wait of the host costs, by the queue of kernels that it drains


class Recorded(NamedTuple):
    """A call's result, its events as a `Footprint` has them, and which allocation is at each address."""

    result: Any
    events: tuple[int, ...]
    addresses: dict[int, int]


class TorchDevice:
    """A device of torch. This base class runs no probe, so the scratch of its kernels is only modelled."""

    features: frozenset[Feature] = frozenset()
    has_arena = False
    rates = Rates(12e-6, {2: 10e12, 4: 10e12, 8: 1e12}, {2: 10e12, 4: 10e12, 8: 1e12}, 4e11, 2e12, 4e11, 0)
    update_elements = 1 << 24  # the most that an optimizer is given at once

    def __init__(self, name: str) -> None:
        self.name = name

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def block_bytes(self, requested_bytes: int) -> int:
        return aligned(requested_bytes)

    @property
    def workspace_bytes(self) -> int:
        """The scratch that a matrix product takes for its library, whatever its size."""
        return 0

    def attention_kernel(self, call: AttentionCall) -> str | None:
        is_known = isinstance(call.width, int) and isinstance(call.value_width, int)
        return _attention_kernel(self.name, call, torch_settings()) if is_known else None

    def draws_per_head(self, kernel: str, scores: Size, heads: int) -> int | None:
        return None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None) -> Any:
        """Fused attention and its log-sum-exp, for a call that `attention_kernel` has a kernel for."""
        raise NotImplementedError

    def can_probe(self) -> bool:
        return False

    def zeros(self, view: View) -> Tensor:
        """An operand for a probe."""
        raise NotImplementedError

    def record(self, call: Callable[[], Any], operands: Collection[int], limit_bytes: int) -> Recorded:
        """Run a kernel and see what it allocates. `operands` are the addresses of its operands' storages.

        A device that can do so stops the kernel with `OutOfMemoryError` where it asks for over `limit_bytes`.
        """
        raise NotImplementedError


@lru_cache(maxsize=256)
def _attention_kernel(device: str, call: AttentionCall, settings: TorchSettings) -> str | None:
    """Ask torch, by a call without data. The kernel must have a backward too, whose node names it."""
    dtype, heads = getattr(torch, call.dtype), 2 if call.shares_heads else 4
    with FakeTensorMode(), torch.inference_mode(False), torch.enable_grad(), no_autocast():
        query, key, value = (
            torch.empty(2, count, _ANY_LENGTH, width, dtype=dtype, device=device, requires_grad=True)
            for count, width in ((4, call.width), (heads, call.width), (heads, call.value_width))
        )
        mask = query.new_empty(2, 1, _ANY_LENGTH, _ANY_LENGTH) if call.is_masked else None
        try:
            result = scaled_dot_product_attention(
                query, key, value, mask, 0.1 * call.has_dropout, call.is_causal, enable_gqa=call.shares_heads
            )
        except RuntimeError:  # every kernel that could serve is switched off
            return None
    node = type(result.grad_fn).__name__
    return next((kernel for part, kernel in _ATTENTION_KERNELS.items() if part in node), None)
