"""The storage behind a stored tensor."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lastuse.memory import scratch
from lastuse.memory.ledger import HOST_LEDGER
from lastuse.memory.recipes import Geometry, Recipe

_lock = threading.RLock()
sources: weakref.WeakSet[StoredSource] = weakref.WeakSet()  # all that exist


class StoredSource:
    """The storage of a stored tensor and of its views: a recipe until it is loaded, and a tensor after."""

    def __init__(self, recipe: Recipe | None, dtype: torch.dtype, loaded: Tensor | None = None) -> None:
        self.recipe, self.dtype, self.loaded = recipe, dtype, loaded
        self.device = torch.device("cpu") if loaded is None else loaded.device
        self.tensors: weakref.WeakValueDictionary[int, Tensor] | None = None  # its own, if they are counted
        sources.add(self)

    @property
    def has_one_tensor(self) -> bool:
        """Whether it is known that only one tensor can reach its elements."""
        return self.tensors is not None and len(self.tensors) == 1

    def give_to(self, tensor: Any) -> None:
        """Make it the source of a stored tensor."""
        tensor._source = self
        if self.tensors is not None:
            self.tensors[id(tensor)] = tensor

    def load(self, in_scratch: bool | None = None) -> Tensor:
        """Give it storage of its own: by default a scratch file, if the limit leaves little room."""
        with loading():
            if self.recipe is not None:
                self.loaded, self.recipe = _loaded(self.recipe, self.dtype, in_scratch), None
        assert self.loaded is not None
        return self.loaded

    def make_writable(self) -> Tensor:
        """Give it a place in its device's store where it can be written, as a checkpoint cannot."""
        return self.load(in_scratch=True)

    def read(self, view: Geometry) -> Tensor:
        """An ordinary tensor with a view's values, not to be written."""
        if self.recipe is None:
            return view_of(self.load(), view)
        if 0 not in view.strides:
            return self._copy(view)
        pairs = zip(view.shape, view.strides, strict=True)  # expanded, so each element is read once
        sizes = tuple(size if stride else min(size, 1) for size, stride in pairs)
        return self._copy(view._replace(shape=sizes)).expand(view.shape)

    def _copy(self, view: Geometry) -> Tensor:
        assert self.recipe is not None
        self.recipe.check_unchanged()
        return self.recipe.read(view, self.dtype)

    @contextmanager
    def writing(self, view: Geometry) -> Iterator[Tensor]:
        """Give an ordinary tensor through which the view is written, inside a block."""
        yield view_of(self.load(), view)


@contextmanager
def loading() -> Iterator[None]:
    """Take the lock on sources, and leave the caller's autograd modes, which new storage outlives."""
    with _lock, torch.inference_mode(False), torch.no_grad():
        yield


def view_of(storage: Tensor, view: Geometry) -> Tensor:
    """Return a view of a plain tensor's storage."""
    return storage.as_strided(view.shape, view.strides, view.offset)


def _loaded(recipe: Recipe, dtype: torch.dtype, in_scratch: bool | None) -> Tensor:
    recipe.check_unchanged()
    if in_scratch is None:
        length = recipe.count * dtype.itemsize
        in_scratch = length >= scratch.LEAST_BYTES and HOST_LEDGER.is_short_of(length)
    if not in_scratch:
        return recipe.read(Geometry.run(0, recipe.count), dtype)
    made, step = scratch.allocate(recipe.count, dtype), scratch.CHUNK_BYTES // dtype.itemsize
    for start in range(0, recipe.count, step):
        chunk = recipe.read(Geometry.run(start, min(step, recipe.count - start)), dtype)
        scratch.write(made, start * dtype.itemsize, chunk)
    return made
