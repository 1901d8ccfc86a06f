"""One interface to Python's mutable containers: collections, cells, classes, namespaces and slots.

Each is read as a dict of its entries, and written by key.
"""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CellType, MemberDescriptorType
from typing import Any, TypeAlias, TypeVar

Container: TypeAlias = Any  # one of `COLLECTIONS`, a tuple, a cell, a class, `Names` or `Fields`
Entries: TypeAlias = dict[Any, Any]
_Answer = TypeVar("_Answer")
COLLECTIONS = (dict, list, set, deque)
BARE_COLLECTIONS = frozenset({*COLLECTIONS, OrderedDict})  # exactly these classes; a module has a dozen


@dataclass(frozen=True, eq=False)
class Names:
    """Some of the names in a namespace; all if `names` is None."""

    namespace: Any  # a dict, or a `threading.local`, which has one for each thread
    names: set[str] | None

    @property
    def mapping(self) -> dict[str, Any]:
        """The namespace as a dict; that of this thread if it is local to threads."""
        return vars(self.namespace) if isinstance(self.namespace, threading.local) else self.namespace


@dataclass(frozen=True, eq=False)
class Fields:
    """Attributes that an object keeps outside its `__dict__`, such as its slots or its class."""

    owner: Any
    names: set[str]


@dataclass(frozen=True, eq=False)
class Reading:
    """A function that says itself what it reads, where a search from it would find far too much."""

    call: Callable[..., Any]
    roots: tuple[Any, ...]  # objects and `Names`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


class Transparent:
    """An object that lastuse has put in place of `original`, or of nothing. Guards see through it."""

    original: Any = None


def by_class(question: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    """Decorate a question about a class, so that it remembers its answers for the latest classes."""
    return lru_cache(maxsize=1 << 10)(question)


@by_class
def slots_of(cls: type) -> tuple[str, ...]:
    """The names of a class's slots, its bases' included."""
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).values())
    return tuple(item.__name__ for item in members if type(item) is MemberDescriptorType)


def namespace_of(item: object) -> Any:
    """Find what `Names` needs for an object's attributes, or None. No code of the object's own runs."""
    if issubclass(type(item), threading.local):
        return item
    return object.__getattribute__(item, "__dict__") if type(item).__dictoffset__ else None


def containers_in(item: Any) -> Iterator[Container]:
    """The containers through which an object can be changed."""
    if issubclass(type(item), COLLECTIONS):
        yield item
    if (namespace := namespace_of(item)) is not None:
        yield Names(item, None) if namespace is item else namespace
    if slots := slots_of(type(item)):
        yield Fields(item, set(slots))


def holder_of(container: Container) -> Any:
    """The object whose referents are the container's contents."""
    if isinstance(container, Fields):
        return container.owner
    return container.namespace if isinstance(container, Names) else container


def entries(container: Container) -> Entries:
    """Copy a container's entries into a dict. A list's keys are its positions, and a set's are its items."""
    if type(container) in BARE_COLLECTIONS and not container:
        return {}
    if isinstance(container, Names):
        return _named(container.mapping, container.names)
    if isinstance(container, Fields):
        return _fields(container)
    if isinstance(container, dict):
        return dict(_base(container).items(container))
    if isinstance(container, list | deque | tuple):
        return dict(enumerate(container))
    if isinstance(container, set):
        return dict.fromkeys(container)
    if isinstance(container, CellType):
        try:
            return {"": container.cell_contents}
        except ValueError:
            return {}
    return {
        key: value for key, value in vars(container).items() if key == "__call__" or not key.startswith("__")
    }


def _named(mapping: dict[str, Any], names: set[str] | None) -> Entries:
    found = (
        dict(mapping) if names is None else {key: mapping[key] for key in filter(names.__contains__, mapping)}
    )
    for name in ("forward", "type", "range", "getattr", "hasattr"):
        if isinstance(found.get(name), Transparent) and (original := found.pop(name).original) is not None:
            found[name] = original
    return found


def _fields(fields: Fields) -> Entries:
    found = {}
    for name in sorted(fields.names):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(fields.owner, name)
    return found


def put(container: Container, key: Any, value: Any) -> None:
    """Set one entry of a container.

    A subclass's own `__setitem__` is bypassed: what it did is among the changes already.
    """
    if isinstance(container, Names):
        container.mapping[key] = value
    elif isinstance(container, Fields):
        object.__setattr__(container.owner, key, value)
    elif isinstance(container, dict):
        _base(container).__setitem__(container, key, value)
    elif isinstance(container, list):
        list.__setitem__(container, slice(key, key + 1), [value])
    elif isinstance(container, deque):
        if key < len(container):
            deque.__setitem__(container, key, value)
        else:
            deque.append(container, value)
    elif isinstance(container, set):
        container.add(key)
    elif isinstance(container, CellType):
        container.cell_contents = value
    else:
        setattr(container, key, value)


def remove(container: Container, key: Any) -> None:
    """Remove one entry of a container. A list or a deque loses all later ones too."""
    if isinstance(container, Names):
        container.mapping.pop(key, None)
    elif isinstance(container, Fields):
        object.__delattr__(container.owner, key)
    elif isinstance(container, dict):
        _base(container).pop(container, key, None)
    elif isinstance(container, list):
        del container[key:]
    elif isinstance(container, deque):
        while len(container) > key:
            deque.pop(container)
    elif isinstance(container, set):
        container.discard(key)
    elif isinstance(container, CellType):
        del container.cell_contents
    else:
        delattr(container, key)


def difference(before: Entries, after: Entries) -> tuple[Entries, list[Any]]:
    """The entries that are new or hold another object, and the keys that are gone."""
    changed = {key: value for key, value in after.items() if key not in before or before[key] is not value}
    return changed, [key for key in before if key not in after]


def restore(container: Container, saved: Entries, keys: Sequence[Any]) -> None:
    """Put these entries back as they were."""
    for key in keys:
        if key not in saved:
            remove(container, key)
    for key in keys:
        if key in saved:
            put(container, key, saved[key])


def _base(mapping: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(mapping, OrderedDict) else dict
