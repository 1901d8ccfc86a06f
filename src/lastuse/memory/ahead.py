"""Direct reads that run ahead of a call's kernels.

A call says which spans it will read, in their order. Threads read them into one buffer, as far ahead
as that has room. A store's windows are then parts of it, which come free as those die. Whatever was not
foreseen is read when it is asked for, so a wrong forecast costs time and changes no result.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from lastuse.memory import direct
from lastuse.memory.direct import Pages, Span
from lastuse.memory.store import Store
from lastuse.memory.workers import Workers

# Fewer than the buffer has windows, so that a read is waiting when a disk finishes the others all at once.
_THREADS = 3
_MOST_PIECES = 24
_LEAST_BUFFER_BYTES = 1 << 20
_STRAY_BYTES = 64 << 10  # a smaller read, as of a table's row, does not say where the call has come to


class _Buffer:
    """Memory that is given out again and again, each time from the first gap that is large enough."""

    def __init__(self, length: int) -> None:
        self._memory = direct.new_pages(length).data
        self._taken: dict[range, weakref.ref[Pages]] = {}

    def take(self, length: int) -> Pages | None:
        """They are in use while the array or a view of it lives. None if there is no room."""
        self._taken = {place: pages for place, pages in self._taken.items() if pages() is not None}
        places = sorted(self._taken, key=lambda place: place.start)
        ends, starts = [0, *(place.stop for place in places)], [place.start for place in places]
        gaps = [
            first
            for first, stop in zip(ends, [*starts, len(self._memory)], strict=True)
            if stop - first >= length
        ]
        if not gaps:
            return None
        pages = np.frombuffer(self._memory, np.uint8, length, start := gaps[0])
        self._taken[range(start, start + length)] = weakref.ref(pages)
        return pages


class _Piece(NamedTuple):
    """A span that is being read, or has been."""

    span: Span
    data: Future[Pages]


class _Forecast:
    """Spans in the order of their use. Those that have been started take up to `most_bytes` of the buffer."""

    def __init__(self, spans: Iterable[Span], most_bytes: int, buffer: _Buffer, workers: Workers) -> None:
        self._spans = [part for span in spans for part in span.cut(most_bytes * 2 // 5)]
        self._most_bytes, self._buffer, self._workers = most_bytes, buffer, workers
        self._started: deque[_Piece] = deque()
        self._next = 0  # the position of the first that has not been started

    def go_on(self) -> None:
        """Start as many as there is room for."""
        room = self._most_bytes - sum(piece.span.length for piece in self._started)
        while self._next < len(self._spans) and len(self._started) < _MOST_PIECES:
            span = self._spans[self._next]
            if span.length > room or (pages := self._buffer.take(span.page_bytes)) is None:
                return
            self._started.append(_Piece(span, self._workers.submit(partial(direct.read, span, pages))))
            self._next, room = self._next + 1, room - span.length

    def piece_for(self, wanted: Span) -> _Piece | None:
        """The one with its first byte. Earlier ones are given up, and so is one that it reads to the end."""
        for passed, piece in enumerate(self._started):
            if piece.span.store is wanted.store and piece.span.offset <= wanted.offset < piece.span.end:
                self.give_up([self._started.popleft() for _ in range(passed)])
                if piece.span.end <= wanted.end:
                    self._started.popleft()
                return piece
        return None

    def skip_to(self, wanted: Span) -> _Piece | None:
        """Go on from a span that starts with it, as after a loop with fewer trips than were planned for."""
        positions = self._positions.get((wanted.store, wanted.offset))
        if not positions or wanted.length < min(self._spans[positions[0]].length, _STRAY_BYTES):
            return None
        self.forget()
        self._next = next((at for at in positions if at >= self._next), positions[-1])
        self.go_on()
        return self.piece_for(wanted)

    @cached_property
    def _positions(self) -> dict[tuple[Store, int], list[int]]:
        positions = defaultdict(list)
        for position, span in enumerate(self._spans):
            positions[span.store, span.offset].append(position)
        return positions

    def forget(self, store: Store | None = None) -> None:
        """Give up what has been read of a store, or of all."""
        pieces = [piece for piece in self._started if store in (None, piece.span.store)]
        self._started = deque(piece for piece in self._started if piece not in pieces)
        self.give_up(pieces)

    @staticmethod
    def give_up(pieces: list[_Piece]) -> None:
        if running := [piece.data for piece in pieces if not piece.data.cancel()]:
            wait(running)


class _Reader:
    """The forecasts of one call: the plan's, and before it that of the kernel that is running."""

    def __init__(self, spans: Iterable[Span], buffer_bytes: int, kept_bytes: int, workers: Workers) -> None:
        self._forecast = partial(_Forecast, buffer=_Buffer(buffer_bytes), workers=workers)
        self._buffer_bytes = buffer_bytes
        self._planned, self._announced = (
            self._forecast(spans, buffer_bytes - kept_bytes),
            self._forecast((), 0),
        )
        self._planned.go_on()

    def announce(self, spans: Iterable[Span]) -> None:
        self._announced.forget()
        self._announced = self._forecast(spans, self._buffer_bytes)
        self._announced.go_on()

    def start_of(self, wanted: Span) -> Pages | None:
        """Its bytes, as far as they have been read ahead in one piece."""
        self._go_on()
        piece = self._announced.piece_for(wanted) or self._planned.piece_for(wanted)
        if (piece := piece or self._announced.skip_to(wanted) or self._planned.skip_to(wanted)) is None:
            return None
        return piece.data.result()[wanted.offset - piece.span.offset :][: wanted.length]

    def forget(self, store: Store | None = None) -> None:
        self._announced.forget(store)
        self._planned.forget(store)

    def _go_on(self) -> None:
        self._announced.go_on()
        self._planned.go_on()


class _Current(threading.local):
    """The reader of this thread's innermost call."""

    reader: _Reader | None = None


_current = _Current()


@contextmanager
def reading_ahead(spans: Iterable[Span], buffer_bytes: int, announces: bool) -> Iterator[None]:
    """Read `spans` ahead for this thread. Half the buffer is kept for a call that `announces` others."""
    if buffer_bytes < _LEAST_BUFFER_BYTES:
        yield
        return
    outer, buffer_bytes = _current.reader, buffer_bytes - buffer_bytes % _LEAST_BUFFER_BYTES
    with Workers(_THREADS) as workers:
        reader = _Reader(spans, buffer_bytes, buffer_bytes // 2 if announces else 0, workers)
        try:
            _current.reader = reader
            yield
        finally:
            _current.reader = outer
            reader.forget()


def is_reading() -> bool:
    """Whether this thread's call reads ahead."""
    return _current.reader is not None


def announce(spans: Iterable[Span]) -> None:
    """Say what the running kernel is about to read, where only its data decides that."""
    if reader := _current.reader:
        reader.announce(spans)


def forget(store: Store) -> None:
    """Discard what has been read ahead of a store, which is about to be written."""
    if reader := _current.reader:
        reader.forget(store)


def window(span: Span) -> Pages:
    """A span's bytes, in the buffer if they have been read there in one piece."""
    if (start := _start_of(span)) is None:
        return direct.read(span)
    if len(start) == span.length:
        return start
    made, done = span.within(direct.new_pages(span.page_bytes)), len(start)
    made[:done] = start
    del start
    read_into(made[done:].data, span.store, span.offset + done)
    return made


def read_into(room: memoryview, store: Store, offset: int) -> None:
    """Fill any memory from a store that is read directly."""
    rest, pages = np.frombuffer(room, np.uint8), None
    while len(rest):
        if (data := _start_of(Span(store, offset, len(rest)))) is None:
            span = Span(store, offset, len(rest))
            span = span._replace(length=min(span.length, direct.STEP_BYTES - span.skipped))
            pages = direct.new_pages(span.page_bytes) if pages is None else pages
            data = direct.read(span, pages if len(pages) >= span.page_bytes else None)
        rest[: len(data)] = data
        rest, offset = rest[len(data) :], offset + len(data)
        del data


def _start_of(span: Span) -> Pages | None:
    return reader.start_of(span) if (reader := _current.reader) else None


if sys.platform == "linux":  # a child has none of the threads
    os.register_at_fork(after_in_child=lambda: setattr(_current, "reader", None))
