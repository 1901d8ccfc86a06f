"""C++ libraries that are built against torch, such as the kernels and the driver that calls them.

None depends on a program, so each is built once, beside the others.
`LASTUSE_NATIVE=0` does without them.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lastuse.devices.cpu import arena
from lastuse.placement import native as placement
from lastuse.support.build import BuildError, Library, OptionalLibrary, notice

_extensions: list[Extension[Any]] = []


class Extension(OptionalLibrary[Library]):
    """A decorator for the function that loads a library. A call then gives the library, or None."""

    def __init__(self, load: Callable[[], Library]) -> None:
        super().__init__(load, _tell_of)
        _extensions.append(self)

    def __call__(self) -> Library | None:
        if self.is_due and os.environ.get("LASTUSE_NATIVE") != "0":
            _load_all()
        return self.loaded if self.loaded and arena.is_available() else None


def _load_all() -> None:
    """The compilers run side by side where there is room, also those that a first plan needs next."""
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: arena.is_available() and placement.available())
        list(pool.map(OptionalLibrary.__call__, _extensions))


def _tell_of(failure: BuildError) -> None:
    """A missing arena gives its own notice, and nothing else is of use without it."""
    if arena.is_available():
        notice(f"running without some of its native code, which is slower: {failure}")
