"""Find what a Python object refers to, apart from the entries of containers."""

from __future__ import annotations

import gc
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import _lru_cache_wrapper, partial
from typing import Any

import numpy as np
import torch

from lastuse.capture.containers import Reading

ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
# Packages that only carry out a call: nothing that they keep decides what a model computes.
_INFRASTRUCTURE = (
    "lastuse.",
    "torch._",
    "torch.fx.",
    "torch.amp.",
    "sympy.",
    "mpmath.",
    "typing.",
    "typing_extensions.",
)
_VIEWS: tuple[type, ...] = (
    types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()), slice, property,
    staticmethod, classmethod, types.MethodType, types.MethodWrapperType,
)  # fmt: skip


def is_infrastructure(module: object) -> bool:
    """Whether the Python module of this name only carries out calls, so that it needs no guard."""
    return f"{module}.".startswith(_INFRASTRUCTURE)


def parts_of(item: Any) -> Iterable[Any] | None:
    """What an immutable object is made of, or None if it is not known to be one."""
    cls = type(item)
    if issubclass(cls, tuple | frozenset):
        return item
    if issubclass(cls, _VIEWS):
        return gc.get_referents(item)
    if cls is threading.Condition:  # it has only a lock, and the threads that wait
        return []
    if cls is Reading:
        return item.roots
    if issubclass(cls, partial):
        return item.func, item.args, item.keywords
    if cls is torch.ScriptMethod:
        return [item.owner]
    if cls is _lru_cache_wrapper:
        return [item.__wrapped__]
    if cls is types.BuiltinFunctionType:
        return [] if isinstance(item.__self__, types.ModuleType) else [item.__self__]
    if cls in weakref.ProxyTypes:
        with suppress(ReferenceError):
            return [item.__repr__.__self__]
        return []
    return list(item.flat) if cls is np.ndarray and item.dtype == object else None


def holds_state(item: Any) -> bool:
    """Whether it is a tuple that may lead to tensors, as a recurrent layer's state does."""
    return issubclass(type(item), tuple) and any(
        issubclass(type(part), torch.Tensor | list | dict) or holds_state(part) for part in item
    )


def wrapped_model(module: torch.nn.Module) -> Any:
    """The model that a compiled module stands in for, or None for any other module."""
    return object.__getattribute__(module, "__dict__").get("_lastuse_model")


def cells_of(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    """Pair the cells of a function's closure with their names."""
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
