"""The storage of a GPU's tensor that waits on the host: in a checkpoint, or in the host's memory.

Each use uploads what it needs, and each write is downloaded again, so the host's copy is always the true one.
Where there is room a second copy is *pinned* on the device, which saves the uploads. An encoded weight
crosses, and is pinned, as its blocks.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lastuse.memory import decoding, host, link
from lastuse.memory.ledger import ledger_of
from lastuse.memory.recipes import Geometry, Recipe
from lastuse.memory.records import Record
from lastuse.memory.source import StoredSource, loading, view_of


class OffloadedSource(StoredSource):
    """The source of a GPU's tensor that waits on the host.

    `on_host` is the vector behind the recipe. A source that is still in a checkpoint has none.
    """

    def __init__(self, recipe: Recipe, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(recipe, dtype)
        self.device = device
        self.on_host: Tensor | None = None
        self._on_device: Tensor | None = None
        self._blocks: dict[Record, Tensor] = {}  # the pin of one that is encoded

    @staticmethod
    def holding(vector: Tensor, device: torch.device) -> OffloadedSource:
        """Make a source whose elements are a vector of the host's."""
        made = OffloadedSource(_recipe_of(vector), vector.dtype, device)
        made.on_host = vector
        return made

    @property
    def is_encoded(self) -> bool:
        """Whether the device decodes it."""
        return self.recipe is not None and decoding.can_decode(self.recipe)

    @property
    def pin_bytes(self) -> int:
        if self.recipe is None:
            return 0
        if self.is_encoded:
            return sum(record.nbytes for record in self.recipe.records)
        return self.recipe.count * self.dtype.itemsize

    @property
    def is_pinned(self) -> bool:
        return self._on_device is not None or bool(self._blocks)

    @property
    def _whole(self) -> Geometry:
        assert self.recipe is not None
        return Geometry.run(0, self.recipe.count)

    def load(self, in_scratch: bool | None = None) -> Tensor:
        """Move the elements onto the device, for good."""
        with loading():
            if self.recipe is not None:
                self.loaded = self.read(self._whole)
                self.unpin()
                self.recipe = self.on_host = None
        assert self.loaded is not None
        return self.loaded

    def make_writable(self) -> Tensor:
        """Return the host's vector. A checkpoint is never written, so its values first move there."""
        with loading():
            if self.on_host is None:
                vector = self.read_on_host(self._whole)
                self.on_host, self.recipe, self._blocks = vector, _recipe_of(vector), {}
        return self.on_host

    def read(self, view: Geometry) -> Tensor:
        if (whole := self._on_device) is not None:
            return view_of(whole, view)
        return super().read(view)

    def _copy(self, view: Geometry) -> Tensor:
        recipe, ordered = self._settled(view), view.permuted(view.order).merged()
        made = torch.empty_permuted(view.shape, view.order, dtype=self.dtype, device=self.device)
        if self.is_encoded:
            decoding.decode_into(made.permute(view.order).view(-1), recipe, ordered, self._blocks)
            return made

        def fill(start: int, chunk: Tensor) -> None:
            for box, part in _boxes(ordered, start, chunk):
                recipe.read_into(part, box)

        filler = link.in_threads(fill) if self.on_host is None else fill
        link.link_to(self.device).upload(made.permute(view.order).view(-1), recipe.dtype, filler)
        return made

    def fetch(self, view: Geometry, must_copy: bool) -> Tensor:
        """Return a view's elements on the device, without gaps."""
        if self._on_device is None:
            return self.read(view)
        found = view_of(self._on_device, view)
        if not must_copy and view.span == view.numel:
            return found
        return torch.empty_permuted(view.shape, view.order, dtype=self.dtype, device=self.device).copy_(found)

    def read_rows(self, view: Geometry, indices: Tensor, wraps: bool) -> Tensor:
        """Look up rows of a table. Unless it is pinned the host gathers them, and waits for the indices."""
        if self._on_device is not None:
            return rows_of(view_of(self._on_device, view), indices, wraps)
        recipe = self._settled(view)
        if (run := recipe.run_of(view)) is not None and recipe.encoded_size is None:
            rows = rows_of(run.window(view), indices.cpu(), wraps).contiguous()
        else:
            rows = recipe.read_rows(view, indices.cpu(), recipe.dtype, wraps)
        return link.sent(rows.view(-1), self.dtype, self.device).view(rows.shape)

    def read_on_host(self, view: Geometry) -> Tensor:
        """Copy a view into the host's memory."""
        return self._settled(view).read(view, self.dtype)

    def shared_on_host(self) -> Tensor:
        """Hand out the host's vector itself. Its holder may write it, so the pin on the device goes."""
        self.unpin()
        self.tensors = None
        self._settled(self._whole)
        return self.make_writable()

    @contextmanager
    def writing(self, view: Geometry) -> Iterator[Tensor]:
        if self.recipe is None:
            yield view_of(self.load(), view)
            return
        self.make_writable()
        value = self.read(view)
        try:
            yield value
        finally:
            if tuple(value.shape) == view.shape:
                self.write(view, value)

    def write(self, view: Geometry, value: Tensor) -> None:
        """Start to download a value into a view of the host's copy. A pin is not changed."""
        vector, ordered = self.make_writable(), view.permuted(view.order).merged()

        def take(start: int, chunk: Tensor) -> None:
            for box, part in _boxes(ordered, start, chunk):
                view_of(vector, box).copy_(part.view(box.shape))

        flat = value.detach().permute(view.order).reshape(-1)
        link.link_to(self.device).download(flat, self._place(view), take)

    def pin(self) -> None:
        with loading():
            if self.is_pinned or self.recipe is None:
                return
            if self.is_encoded:
                records = self._settled(self._whole).records
                self._blocks = {
                    item: decoding.uploaded(item, 0, item.nbytes, self.device) for item in records
                }
            else:
                self._on_device = self.read(self._whole)

    def unpin(self) -> None:
        self._on_device, self._blocks = None, {}
        ledger_of(self.device).pins.note_change()

    def _place(self, view: Geometry) -> link.Place:
        return link.Place(self.recipe, view.offset, view.offset + view.span)

    def _settled(self, view: Geometry) -> Recipe:
        """The recipe, once all that was written to the view has arrived."""
        assert self.recipe is not None
        self.recipe.check_unchanged()
        link.settle(self.device, self._place(view))
        return self.recipe


def rows_of(table: Tensor, indices: Tensor, wraps: bool) -> Tensor:
    """Look up rows of a plain table. With `wraps`, an index may be negative."""
    if wraps:
        return table[indices]
    return table.index_select(0, indices.reshape(-1)).view(*indices.shape, *table.shape[1:])


def _recipe_of(vector: Tensor) -> Recipe:
    return Recipe.whole(host.record_of(vector))


def _boxes(ordered: Geometry, start: int, chunk: Tensor) -> Iterator[tuple[Geometry, Tensor]]:
    """The boxes that a view's elements from `start` on fill, each with its part of the chunk."""
    position = 0
    for box in ordered.between(start, start + len(chunk)):
        yield box, chunk[position : position + box.numel]
        position += box.numel
