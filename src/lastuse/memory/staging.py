"""Working on tensors that may be in scratch files, a few parts at a time.

With the page cache a part is its file's own mapping, whose pages go once it has been used. Without, it is a
copy: the next is read and the last is written back while the caller works on this one.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lastuse.memory import ahead, direct, page_cache, scratch
from lastuse.memory.direct import Pages, Span
from lastuse.memory.mappings import bytes_of, libc
from lastuse.memory.recipes import Geometry
from lastuse.memory.workers import Workers

_POPULATE_WRITE = 23  # Linux before 5.14 refuses it, which does no harm


def staged(turns: Iterable[Sequence[Tensor]], read_only: int = 0) -> Iterator[Sequence[Tensor]]:
    """For each turn, ordinary tensors that stand for its own until the next turn.

    All but the first `read_only` of each turn may be written, and no two of those lie among each other. What
    was written is in the files once the loop has ended.
    """
    if page_cache.is_used() or not scratch.is_in_use():
        for tensors in turns:
            map_for_writing(*tensors[read_only:])
            yield tensors
            scratch.put_away(*tensors)
        return
    with Workers(2) as workers:
        yield from _TurnCopies(workers, read_only).run(turns)


def fill(place: Tensor, values: Tensor) -> None:
    """Copy a vector to one of its size and dtype, which may be part of a scratch file."""
    if (span := None if page_cache.is_used() else _span_of(place)) is None:
        map_for_writing(place)
        place.copy_(values)
    else:
        span.store.write(span.offset, bytes_of(values.contiguous()))


def map_for_writing(*tensors: object) -> None:
    """Map the pages of those that are in a file, all at once. A fault for each takes four times as long."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and scratch.recipe_of(tensor) is not None and tensor.numel():
            start, skipped = tensor.data_ptr(), tensor.data_ptr() % mmap.PAGESIZE
            if (view := Geometry.of(tensor)).span == view.numel:
                libc().madvise(start - skipped, skipped + tensor.nbytes, _POPULATE_WRITE)


class _Turn(NamedTuple):
    """Tensors, with the span of each that is in a file. Those are read into `pages`, one after another."""

    tensors: Sequence[Tensor]
    spans: list[Span | None]
    pages: Pages | None
    copies: Future[list[Pages | None]]


class _TurnCopies:
    """The copies of three turns: one that is read, one that is worked on, and one that is written."""

    def __init__(self, workers: Workers, read_only: int) -> None:
        self._workers, self._read_only = workers, read_only
        self._behind: tuple[_Turn, Future[None]] | None = None
        self._spare: Pages | None = None

    def run(self, turns: Iterable[Sequence[Tensor]]) -> Iterator[Sequence[Tensor]]:
        started = map(self._start, turns)
        coming = next(started, None)
        while coming is not None:
            turn, coming = coming, next(started, None)
            yield list(map(_stand_in, turn.tensors, turn.copies.result()))
            self._finish_writing()
            self._write_behind(turn)
        self._finish_writing()

    def _start(self, tensors: Sequence[Tensor]) -> _Turn:
        spans, pages, self._spare = list(map(_span_of, tensors)), self._spare, None
        length = sum(direct.in_pages(span.length) + mmap.PAGESIZE for span in spans if span)
        if length > (0 if pages is None else len(pages)):
            pages = direct.new_pages(length)
        return _Turn(tensors, spans, pages, self._workers.submit(partial(_read, spans, pages)))

    def _write_behind(self, turn: _Turn) -> None:
        parts = list(zip(turn.tensors, turn.spans, turn.copies.result(), strict=True))[self._read_only :]
        written = [(span, copy) for _, span, copy in parts if span and copy is not None]
        for span, _ in written:
            ahead.forget(span.store)
        torch.autograd.graph.increment_version([tensor for tensor, span, _ in parts if span])
        self._behind = turn, self._workers.submit(partial(_write, written))

    def _finish_writing(self) -> None:
        if self._behind is not None:
            (turn, written), self._behind = self._behind, None
            written.result()
            self._spare = turn.pages


def _read(spans: list[Span | None], pages: Pages | None) -> list[Pages | None]:
    starts = accumulate((span.page_bytes if span else 0 for span in spans), initial=0)
    return [
        None if span is None or pages is None else direct.read(span, pages[start:])
        for span, start in zip(spans, starts, strict=False)
    ]


def _write(copies: list[tuple[Span, Pages]]) -> None:
    for span, copy in copies:
        span.store.write(span.offset, copy.data)


def _span_of(tensor: Tensor) -> Span | None:
    """From its first element to its last, if it is in a scratch file that is not pinned."""
    recipe = scratch.recipe_of(tensor)
    if recipe is None or recipe.records[0].is_pinned or not tensor.numel():
        return None
    view, size = Geometry.of(tensor), tensor.element_size()
    return Span(recipe.records[0].store, view.offset * size, view.span * size)


def _stand_in(tensor: Tensor, copy: Pages | None) -> Tensor:
    if copy is None:
        return tensor
    return torch.from_numpy(copy).view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).detach()
