"""The one way in which lastuse replaces attributes of torch, of Python and of other libraries.

"What is patched" in `docs/architecture.md` lists every use, and `tests/test_patches.py` checks that.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_MISSING = object()


@dataclass(eq=False)
class _Patch:
    """One `patched` block that is open, with the value that it has covered."""

    covered: Any


_lock = threading.RLock()
_open: dict[tuple[int, str], list[_Patch]] = {}  # by the owner's `id` and the name, the latest last

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def patch_for_good(owner: Any, name: str, value: Any) -> None:
    """Replace an attribute for the rest of the process."""
    setattr(owner, name, value)


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of a class, a module or an object inside the block. All threads see it.

    The blocks of several threads may end in any order: the latest that is open holds, and the original
    returns after the last. A `__setattr__` of the owner's class is bypassed. Where that class is native,
    as pybind11's metaclass is, this raises `TypeError`.
    """
    key = id(owner), name
    with _lock:
        patch = _Patch(vars(owner).get(name, _MISSING))
        _assign(owner, name, value)
        _open.setdefault(key, []).append(patch)
    try:
        yield
    finally:
        with _lock:
            patches = _open[key]
            position = patches.index(patch)
            del patches[position]
            if position < len(patches):
                patches[position].covered = patch.covered
            else:
                _assign(owner, name, patch.covered)
            if not patches:
                del _open[key]


@contextmanager
def shadowed_builtin(namespace: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    """Replace a builtin for one module's code inside the block, unless a global has that name already."""
    if name in namespace:
        yield
        return
    namespace[name] = value
    try:
        yield
    finally:
        if namespace.get(name) is value:
            del namespace[name]


def _assign(owner: Any, name: str, value: Any) -> None:
    base: Any = type if isinstance(owner, type) else object
    if value is _MISSING:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)
