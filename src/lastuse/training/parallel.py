"""Data parallelism, as `DistributedDataParallel` does it, without its buckets' copies of the gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from lastuse.errors import UsageError
from lastuse.training.updates import in_memory_order


def check_group(group: Any) -> None:
    if not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
        raise UsageError(
            f"process_group must be a group of torch.distributed, such as dist.group.WORLD, not {group!r}"
        )


def broadcast(tensors: Iterable[Tensor], group: Any) -> None:
    """Give every process the values of the first."""
    for tensor in tensors:
        distributed.broadcast(in_memory_order(tensor.detach()), group=group, group_src=0)


def average_gradients(parameters: Sequence[Tensor], group: Any) -> None:
    """A parameter that has a gradient in any process gets the mean of all, a missing one counting as zero."""
    device = parameters[0].device
    have = torch.tensor([item.grad is not None for item in parameters], dtype=torch.int32, device=device)
    distributed.all_reduce(have, group=group)
    for parameter, count in zip(parameters, have.tolist(), strict=True):
        if count:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            distributed.all_reduce(in_memory_order(parameter.grad.div_(group.size())), group=group)
