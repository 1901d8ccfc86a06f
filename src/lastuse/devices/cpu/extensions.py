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
from lastuse.support.build import Library, OptionalLibrary, notice

_extensions: list[Extension[Any]] = []


class Extension(OptionalLibrary[Library]):
    """A decorator for the function that loads a library. A call then gives the library, or None."""

    def __init__(self, load: Callable[[], Library]) -> None:
        super().__init__(load, lambda why: None)  # `_load_all` tells of it
        _extensions.append(self)

    def __call__(self) -> Library | None:
        if self.is_due and os.environ.get("LASTUSE_NATIVE") != "0":
            _load_all()
        return self.loaded if self.loaded and arena.is_available() else None


def _load_all() -> None:
    """Build side by side where there is room, also what a first plan needs next.

    Notices come from the caller's thread, where they can name the user's line.
    """
    with ThreadPoolExecutor() as pool:
        loads = pool.map(OptionalLibrary.__call__, _extensions)
        if has_arena := arena.is_available():  # if not, that is the one notice
            placement.available()
        list(loads)
    for failure in (item.failure for item in _extensions if item.failure and has_arena):
        notice(f"running without some of its native code, which is slower: {failure}")
