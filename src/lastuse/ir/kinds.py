"""Kinds of kernel call: two calls are of one kind if they differ only in their variables.

The calls of repeated layers are of the same few kinds, so planning works out its answers once for each kind.
"""

from __future__ import annotations

from collections.abc import Hashable
from weakref import WeakValueDictionary

from lastuse.ir.nodes import Argument, Op, Var


class Kind:
    """An operator with the types and constants of its arguments and results. Equal kinds are one object."""

    __slots__ = ("__weakref__",)


_kinds: WeakValueDictionary[Hashable, Kind] = WeakValueDictionary()


def kind_of(call: Op) -> Kind:
    """Return the kind of a kernel call, which is cached on the call."""
    kind: Kind | None = call.kind
    if kind is None:
        arguments = _described((call.args, *call.kwargs.items()) if call.kwargs else call.args)
        # Whether one variable is passed twice matters, as to what the result may overwrite.
        repeats = len(call.uses) < len(call.operands) and tuple(map(call.operands.index, call.operands))
        key = call.name, arguments, repeats, *[var.type for var in call.results]
        kind = call.kind = _kinds.get(key) or _kinds.setdefault(key, Kind())
    return kind


def _described(arguments: tuple[Argument, ...]) -> tuple[object, ...]:
    """Replace variables by their types. A constant comes with its class, since 1, 1.0 and True are equal."""
    return tuple(
        [
            item.type
            if type(item) is Var
            else _described(item)
            if type(item) is tuple
            else (type(item), item)
            for item in arguments
        ]
    )
