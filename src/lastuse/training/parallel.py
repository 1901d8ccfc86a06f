"""Data parallelism, as `DistributedDataParallel` does it, without its lasting copies of the gradients."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from lastuse.errors import UsageError
from lastuse.internals import DDP_IGNORED
from lastuse.memory.gradients import in_memory_order

MOST_BUCKET_BYTES = 25 << 20


class Replicas:
    """The copies of one model in a group of processes.

    The tensors named in the model's `_ddp_params_and_buffers_to_ignore` are each process's own.
    """

    def __init__(self, model: nn.Module, group: Any) -> None:
        if not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
            raise UsageError(
                f"process_group must be a group of torch.distributed, such as dist.group.WORLD, not {group!r}"
            )
        self._model, self._group = model, group
        self._alike: dict[int, Tensor] = {}  # the parameters that have been given the first process's values

    def share_buffers(self) -> None:
        """Broadcast the model's buffers from the first process."""
        self._broadcast(self._common(self._model.buffers()))

    def share_new(self, parameters: Iterable[Tensor]) -> None:
        """Broadcast from the first process each parameter that has not been shared yet."""
        new = {id(item): item for item in self._common(parameters) if id(item) not in self._alike}
        self._broadcast(new.values())
        self._alike.update(new)

    def average_gradients(self, parameters: Iterable[Tensor], bucket_bytes: int) -> None:
        """Give each parameter the mean of all processes' gradients, where a missing one is zero.

        Small gradients travel together, in buckets that every process has room for.
        """
        common = [item for item in self._common(parameters) if item.requires_grad]
        if not common:
            return
        votes = torch.tensor(
            [*(item.grad is not None for item in common), -bucket_bytes], device=common[0].device
        )
        distributed.all_reduce(votes, distributed.ReduceOp.MAX, group=self._group)
        *have, room = votes.tolist()
        gradients = [_gradient(item) for item, has in zip(common, have, strict=True) if has]
        for bucket in _buckets(gradients, -room):
            self._average(bucket)

    def _average(self, bucket: Sequence[Tensor]) -> None:
        is_direct = len(bucket) == 1 and bucket[0].is_contiguous()
        flat = bucket[0] if is_direct else torch.cat([item.reshape(-1) for item in bucket])
        distributed.all_reduce(flat.div_(self._group.size()), group=self._group)
        if not is_direct:
            for item, part in zip(bucket, flat.split([item.numel() for item in bucket]), strict=True):
                item.copy_(part.view(item.shape))

    def _common(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        model, names = self._model, set(getattr(self._model, DDP_IGNORED, ()))
        named = (
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        )
        own = {id(item) for name, item in named if name in names}
        return [item for item in tensors if id(item) not in own]

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            distributed.broadcast(in_memory_order(tensor.detach()), group=self._group, group_src=0)


def _gradient(parameter: Tensor) -> Tensor:
    """In memory order. A sparse one becomes dense, since another process's may be."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.layout != torch.strided:
        parameter.grad = parameter.grad.to_dense()
    return in_memory_order(parameter.grad)


def _buckets(gradients: Iterable[Tensor], most_bytes: int) -> Iterator[list[Tensor]]:
    """Runs of tensors of one kind. One that is larger than `most_bytes` is alone."""
    bucket, size = list[Tensor](), 0
    for item in gradients:
        is_other_kind = bucket and (item.dtype, item.device) != (bucket[0].dtype, bucket[0].device)
        if is_other_kind or (bucket and size + item.nbytes > most_bytes):
            yield bucket
            bucket, size = [], 0
        bucket.append(item)
        size += item.nbytes
    if bucket:
        yield bucket
