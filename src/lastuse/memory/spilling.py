"""Move tensors from memory to a scratch file, or from a GPU to the host, in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lastuse.internals import storage_holders, storage_id, version_of
from lastuse.memory import net, offloading, pages, scratch
from lastuse.memory.recipes import Geometry
from lastuse.memory.tensor import StoredTensor


class Shared(NamedTuple):
    """All the tensors that have one storage. If the net made that, it `moves_in_place`, whoever holds it."""

    tensors: list[Tensor]
    nbytes: int
    moves_in_place: bool = False


def movable(tensors: Iterable[Tensor]) -> list[Shared]:
    """Group the tensors by storage, and return the groups that can move.

    A storage that the net did not make must stay if a further tensor or array has it too, or the two would
    part.
    """
    groups: dict[int, dict[int, Tensor]] = {}
    for tensor in _in_memory(tensors):
        groups.setdefault(storage_id(tensor), {})[id(tensor)] = tensor
    found = []
    for address, group in groups.items():
        first, *_ = members = list(group.values())
        storage = first.untyped_storage()
        is_alone = storage_holders(address) == len(members) + 1  # and `storage` itself
        is_uniform = all(item.dtype == first.dtype for item in members)
        can_move = not storage.is_shared() if first.is_cpu else all(map(offloading.can_move, members))
        if storage.nbytes() < scratch.LEAST_BYTES:
            continue
        if first.is_cpu and net.movable_bytes([storage.data_ptr()]):
            found.append(Shared(members, storage.nbytes(), moves_in_place=True))
        elif is_alone and is_uniform and can_move:
            found.append(Shared(members, storage.nbytes()))
    return found


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    """Add up the distinct storages of those that are on the host."""
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in _plain(tensors)})


def addresses(tensors: Iterable[Tensor]) -> set[int]:
    """Where the storages of those on the host begin."""
    return {tensor.untyped_storage().data_ptr() for tensor in _plain(tensors)}


def absent_bytes(tensors: Iterable[Tensor]) -> int:
    """What reading these tensors would add to the resident set for good, as a file that is mapped does."""
    spans = {
        (tensor.data_ptr(), Geometry.of(tensor).span * tensor.element_size())
        for tensor in _in_memory(tensors)
        if tensor.is_cpu
    }
    return sum(pages.absent_bytes(*span) for span in spans)


def _plain(tensors: Iterable[Tensor], device_type: str = "cpu") -> Iterator[Tensor]:
    for given in tensors:
        tensor = given._source.loaded if type(given) is StoredTensor else given
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) or (
            device_type == "cpu"
            and tensor is not None
            and scratch.is_plain(tensor)  # leaving a GPU, it would lose its class
        )
        if (
            tensor is not None
            and is_plain
            and tensor.device.type == device_type
            and tensor.layout == torch.strided
        ):
            yield tensor


def _in_memory(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    given = list(tensors)
    on_gpu = _plain((item for item in given if type(item) is not StoredTensor), "cuda")
    for tensor in (*_plain(given), *on_gpu):
        if tensor.numel() and not tensor.is_quantized and scratch.recipe_of(tensor) is None:
            yield tensor


def is_in_host_memory(tensor: Tensor) -> bool:
    """Whether a tensor is on the CPU, and in no store."""
    return tensor.is_cpu and any(True for _ in _in_memory([tensor]))


def spill(groups: Sequence[Shared], may_swap: Callable[[], bool] = lambda: True) -> bool:
    """Move these groups to the store, and return whether any has moved.

    A tensor gets another storage only if `may_swap` says so at that moment.
    """
    in_place = [group.tensors[0] for group in groups if group.moves_in_place]
    if in_place:
        scratch.evict(addresses(in_place))
    others, has_moved = [group for group in groups if not group.moves_in_place], bool(in_place)
    scratch.reserve(group.nbytes for group in others if group.tensors[0].is_cpu)
    for group in others:
        if group.tensors[0].is_cpu:
            has_moved |= _spill(group, may_swap)
        elif may_swap():
            offloading.move(group.tensors)
            has_moved = True
    return has_moved


def _versions(group: Shared) -> list[int]:
    return list(map(version_of, group.tensors))


def _spill(group: Shared, may_swap: Callable[[], bool]) -> bool:
    versions = _versions(group)
    first = group.tensors[0]
    with torch.inference_mode(first.is_inference()):
        new = scratch.allocate(group.nbytes // first.element_size(), first.dtype)
        old = torch.empty(0, dtype=torch.uint8, device="cpu").set_(first.untyped_storage())[: new.nbytes]
        for start in range(0, len(old), scratch.CHUNK_BYTES):
            scratch.write(new, start, old[start : start + scratch.CHUNK_BYTES])
            # Part of a mapped file stays mapped for its neighbours. Reading maps the pages around it too.
            touched = old[max(start - scratch.CHUNK_BYTES, 0) : start + scratch.CHUNK_BYTES]
            pages.drop_if_unwritten(touched.data_ptr(), len(touched))
        if not may_swap() or _versions(group) != versions:
            return False
        for tensor in group.tensors:
            view = Geometry.of(tensor)
            tensor.data = new.as_strided(view.shape, view.strides, view.offset)
    return True
