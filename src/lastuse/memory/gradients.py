"""The gradients of parameters that live in a store. They live there too, and are used in slices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from lastuse.memory import page_cache, scratch
from lastuse.memory.access import allocate_like, is_in_scratch
from lastuse.memory.staging import staged

BLOCK_BYTES = 8 << 20


def in_memory_order(tensor: Tensor) -> Tensor:
    """Permute a tensor's dimensions to their order in memory. It is then contiguous if it has no gaps."""
    strides = tensor.stride()
    return tensor.permute(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))


def zeros_for(parameter: Tensor, stored: bool) -> Tensor:
    """Make a new gradient, in memory or in the parameter's store."""
    return allocate_like(parameter) if stored else torch.zeros_like(parameter)


def blocks(total: Tensor, whole: bool = False) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
    """Yield a tensor's blocks in memory order, each with its index. Each can be written until the next."""
    block_bytes = BLOCK_BYTES if page_cache.is_used() else BLOCK_BYTES // 2  # three copies are held at once
    most = block_bytes // total.element_size()
    counts = [max(total.numel() if whole else most // max(stride, 1), 1) for stride in total.stride()]
    cuts = (
        [slice(start, min(start + count, size)) for start in range(0, size, count)]
        for size, count in zip(total.shape, counts, strict=True)
    )
    indices = list(product(*cuts))
    for (block,), index in zip(staged([total[index]] for index in indices), indices, strict=True):
        yield index, block


def clip_gradients(parameters: Sequence[Tensor], max_norm: float) -> Tensor:
    """Do what `clip_grad_norm_` does, without bringing every gradient into memory at once."""
    gradients = [item.grad for item in parameters if item.grad is not None]
    if not any(map(is_in_scratch, gradients)):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm)
    norms = [
        torch.linalg.vector_norm(part, dtype=_wide(part)) for item in gradients for part in _slices(item)
    ]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for gradient in gradients if factor != 1 else ():
        for _, part in blocks(gradient, whole=not is_in_scratch(gradient)):
            part.mul_(factor)
    return total


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _slices(tensor: Tensor) -> Iterator[Tensor]:
    """Its parts in the order of memory. The pages of each are dropped once it has been used."""
    ordered = in_memory_order(tensor.detach())
    if not is_in_scratch(tensor) or not ordered.is_contiguous():
        yield ordered
        return
    parts = ordered.view(-1).split(scratch.CHUNK_BYTES // tensor.element_size())
    for (part,) in staged(([part] for part in parts), read_only=1):
        yield part
