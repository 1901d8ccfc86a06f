"""Reading a tensor that lives in a store: a checkpoint, a scratch file or, for a GPU, the host's memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lastuse.internals import DisableTorchFunction, no_modes, storage_id
from lastuse.memory import ahead, offloading, scratch
from lastuse.memory.offloaded import rows_of
from lastuse.memory.pins import Pinnable
from lastuse.memory.recipes import Geometry, Recipe, gathered
from lastuse.memory.records import unpinned_spans
from lastuse.memory.source import sources
from lastuse.memory.tensor import StoredTensor


def is_in_use() -> bool:
    """Whether any tensor is stored. Until one is, no call pays for looking."""
    return bool(sources) or scratch.is_in_use()


def ordinary(tensor: Tensor) -> Tensor:
    """Return the plain tensor behind a stored one that has been loaded, and any other as it is."""
    if type(tensor) is StoredTensor and tensor._source.recipe is None:
        return tensor.load()
    return tensor


def recipe_of(tensor: Tensor) -> Recipe | None:
    """Return the recipe of a tensor's storage, or None if that is in memory."""
    if type(tensor) is StoredTensor:
        source = tensor._source
        return source.recipe if source.loaded is None else recipe_of(source.loaded)
    recipe = scratch.recipe_of(tensor)
    return recipe if recipe is not None and recipe.dtype == tensor.dtype else None


def is_same_view(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are the very same elements, in memory or in a store."""
    with no_modes(), DisableTorchFunction():
        storages = [
            item._source if type(item) is StoredTensor else storage_id(item) for item in (first, second)
        ]
        return (
            storages[0] == storages[1]
            and first.dtype == second.dtype
            and Geometry.of(first) == Geometry.of(second)
        )


def pins_of(tensor: Tensor) -> Sequence[Pinnable]:
    """Return the objects whose pinning keeps a stored tensor in its device's memory."""
    if source := offloading.source_of(tensor):
        return (source,)
    return recipe.records if (recipe := recipe_of(tensor)) else ()


def is_encoded(tensor: Tensor) -> bool:
    """Whether it lives in a store from which it is decoded."""
    return (recipe := recipe_of(tensor)) is not None and recipe.encoded_size is not None


def is_in_scratch(tensor: Tensor) -> bool:
    """Whether it lives in a store that can be written."""
    return (recipe := recipe_of(tensor)) is not None and recipe.is_writable


def allocate_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Make a tensor of zeros like this one, in the store of its device."""
    return scratch.allocate_like(tensor, dtype) if tensor.is_cpu else offloading.zeros_like(tensor, dtype)


def copy_of(tensor: Tensor) -> Tensor:
    """Copy a tensor into the store of its device."""
    if (view := Geometry.of(tensor)).span != view.numel or not view.numel:
        return tensor.clone()  # it has gaps after all, or nothing to store
    return scratch.copy_of(tensor) if tensor.is_cpu else offloading.copy_of(tensor)


def fetch(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a stored view as a plain tensor that is not to be written. It is a copy only if it must be."""
    if source := offloading.source_of(weight):
        return source.fetch(Geometry.of(weight), must_copy=False)
    recipe = recipe_of(weight)
    if recipe is None or recipe.dtype != dtype:
        return read(weight, dtype)
    run = recipe.run_of(view := Geometry.of(weight))
    return read(weight, dtype) if run is None else run.window(view)


def announce(views: Iterable[Tensor]) -> None:
    """Say which views the running kernel is about to fetch, so that they can be read ahead."""
    if ahead.is_reading():
        stored = ((recipe, Geometry.of(view)) for view in views if (recipe := recipe_of(view)))
        ahead.announce(unpinned_spans(item for recipe, view in stored for item in recipe.ranges_of(view)))


def read(weight: Tensor, dtype: torch.dtype, decodes: bool = False) -> Tensor:
    """Copy a view into memory, as `dtype`. `decodes` matters only to the planner.

    The view may be in memory already, as after a reshape that had to copy.
    """
    if source := offloading.source_of(weight):
        return source.fetch(Geometry.of(weight), must_copy=True)
    recipe = recipe_of(weight)
    if recipe is None:
        return ordinary(weight).to(dtype, copy=True)
    return recipe.read(Geometry.of(weight), dtype)


def snapshot(tensor: Tensor) -> Tensor:
    """Copy a tensor: to a scratch file if it is in one, and else in memory."""
    return copy_of(ordinary(tensor)) if tensor.is_cpu and is_in_scratch(tensor) else tensor.clone()


def read_rows(weight: Tensor, indices: Tensor, dtype: torch.dtype, wraps: bool) -> Tensor:
    """Look up rows of a stored table. With `wraps`, an index may be negative.

    Each distinct row is read once, and by itself: touching a mapped byte brings in many pages.
    """
    if source := offloading.source_of(weight):
        return source.read_rows(Geometry.of(weight), indices, wraps)
    if not weight.is_cpu:
        return rows_of(ordinary(weight), indices, wraps)
    if recipe := recipe_of(weight):
        return recipe.read_rows(Geometry.of(weight), indices, dtype, wraps)
    return gathered(
        weight.shape, indices, dtype, wraps, lambda row, at: row.view(weight.shape[1:]).copy_(weight[at])
    )
