"""The JSON form of the structure of arguments and results, which `capture.specs` describes.

A class is written by its name. Reading imports nothing and calls no class of anyone else's: a name that
is not among torch's registered containers gets a stand-in with the same keys and attributes.
"""

from __future__ import annotations

import enum
import types
from collections import OrderedDict, UserDict, defaultdict
from functools import cache
from operator import itemgetter
from typing import Any

import numpy as np
import torch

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
from lastuse.capture.trees import Flattened, Rebuilt, is_plain_class
from lastuse.errors import UsageError
from lastuse.internals import pytree
from lastuse.ir.nodes import Name
from lastuse.ops.resolve import constant, name_of

_BASES: dict[str, type] = {
    "tuple": tuple,
    "OrderedDict": OrderedDict,
    "dict": dict,
    "UserDict": UserDict,
    "list": list,
    "set": set,
    "object": object,
}
_BUILT_IN = (*_BASES.values(), defaultdict, types.SimpleNamespace, torch.Size, int, float, str)
_NUMBERS = {"float": float, "complex": complex}


def encode_tree(spec: Spec) -> Any:
    """Encode a structure as JSON data, or raise `UsageError` if it holds something that cannot be saved."""
    match spec:
        case Leaf(position):
            return ["leaf", position]
        case BackReference(position, is_outer):
            return ["outer" if is_outer else "node", position]
        case Immutable(_, value):
            return ["value", encode_value(value)]
        case Number(cls, text):
            return ["number", cls.__name__, text]
        case Tuple(cls, items):
            return ["tuple", _encode_class(cls), *map(encode_tree, items)]
        case Instance(cls, pairs, attributes):
            return ["object", _encode_class(cls), _encode_pairs(pairs), _encode_pairs(attributes)]
        case Slice():
            return ["slice", *map(encode_tree, spec)]
        case Array(dtype, shape, data):
            return ["array", dtype, list(shape), data.hex()]
    return _encode_shared(spec.item)


def decode_tree(data: Any) -> Spec:
    """Read what `encode_tree` wrote."""
    match data:
        case ["leaf", position]:
            return Leaf(int(position))
        case ["node" | "outer" as kind, position]:
            return BackReference(int(position), is_outer=kind == "outer")
        case ["value", encoded]:
            return Immutable(type(value := decode_value(encoded)), value)
        case ["number", name, text]:
            return Number(_NUMBERS[name], str(text))
        case ["tuple", cls, *items]:
            return Tuple(_decode_class(cls, is_tuple=True), tuple(map(decode_tree, items)))
        case ["object", cls, pairs, attributes]:
            return Instance(
                _decode_class(cls, is_tuple=False), _decode_pairs(pairs), _decode_pairs(attributes)
            )
        case ["slice", *bounds]:
            return Slice(*map(decode_tree, bounds))
        case ["array", dtype, shape, digits]:
            return Array(_plain_dtype(dtype).str, tuple(shape), bytes.fromhex(digits))
        case ["class", [_, _, base, _] as cls]:
            return Same(_decode_class(cls, is_tuple=base == "tuple"))
        case ["shared", inside]:
            return Same(Rebuilt(decode_tree(inside), ()).root)
    raise ValueError("an argument or a result of no known kind")


def _encode_pairs(pairs: Pairs) -> list[Any]:
    return [[encode_value(key), encode_tree(item)] for key, item in pairs]


def _decode_pairs(data: Any) -> Pairs:
    return tuple((decode_value(key), decode_tree(item)) for key, item in data)


def _encode_shared(item: Any) -> Any:
    """An object of the model's own, such as a list of labels, is copied if it holds only plain data."""
    if isinstance(item, type):
        return ["class", _encode_class(item)]
    inside = Flattened(item)
    if inside.leaves or not all(isinstance(part, type) for part in inside.shared):
        raise _refusal(item)
    return ["shared", encode_tree(inside.spec)]


def _refusal(item: Any) -> UsageError:
    return UsageError(
        f"a {type(item).__name__} among the arguments or results cannot be saved; "
        "use tensors, numbers, text, and containers or Python objects of those"
    )


def encode_value(item: Any) -> Any:
    """Encode a dict's key, or any other immutable value, as JSON data."""
    if item is None or type(item) in (bool, int, str):
        return item
    if isinstance(item, enum.Enum):
        return ["enum", type(item).__qualname__, encode_value(item.value)]
    if isinstance(item, np.generic):
        return ["numpy", item.dtype.str, item.tobytes().hex()]
    if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
        return ["torch", name_of(item)]
    if type(item) in (float, complex, torch.device):
        return [type(item).__name__, str(item)]
    if type(item) is bytes:
        return ["bytes", item.hex()]
    if type(item) is range:
        return ["range", item.start, item.stop, item.step]
    if type(item) is tuple:
        return ["tuple", *map(encode_value, item)]
    if type(item) is frozenset:
        return ["frozenset", *sorted(map(encode_value, item), key=repr)]
    if item is Ellipsis:
        return ["ellipsis"]
    raise _refusal(item)


_VALUE_READERS: dict[str, Any] = {
    **_NUMBERS,
    "enum": lambda name, value: decode_value(value),
    "numpy": lambda dtype, data: np.frombuffer(bytes.fromhex(data), _plain_dtype(dtype))[0],
    "torch": lambda name: constant(Name(name)),
    "device": torch.device,
    "bytes": bytes.fromhex,
    "range": range,
    "tuple": lambda *items: tuple(map(decode_value, items)),
    "frozenset": lambda *items: frozenset(map(decode_value, items)),
    "ellipsis": lambda: Ellipsis,
}


def decode_value(data: Any) -> Any:
    """Read what `encode_value` wrote. A member of an enumeration comes back as its value."""
    return _VALUE_READERS[data[0]](*data[1:]) if isinstance(data, list) else data


def _plain_dtype(text: str) -> np.dtype[Any]:
    if (dtype := np.dtype(str(text))).hasobject:
        raise ValueError("an array of objects")
    return dtype


def _encode_class(cls: type) -> list[Any]:
    base = next(name for name, base in _BASES.items() if issubclass(cls, base))
    fields = getattr(cls, "_fields", ()) if base == "tuple" else ()
    return [cls.__module__, cls.__qualname__, base, list(fields)]


def _decode_class(data: Any, is_tuple: bool) -> type:
    module, name, base, fields = data
    if is_tuple != (base == "tuple"):
        raise ValueError(f"{name} is not a {base}")
    for cls in (*_BUILT_IN, *pytree.SUPPORTED_NODES):
        if (
            isinstance(cls, type)
            and cls.__qualname__ == name
            and _encode_class(cls) == data
            and _is_inert(cls)
        ):
            return cls
    return _stand_in(module, name, base, tuple(fields))


def _is_inert(cls: Any) -> bool:
    """Whether making and freeing an instance, as `Rebuilt` does, runs none of the class's own code."""
    if cls in _BUILT_IN or cls.__module__ == "torch.return_types":
        return True
    plain = is_plain_class(cls) or (hasattr(cls, "_fields") and issubclass(cls, tuple))
    return plain and not hasattr(cls, "__del__")


@cache
def _stand_in(module: str, name: str, base: str, fields: tuple[str, ...]) -> type:
    members: dict[str, Any] = {"__module__": module, "__qualname__": name}
    if base == "tuple":
        public = [(place, field) for place, field in enumerate(fields) if not field.startswith("_")]
        members |= {"_fields": fields, **{field: property(itemgetter(place)) for place, field in public}}
    parent = types.SimpleNamespace if base == "object" else _BASES[base]
    return type(name.rpartition(".")[2], (parent,), members)
