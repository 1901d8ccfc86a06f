"""Take a graph of Python objects apart into its tensors and a hashable description, and build it again.

Any class written in Python works, without registration: it is rebuilt from its attributes and items, as
`copy` would. Objects that are reached twice stay one object.
"""

from __future__ import annotations

import enum
import numbers
import types
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from lastuse.capture.containers import entries, put, slots_of
from lastuse.capture.specs import (
    Array,
    BackReference,
    Immutable,
    Instance,
    Leaf,
    Number,
    Pairs,
    Same,
    Slice,
    Spec,
    Tuple,
)
from lastuse.errors import UsageError
from lastuse.internals import OperatorBase, OpOverloadPacket

_VALUES = (
    type(None), bool, int, str, bytes, range, frozenset, type(Ellipsis), enum.Enum, numbers.Number,
    np.generic, torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip
_SHARED = (
    type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType, partial,
    torch.nn.Module, OperatorBase, OpOverloadPacket,
)  # fmt: skip
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN_BASES = (object, dict, OrderedDict, defaultdict, list, set, types.SimpleNamespace)


def is_value(item: object) -> bool:
    """Whether it is immutable and compared by value, as a number, a text or a dtype is."""
    return isinstance(item, _VALUES)


@cache
def is_plain_class(cls: type) -> bool:
    """Whether all of an instance's state is in its attributes and items."""
    natives = (
        base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )
    return all(base in _PLAIN_BASES for base in natives)


class Flattened:
    """A graph of objects taken apart into its description, `spec`, and its leaves.

    `leaves` are the tensors, and with `ints` the integers. `nodes` are the mutable objects.
    `known` gives the description of objects, by `id`, that must not be copied.
    """

    def __init__(self, root: Any, ints: bool = False, known: Mapping[int, Spec] | None = None) -> None:
        self.leaves: list[Any] = []
        self.nodes: list[Any] = []
        self.shared: list[Any] = []  # the modules and functions met
        self._ints, self._known = ints, known or {}
        self._seen: dict[int, Spec] = {}
        self.spec = self._describe(root)

    def _describe(self, item: Any) -> Spec:
        cls = type(item)
        if cls is tuple:
            return Tuple(cls, tuple(map(self._describe, item)))
        if (seen := self._seen.get(id(item))) is not None:
            return seen
        if isinstance(item, torch.Tensor):
            self._seen[id(item)] = Leaf(len(self.leaves))
        if isinstance(item, torch.Tensor) or cls in _SYMBOLIC or (cls is int and self._ints):
            self.leaves.append(item)
            return Leaf(len(self.leaves) - 1)
        if isinstance(item, _VALUES):
            return Number(cls, repr(item)) if cls in (float, complex) else Immutable(cls, item)
        return self._known.get(id(item)) or self._compound(item)

    def _compound(self, item: Any) -> Spec:
        cls: Any = type(item)
        if isinstance(item, tuple):
            return Tuple(cls, tuple(map(self._describe, item)))
        if cls is slice:
            return Slice(*map(self._describe, (item.start, item.stop, item.step)))
        if cls is np.ndarray and not item.dtype.hasobject:
            return Array(item.dtype.str, item.shape, item.tobytes())
        if isinstance(item, _SHARED):
            self.shared.append(item)
            return Same(item)
        if not is_plain_class(cls):
            raise UsageError(
                f"lastuse cannot see inside a {cls.__module__}.{cls.__qualname__}, so it cannot be an "
                "argument or a result; pass tensors, numbers, text, and containers or objects of those"
            )
        self._seen[id(item)] = BackReference(len(self.nodes))
        self.nodes.append(item)
        items = entries(item) if isinstance(item, dict | list | set) else {}
        return Instance(cls, self._pairs(items), self._pairs(_attributes(item)))

    def _pairs(self, pairs: dict[Any, Any]) -> Pairs:
        if any(isinstance(key, torch.Tensor) for key in pairs):
            raise UsageError("a tensor cannot be a key of a dict, or in a set, among arguments or results")
        return tuple([(key, self._describe(value)) for key, value in pairs.items()])


def _attributes(item: Any) -> dict[str, Any]:
    found = {name: getattr(item, name) for name in slots_of(item.__class__) if hasattr(item, name)}
    found.update(getattr(item, "__dict__", ()))
    if isinstance(item, defaultdict):
        found["default_factory"] = item.default_factory
    if isinstance(item, UserDict):  # a tokenizer's output keeps its native encodings beside its items
        return {
            name: value if name == "data" or _is_visible(value) else None for name, value in found.items()
        }
    return found


def _is_visible(item: Any) -> bool:
    return (
        all(map(_is_visible, item))
        if isinstance(item, list)
        else is_value(item) or is_plain_class(item.__class__)
    )


class Rebuilt:
    """A graph of objects, `root`, built from a description. Its outer nodes stand for those in `outer`."""

    def __init__(self, spec: Spec, leaves: Sequence[Any], outer: Sequence[Any] = ()) -> None:
        self.nodes: list[Any] = []
        self.arrays: list[tuple[np.ndarray[Any, Any], bytes]] = []  # each with the data that it was given
        self._leaves, self._outer = leaves, outer
        self.root = self._build(spec)

    def _build(self, spec: Spec) -> Any:
        match spec:
            case Leaf(position):
                return self._leaves[position]
            case Immutable(_, value):
                return value
            case Tuple(cls, parts):
                items = [self._build(part) for part in parts]
                return tuple.__new__(cls, items) if hasattr(cls, "_fields") else cls(items)
            case Instance(cls, pairs, attributes):
                return self._instance(cls, pairs, attributes)
            case BackReference(position, is_outer):
                return (self._outer if is_outer else self.nodes)[position]
            case Number(cls, text):
                return cls(text)
            case Slice():
                return slice(*map(self._build, spec))
            case Array(dtype, shape, data):
                self.arrays.append((np.frombuffer(data, dtype).reshape(shape).copy(), data))
                return self.arrays[-1][0]
        return spec.item

    def _instance(self, cls: Any, items: Pairs, attributes: Pairs) -> Any:
        node = next(base for base in cls.__mro__ if base in _PLAIN_BASES).__new__(cls)
        self.nodes.append(node)
        for key, value in items:
            put(node, key, self._build(value))
        for name, value in attributes:
            if name in slots_of(cls) or (name == "default_factory" and isinstance(node, defaultdict)):
                object.__setattr__(node, name, self._build(value))
            else:
                vars(node)[name] = self._build(value)
        return node
