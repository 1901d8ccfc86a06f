"""The CPU as a `Device`."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from lastuse.devices.cpu import arena
from lastuse.devices.device import Rates, Recorded, TorchDevice
from lastuse.ir.devices import AttentionCall, Feature
from lastuse.ir.operators import View
from lastuse.ir.types import itemsize


class Cpu(TorchDevice):
    """The CPU. Probes see each allocation through the arena's allocator."""

    features = frozenset({Feature.BYTE_DRAWS, Feature.SOFTMAX_IN_PLACE, Feature.MASKED_SHARED_HEADS})
    has_arena = True
    rates = Rates(
        call_seconds=4e-6,
        product_flops=dict.fromkeys((2, 4, 8), 140e9),
        convolution_flops=dict.fromkeys((2, 4, 8), 280e9),
        packed_bytes=14e9,
        cached_bytes=120e9,
        memory_bytes=45e9,
        cache_size=8 << 20,
    )
    update_elements = 1 << 18

    def attention_kernel(self, call: AttentionCall) -> str | None:
        return None if call.has_dropout or call.width != call.value_width else "flash"

    def attend(self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None) -> Any:
        tensors = (item if item.stride(-1) == 1 else item.contiguous() for item in (query, key, value))
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            *tensors, 0.0, is_causal, scale=scale
        )

    def can_probe(self) -> bool:
        return arena.is_available()

    def zeros(self, view: View) -> Tensor:
        """Map pages of zeros as an operand for a probe. Reading them costs no memory."""
        pages = mmap.mmap(-1, view.span * itemsize(view.dtype), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        flat = torch.frombuffer(pages, dtype=getattr(torch, view.dtype))
        return flat.set_(flat.untyped_storage(), 0, view.shape, view.strides)

    def record(self, call: Callable[[], Any], operands: Collection[int], limit_bytes: int) -> Recorded:
        return Recorded(*arena.record(call, limit_bytes))
