"""Objects whose state is kept by native code, and how to tell that it has changed."""

from __future__ import annotations

import array
import contextvars
import io
import pickle
import random
import re
import threading
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from lastuse.capture.containers import COLLECTIONS, by_class
from lastuse.errors import CaptureError
from lastuse.internals import script_attributes

_IMMUTABLE_TYPE = 1 << 8  # among the flags of a class
_LARGEST = 16 << 20  # bytes that are compared at each call
# Classes that hide nothing: an instance is immutable, or has all of its state in its containers.
_OPEN = (
    object, *COLLECTIONS, OrderedDict, defaultdict, types.SimpleNamespace, threading.local,
    tuple, frozenset, int, bool, float, complex, str, bytes, range, partial,
)  # fmt: skip
# Classes whose instances never change, or not so that a result could follow from it.
_INERT = (
    type(threading.Lock()), type(threading.RLock()), type(...), type(NotImplemented), re.Pattern, np.generic,
    np.dtype, np.ufunc, types.CodeType, types.GenericAlias, types.UnionType,
)  # fmt: skip
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)


class Watch(NamedTuple):
    """A guard that asks for a value again at each call, and compares it with the one at capture."""

    path: str
    read: Callable[[], Any]
    value: Any
    undo: Callable[[], None] | None = None  # puts the value back

    @staticmethod
    def of(path: str, read: Callable[[], Any]) -> Watch:
        """Make a watch on what `read` gives now."""
        return Watch(path, read, read())

    def holds(self) -> bool:
        """Whether the value is as it was."""
        found = self.read()
        return found is self.value or (type(found) in (bytes, str, int) and found == self.value)


def is_native(cls: type) -> bool:
    """Whether the class is written in C, and so cannot be changed."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


@by_class
def is_opaque(cls: type) -> bool:
    """Whether instances may have state that their containers do not show."""
    if issubclass(cls, _INERT) or hasattr(cls, "__get__"):
        return False
    if any(f"{base.__module__}.".startswith("torch.") for base in cls.__mro__):
        return issubclass(cls, torch.ScriptModule)
    return any(
        base not in _OPEN
        and (is_native(base) or type(vars(base).get("__new__")) is types.BuiltinFunctionType)
        for base in cls.__mro__
        if base.__module__ not in ("typing", "abc")
    )


def watch(item: Any, path: str) -> Watch | None:
    """Make a watch on an opaque object, or give None if it is only written to.

    It raises `CaptureError` where no guard could vouch for the object.
    """
    cls = type(item)
    if issubclass(cls, io.IOBase) and not hasattr(cls, "getvalue") and (item.closed or item.writable()):
        return None
    if issubclass(cls, _GENERATORS):
        raise CaptureError(f"the model uses the random generator {path}; draw from torch's instead")
    if issubclass(cls, Iterator):
        raise CaptureError(f"the model uses the iterator {path}, which a planned call would not advance")
    if cls is torch.ScriptModule:
        return Watch.of(path, partial(_script_state, item))
    if cls is contextvars.ContextVar:
        return Watch.of(path, partial(_current, item))
    if issubclass(cls, weakref.ref):
        return Watch.of(path, partial(weakref.ref.__call__, item))
    try:
        view = memoryview(item)
    except (TypeError, ValueError):
        return _watch_pickle(item, path)
    with view:
        _check_size(view.nbytes, path)
        undo = partial(_overwrite, item, view.tobytes()) if view.c_contiguous and not view.readonly else None
    return Watch.of(path, partial(_memory, item))._replace(undo=undo)


def _watch_pickle(item: Any, path: str) -> Watch:
    try:
        made = Watch.of(path, partial(pickle.dumps, item))
    except Exception:
        cls = type(item)
        raise CaptureError(
            f"the model reads {path}, a {cls.__module__}.{cls.__qualname__}, in which lastuse could not see "
            "a change; read it outside the model, and pass on what it holds"
        ) from None
    _check_size(len(made.value), path)
    return made


def _check_size(size: int, path: str) -> None:
    if size > _LARGEST:
        raise CaptureError(
            f"the model reads {path}, which is too large to compare at each call; make it a tensor"
        )


def _current(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return variable


def _script_state(module: torch.ScriptModule) -> str:
    """Its tensors are constants of the capture, so they may be written but not replaced."""
    return repr(
        [
            (
                name,
                (item.data_ptr(), item.shape, item.stride(), item.dtype) if torch.is_tensor(item) else item,
            )
            for name, item in script_attributes(module)
            if not isinstance(item, torch.ScriptObject)
        ]
    )


def _memory(item: Any) -> bytes:
    with memoryview(item) as view:
        return f"{view.format}{view.shape}".encode() + view.tobytes()


def _overwrite(item: Any, data: bytes) -> None:
    if isinstance(item, bytearray):  # which may have grown
        item[:] = data
    elif isinstance(item, array.array):
        item[:] = array.array(item.typecode, data)
    else:
        with memoryview(item) as view:
            if view.nbytes == len(data):
                view.cast("B")[:] = data
