"""A store: a place outside the limited memory where the bytes of tensors wait."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from lastuse.errors import FormatError


class Store(Protocol):
    """A checkpoint (`files.py`), a scratch file (`scratch_files.py`), or the host's memory (`host.py`).

    Offsets and lengths are in bytes, and a window or a pin is a vector of them.
    """

    name: str
    is_writable: bool

    @property
    def descriptor(self) -> int | None:
        """The descriptor by which a kernel or a thread can read it without Python. None if it is no file."""

    @property
    def is_direct(self) -> bool:
        """Whether it is now kept out of the page cache. Nobody else may then read by its `descriptor`."""

    @property
    def is_copy(self) -> bool:
        """Whether it has moved to a copy of its file. A read by `descriptor` that saw it move is void."""

    def read_into(self, room: memoryview, offset: int) -> None:
        """Fill `room` with the bytes from `offset` on."""

    def window(self, offset: int, length: int) -> Tensor:
        """Bytes to be read and not written, which take memory only while the tensor lives."""

    def write(self, offset: int, data: memoryview) -> None:
        """Write some bytes, if the store is writable."""

    def grow(self, length: int) -> None:
        """Lengthen a writable store to `length` bytes, of which the new ones are zeros."""

    def pin(self, offset: int, length: int) -> Tensor | None:
        """A window that is to stay in memory until `unpin`. None if there can be none."""

    def unpin(self) -> None:
        """Hear that a pin has been let go."""

    def check_unchanged(self) -> None:
        """Raise `FormatError` if another program has changed it."""


def unreadable(name: str) -> FormatError:
    """The error for a read that gave fewer bytes than a store once had."""
    return FormatError(f"{name} has been cut short since it was opened, or cannot be read")
