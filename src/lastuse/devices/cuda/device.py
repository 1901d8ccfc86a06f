"""A GPU as a `Device`. Its memory comes from torch's caching allocator, which probes watch."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lastuse.devices.cuda import draws
from lastuse.devices.cuda.attention import attention, draws_by_head
from lastuse.devices.cuda.blocks import SMALL_BYTES, UNIT_BYTES, Temporaries, may_be_same_request, measure
from lastuse.devices.device import Rates, Recorded, TorchDevice
from lastuse.internals import has_cuda_kernel, kernel_switches, no_autocast, pytree
from lastuse.ir.devices import AttentionCall, Feature
from lastuse.ir.operators import View
from lastuse.ir.sizes import Size

_MOST_DRAWS = 1 << 32  # the efficient kernel finds a head's place among them in 32 bits


class Cuda(TorchDevice):
    """One GPU. Its rates lie between those of an A100 and an H100; only their ratios matter."""

    features = frozenset({Feature.SOFTMAX_IN_PLACE})
    rates = Rates(
        call_seconds=6e-6,
        product_flops={2: 400e12, 4: 30e12, 8: 25e12},
        convolution_flops={2: 250e12, 4: 120e12, 8: 15e12},  # cuDNN takes float32 as TF32
        packed_bytes=4e12,
        cached_bytes=10e12,
        memory_bytes=2e12,
        cache_size=0,
        busy_elements=1 << 21,  # a tile of 128 by 128 for each multiprocessor
        link_bytes=12e9,
        sync_seconds=100e-6,
    )

    def has(self, feature: Feature) -> bool:
        if feature is Feature.WIDE_PRODUCTS:  # cuBLAS refuses them while it may add in half precision
            return self._has_wide_products and not kernel_switches().half_accumulation
        return super().has(feature)

    @cached_property
    def _has_wide_products(self) -> bool:
        is_built = has_cuda_kernel("aten::mm.dtype")
        return is_built and not torch.version.hip and torch.cuda.get_device_capability(self.name) >= (8, 0)

    def block_bytes(self, requested_bytes: int) -> int:
        rounded = -(-requested_bytes // UNIT_BYTES) * UNIT_BYTES
        return rounded if rounded <= SMALL_BYTES else rounded + SMALL_BYTES

    @property
    def workspace_bytes(self) -> int:
        """The cuBLAS workspace that each product takes anew, from torch 2.15. Before, a thread keeps one."""
        return max(self._workspace_blocks, default=0) if torch.cuda.is_initialized() else 0

    @cached_property
    def _workspace_blocks(self) -> frozenset[int]:
        """What two tiny products take: one with a bias goes to cuBLASLt, which has a size of its own."""
        matrix = torch.zeros(16, 16, dtype=torch.float32, device=self.name)
        products = (lambda: torch.mm(matrix, matrix), lambda: torch.addmm(matrix[0], matrix, matrix))
        with no_autocast():
            return frozenset(measure(product, self.name)[1].bytes for product in products) - {0}

    def draws_per_head(self, kernel: str, scores: Size, heads: int) -> int | None:
        """Return how far one head's dropout moves the generator, or None if it cannot be tiled.

        cuDNN and AMD's kernels draw in another order. A head's share must be known to be a valid offset.
        """
        if kernel == "cudnn" or torch.version.hip or (kernel == "efficient" and not isinstance(scores, int)):
            return None
        each = draws.draws_per_head(kernel, scores)
        if each % draws.OFFSET_UNIT or not 0 < each * heads < _MOST_DRAWS or not torch.cuda.is_initialized():
            return None
        return each if draws_by_head(kernel, torch.device(self.name)) else None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None) -> Any:
        """Run flash or efficient attention, and not cuDNN's, which builds a kernel for each length."""
        dtype = str(query.dtype).removeprefix("torch.")
        call = AttentionCall(
            dtype, query.size(3), value.size(3), query.size(1) != key.size(1), is_causal=True
        )
        kernel = "efficient" if self.attention_kernel(call) == "efficient" else "flash"
        return attention(query, key, value, None, 0.0, is_causal, scale, kernel)

    def can_probe(self) -> bool:
        return True

    def zeros(self, view: View) -> Tensor:
        dtype = getattr(torch, view.dtype)
        return torch.empty_strided(view.shape, view.strides, dtype=dtype, device=self.name).zero_()

    def record(self, call: Callable[[], Any], operands: Collection[int], limit_bytes: int) -> Recorded:
        """Run a kernel and see what it allocates.

        All scratch counts as one allocation beside the results, and cuBLAS's workspace as another. A first
        call in which cuDNN may have tried all its algorithms is repeated.
        """
        result, scratch = measure(call, self.name)
        if scratch.bytes and torch.backends.cudnn.benchmark:
            del result
            result, scratch = measure(call, self.name)
        storages = (item.untyped_storage() for item in pytree.tree_leaves(result) if isinstance(item, Tensor))
        made = {item.data_ptr(): item.nbytes() for item in storages if item.data_ptr() not in operands}
        taken = [size for size in self._parts_of(scratch) if size > 0]
        events = (*made.values(), *taken, *(~nth for nth, _ in enumerate(taken, len(made))))
        return Recorded(result, events, {address: nth for nth, address in enumerate(made)})

    def _parts_of(self, scratch: Temporaries) -> tuple[int, int]:
        """The workspace and the rest. `block_bytes` allows each of them one block that was not split."""
        workspaces = (
            block
            for block in scratch.freed
            if any(may_be_same_request(block, size) for size in self._workspace_blocks)
        )
        block = max(workspaces, default=0)
        others = scratch.large_blocks - (block > SMALL_BYTES)
        return self.workspace_bytes if block else 0, scratch.bytes - block + SMALL_BYTES * max(others - 1, 0)
