"""Putting a chain of references into words, as near as can be to the expression that follows it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import CellType, FrameType, FunctionType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any

from lastuse.diagnose.retained.references import native_links, variables_of
from lastuse.internals import REGISTRIES

ANY_ITEM = "[*]"

_BUILT_IN_ATTRIBUTES = frozenset(
    {"__traceback__", "__context__", "__cause__", "args", "tb_frame", "tb_next", "f_back", "base"}
    | {"__defaults__", "__kwdefaults__", "__self__", "__func__", "__class__"}
)


def describe(value: Any) -> str:
    """Name an object as the start of a chain of references."""
    if issubclass(type(value), FunctionType | type):
        return str(value.__name__)
    if type(value) is FrameType:
        return f"{value.f_code.co_name}()"
    return type(value).__name__


def links(path: Sequence[Any]) -> list[str]:
    """The text of each step along a path of objects."""
    return [link(path[i - 1] if i else None, path[i], path[i + 1]) for i in range(len(path) - 1)]


def link(before: Any, owner: Any, target: Any, exact: bool = True) -> str:
    """How `owner`, reached from `before`, refers to `target`. Unless `exact`, all items look alike."""
    kind = type(owner)
    if kind is CellType or (kind is dict and _is_namespace(owner, before)):
        return "" if kind is CellType else _attribute(_key_of(dict.items(owner), target))
    if type(before) is FunctionType and owner is before.__closure__:
        return f"<closure>.{_key_of(zip(before.__code__.co_freevars, owner or (), strict=True), target)}"
    if _is_namespace(target, owner) or (kind is FunctionType and target is owner.__closure__):
        return ""
    if issubclass(kind, dict | list | tuple | set | frozenset | deque):
        return _item(owner, target) if exact else ANY_ITEM
    if kind is FrameType or (kind is GeneratorType and owner.gi_frame is not None):
        frame = owner if kind is FrameType else owner.gi_frame
        if (name := _key_of(variables_of(frame).items(), target)) is not None:
            return f"<{frame.f_code.co_name}>.{name}"
    return _field(owner, target)


def _is_namespace(table: Any, owner: Any) -> bool:
    """Whether the dict holds the owner's attributes. A module's tables of children count as that."""
    if type(table) is not dict:
        return False
    if issubclass(type(owner), type):
        return "__module__" in table or "__doc__" in table
    if type(owner) is dict:
        return any(owner.get(name) is table for name in REGISTRIES)
    attributes = _attributes(owner)
    return table is attributes or any(attributes.get(name) is table for name in REGISTRIES)


def _attributes(owner: Any) -> dict[str, Any]:
    with suppress(AttributeError, TypeError):
        base = ModuleType if issubclass(type(owner), ModuleType) else object
        if type(attributes := base.__getattribute__(owner, "__dict__")) is dict:
            return attributes
    return {}


def _attribute(name: object) -> str:
    return "" if name in REGISTRIES else f".{name}"


def _key_of(items: Iterable[tuple[Any, Any]], target: Any) -> Any:
    return next((key for key, value in items if value is target), None)


def _item(container: Any, target: Any) -> str:
    kind = type(container)
    key = None
    if issubclass(kind, dict):
        key = _key_of(dict.items(container), target)
    elif issubclass(kind, list | tuple | deque):
        key = _key_of(enumerate(container), target)
    return f"[{key!r}]" if type(key) in (str, int) else ANY_ITEM


def _field(owner: Any, target: Any) -> str:
    if (text := _key_of(native_links(owner), target)) is not None:
        return str(text)
    if (name := _key_of(_attributes(owner).items(), target)) is not None:
        return _attribute(name)
    for base in type(owner).__mro__:
        for name, member in vars(base).items():
            if type(member) is MemberDescriptorType or name in _BUILT_IN_ATTRIBUTES:
                with suppress(Exception):
                    if type(member) is not property and member.__get__(owner) is target:
                        return f".{name}"
    return f"<inside {type(owner).__name__.strip('_')}>"
