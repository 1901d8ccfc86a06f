"""Tensors in scratch files: those that do not fit in memory and may be written.

Such a tensor is an ordinary one, whose storage is a shared mapping of its file. Its pages can be dropped from
the process at any moment, and nothing is lost. It was put there by this module or by the net.
"""

from __future__ import annotations

import mmap
import os
import sys
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from lastuse.memory import net, page_cache, scratch_files
from lastuse.memory.direct import in_pages
from lastuse.memory.encodings import Encoding
from lastuse.memory.mappings import bytes_of
from lastuse.memory.recipes import Recipe
from lastuse.memory.records import Record
from lastuse.memory.scratch_files import ScratchFile

LEAST_BYTES = 64 << 10  # a smaller storage stays in memory
CHUNK_BYTES = 2 << 20  # what is copied between two drops of pages

_lock = threading.RLock()
_recipes: dict[int, Recipe] = {}  # of one record each, by the address of its mapping
_reserved: defaultdict[int, list[ScratchFile]] = defaultdict(list)  # new files, by their length
_copies: list[tuple[ScratchFile, ScratchFile]] = []  # during a fork without the net: a file, and the child's


def reserve(lengths: Iterable[int]) -> None:
    """Take the disk now for tensors that are still to come, so that no step fails halfway."""
    with _lock:
        counts = Counter(map(in_pages, lengths))
        lacking = [length for length, count in counts.items() for _ in range(count - len(_reserved[length]))]
        if lacking:
            scratch_files.check_disk(sum(lacking))
        for length, file in [(length, ScratchFile.create(length)) for length in lacking]:
            _reserved[length].append(file)
        if lacking:
            page_cache.check_room()


def cancel_reservations() -> None:
    """Give back the disk that `reserve` took."""
    _reserved.clear()


def allocate(count: int, dtype: torch.dtype) -> Tensor:
    """Make a vector of `count` zeros, at least one, in a scratch file."""
    length = count * dtype.itemsize
    with _lock:
        files = _reserved.get(in_pages(length))
        file = files.pop() if files else ScratchFile.create(in_pages(length))
        pages = file.map(length)
        _enter(Record(file, 0, Encoding.plain(dtype), count), pages, file.address)
    return torch.from_numpy(pages).view(dtype)


def allocate_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Make zeros in a scratch file, laid out as `torch.zeros_like` would."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return allocate(tensor.numel(), dtype or tensor.dtype).as_strided(tensor.shape, strides).detach()


def copy_of(tensor: Tensor) -> Tensor:
    """Copy a tensor without gaps to a scratch file."""
    made, step = allocate_like(tensor), CHUNK_BYTES // tensor.element_size()
    for number, chunk in enumerate(tensor.detach().as_strided((tensor.numel(),), (1,)).split(step)):
        write(made, number * CHUNK_BYTES, chunk)
        put_away(tensor)
    return made


def write(new: Tensor, start: int, data: Tensor) -> None:
    """Put a contiguous tensor at a byte of a storage that `allocate` gave, without touching its pages."""
    _recipes[new.untyped_storage().data_ptr()].records[0].store.write(start, bytes_of(data))


def evict(addresses: Collection[int], among: bool = True, wanted_bytes: int = net.EVERYTHING) -> None:
    """Call `net.evict`. Too little disk is an error, after which every tensor still has its values."""
    scratch_files.check_disk(wanted_bytes := min(wanted_bytes, net.movable_bytes(addresses, among)))
    if net.evict(addresses, among, wanted_bytes) < wanted_bytes and net.movable_bytes(addresses, among):
        raise scratch_files.unusable("a tensor could not be written there")


def is_in_use() -> bool:
    """Whether any tensor may be in a scratch file."""
    return bool(_recipes) or net.has_files()


def is_plain(tensor: Tensor) -> bool:
    """Whether torch's kernels use the memory of such a tensor, as with bitsandbytes' parameters too."""
    if (cls := type(tensor)) in (Tensor, torch.nn.Parameter):
        return True
    if not issubclass(cls, torch.nn.Parameter) or issubclass(cls, torch.nn.UninitializedParameter):
        return False
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__


def recipe_of(tensor: Tensor) -> Recipe | None:
    """Return the recipe of an ordinary tensor's storage, if that is in a scratch file."""
    if not is_plain(tensor) or not is_in_use() or not tensor.is_cpu or tensor.layout != torch.strided:
        return None
    storage = tensor.untyped_storage()
    if (address := storage.data_ptr()) % mmap.PAGESIZE:
        return None
    if (known := _recipes.get(address)) and _file_of(known).is_mapped():
        return known
    if (file := ScratchFile.of_net(storage)) is None:
        return None
    count = storage.nbytes() // tensor.element_size()
    return _enter(Record(file, 0, Encoding.plain(tensor.dtype), count), storage, address)


def put_away(*tensors: Any) -> None:
    """Drop the pages of tensors that have just been used, unless they are pinned or in no file."""
    _drop_pages(filter(None, map(recipe_of, tensors)))


def put_all_away() -> None:
    """Drop the pages of all scratch files that are not pinned."""
    _drop_pages(_recipes.copy().values())


def _drop_pages(recipes: Iterable[Recipe]) -> None:
    for recipe in recipes:
        if not recipe.records[0].is_pinned:
            _file_of(recipe).drop_pages()


def _file_of(recipe: Recipe) -> ScratchFile:
    file = recipe.records[0].store
    assert isinstance(file, ScratchFile)
    return file


def _enter(record: Record, holder: object, address: int) -> Recipe:
    """It is known for as long as the `holder` of its memory lives."""
    recipe = _recipes[address] = Recipe.whole(record)
    weakref.finalize(holder, _forget, address, recipe).atexit = False
    return recipe


def _forget(address: int, recipe: Recipe) -> None:
    recipe.records[0].pinned = None
    if _recipes.get(address) is recipe:
        del _recipes[address]


def _before_fork() -> None:
    """The net gives each process its own values at no cost until one writes. Without it, they are copied."""
    _lock.acquire()
    scratch_files.writing.acquire()
    if not net.is_loaded():
        for file in map(_file_of, _recipes.copy().values()):
            _copies.append((file, file.copy()))


def _after_fork_in_parent() -> None:
    _copies.clear()
    scratch_files.writing.release()
    _lock.release()


def _after_fork_in_child() -> None:
    """To the child, what was in scratch files is ordinary memory, which its own limit may move again."""
    global _lock
    _lock, copies = threading.RLock(), dict(_copies)
    scratch_files.writing = threading.Lock()
    for address, recipe in _recipes.copy().items():
        _file_of(recipe).leave_to_parent(copies.get(_file_of(recipe)))
        _forget(address, recipe)
    _copies.clear()
    _reserved.clear()


if sys.platform == "linux":
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
