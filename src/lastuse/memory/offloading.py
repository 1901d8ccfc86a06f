"""Move a GPU's tensors to the host, in place, and work on those that are there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from lastuse.internals import IS_PARAMETER, is_only_holder, swap_bodies
from lastuse.memory.offloaded import OffloadedSource
from lastuse.memory.recipes import Geometry
from lastuse.memory.source import view_of
from lastuse.memory.tensor import StoredTensor


def source_of(tensor: Any) -> OffloadedSource | None:
    """Return the source of a GPU's tensor that waits on the host, and None for anything else."""
    source = tensor._source if type(tensor) is StoredTensor else None
    return source if isinstance(source, OffloadedSource) and source.recipe is not None else None


def is_on_host(tensor: Any) -> bool:
    """Whether it is a GPU's tensor in the host's memory, where it can be written."""
    return (source := source_of(tensor)) is not None and source.on_host is not None


def zeros_like(tensor: Tensor, dtype: torch.dtype | None = None) -> StoredTensor:
    """Make a GPU's tensor of zeros that waits on the host."""
    with torch.inference_mode(False):
        vector = torch.zeros(tensor.numel(), dtype=dtype or tensor.dtype, device="cpu")
    strides = torch.empty_like(tensor, device="meta").stride()
    return StoredTensor(
        OffloadedSource.holding(vector, tensor.device), Geometry(0, tuple(tensor.shape), strides)
    )


def copy_of(tensor: Tensor) -> StoredTensor:
    """Copy a GPU's tensor to one that waits on the host."""
    made = zeros_like(tensor)
    source = source_of(made)
    assert source is not None
    source.write(Geometry.of(made), tensor)
    return made


def copy_with_room(tensor: Tensor, view: Geometry, count: int) -> StoredTensor:
    """Return a copy on the host, as a view of `count` elements whose tensors are counted."""
    with torch.inference_mode(False):
        vector = torch.empty(count, dtype=tensor.dtype, device="cpu")
    source = OffloadedSource.holding(vector, tensor.device)
    source.tensors = WeakValueDictionary()
    if old := source_of(tensor):
        view_of(vector, view).copy_(old.read_on_host(Geometry.of(tensor)))
    else:
        source.write(view, tensor)
    return StoredTensor(source, view)


def copy_from_host(tensor: Tensor, like: Tensor) -> StoredTensor:
    """A GPU's tensor with the dtype and strides of `like`, made without crossing to the GPU."""
    made = zeros_like(like)
    with torch.no_grad():
        view_of(made._source.make_writable(), Geometry.of(made)).copy_(tensor)
    return made


def can_move(tensor: Tensor) -> bool:
    """Whether `move` may give it a new body. A holder in C++, or a hook, would not follow."""
    return tensor.is_leaf and is_only_holder(tensor)


def move(tensors: Sequence[Tensor]) -> None:
    """Move all the tensors of one storage from a GPU to the host. Each stays the object that it was."""
    first = tensors[0]
    with torch.inference_mode(False), torch.no_grad():
        whole = torch.empty(0, dtype=first.dtype, device=first.device).set_(first.untyped_storage())
        source = copy_of(whole)._source
    for tensor in tensors:
        gradient = tensor.grad
        with torch.inference_mode(tensor.is_inference()):
            new = StoredTensor(source, Geometry.of(tensor)).requires_grad_(tensor.requires_grad)
        vars(tensor).update(vars(new) | {IS_PARAMETER: isinstance(tensor, nn.Parameter)})
        swap_bodies(tensor, new)
        if gradient is not None:
            tensor.grad = (
                copy_of(gradient) if type(gradient) is Tensor and not gradient.is_sparse else gradient
            )


@contextmanager
def on_device(items: Sequence[Any]) -> Iterator[list[Any]]:
    """Give plain tensors in place of those that wait on the host, and write them back after the block."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(source.writing(Geometry.of(item))) if (source := source_of(item)) else item
            for item in items
        ]
