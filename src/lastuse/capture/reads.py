"""Collect everything besides its arguments that one run of a model reads.

The search starts at the model and advances as the run does: an attribute is followed when it is looked up,
and a function's globals when it is called. Where lookups cannot be heard, everything counts as read. Each
container is copied when it is first reached, which is before the run can have changed it.
"""

from __future__ import annotations

import builtins
import gc
import os
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from functools import _lru_cache_wrapper, partial
from inspect import isclass
from typing import Any

import numpy as np
import torch
from torch import nn

from lastuse.capture.code_names import mentions
from lastuse.capture.containers import (
    BARE_COLLECTIONS,
    COLLECTIONS,
    Container,
    Entries,
    Fields,
    Names,
    entries,
    holder_of,
    namespace_of,
    slots_of,
)
from lastuse.capture.lru_caches import LruCache, LruCaches
from lastuse.capture.natives import Watch, is_native, is_opaque, watch
from lastuse.capture.output import WritesOutput, native_write
from lastuse.capture.reachable import ATOMS, cells_of, holds_state, is_infrastructure, parts_of, wrapped_model
from lastuse.internals import GLOBAL_HOOKS, REGISTRIES
from lastuse.support.user_code import Origin, namespace_origin, origin_of

_CODE = (
    types.ModuleType,
    types.FunctionType,
    type,
    staticmethod,
    classmethod,
    property,
    partial,
    _lru_cache_wrapper,
)
_FUNCTION_FIELDS = {"__code__", "__defaults__", "__kwdefaults__"}
_IMPLICIT = ("__call__", "__getattr__", "__bool__", "__len__")  # Python looks for these by itself
_PATCHED = {"__getattribute__", "__setattr__", "register_buffer"}  # in classes, by `attributes.py`
_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})  # code that names one of these may read any global
_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "attrgetter", "__dict__", "__getattribute__"})
# The environment is watched by variable, and capture notices draws from the two global generators.
_ELSEWHERE = (os.environ, sys.modules, random.random.__self__, np.random.mtrand._rand)  # type: ignore[attr-defined]


@dataclass(eq=False)
class Reached:
    """A container that the run reached, with all that it had then."""

    container: Container
    path: str
    before: Entries
    is_wide: bool = False  # a namespace of which few names matter, and the others keep changing
    is_machinery: bool = False  # of Python, torch or NumPy, whose code is followed and whose data is not
    cls: type | None = None  # whose namespace it is


class Reads:
    """The containers and other objects that a run has read so far.

    `can_hear` says whether the lookups on a class's instances will be reported to `attribute`.
    """

    def __init__(self, roots: Iterable[Any], can_hear: Callable[[type], bool]) -> None:
        self.held: list[Reached] = []
        self.watches: list[Watch] = []
        self.caches = LruCaches()
        self.pinned: list[torch.Tensor] = []  # held where nothing can replace them, as in a `partial`
        self.fixed: dict[int, Any] = {}  # the objects that are held so, the roots and the keys, by `id`
        self.names = set(_IMPLICIT)  # that any code which ran may have looked up in a class or a module
        self.owners: dict[int, list[Reached]] = {}  # the attributes of the objects whose lookups are heard
        self._can_hear = can_hear
        self._seen: dict[int, Any] = {id(item): item for item in _ELSEWHERE}
        self._reflects = False  # whether the user's code looks up attributes by names that are not heard
        self._namespaces: list[Reached] = []  # of classes and Python modules
        self._users: list[Reached] = []  # those of them that are the user's
        self._entered: dict[int, types.CodeType] = {}
        self._uncalled: dict[int, list[types.FunctionType]] = {}  # by the `id` of their code
        self._globals: dict[int, Reached] = {}
        self._pending: list[tuple[Any, str]] = []
        self._fix((*GLOBAL_HOOKS, *roots), "")
        self._advance()

    def attribute(self, owner: Any, name: str | None) -> None:
        """Note that the run is about to look up an attribute of one of the `owners`, or with None all."""
        for held in self.owners[id(owner)]:
            self._follow(held, held.before.keys() if name is None else {name})
        if name is not None:
            self.name(name)
        self._advance()

    def name(self, name: str) -> None:
        """Note that the run is about to look up this attribute, perhaps in a class or a Python module."""
        if name not in self.names:
            self.mention({name})
            self._advance()

    def code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Note that the run is about to enter `code`, whose globals are `namespace`."""
        named, origin = mentions(code), namespace_origin(namespace)
        self._entered[id(code)] = code
        for function in self._uncalled.pop(id(code), ()):
            self._called(function)
        if id(namespace) not in self._globals:
            self._globals[id(namespace)] = self._hold(
                Names(namespace, set()), "", is_wide=True, is_machinery=origin is Origin.MACHINERY
            )
        held, is_users = self._globals[id(namespace)], origin is Origin.USER
        if origin is Origin.LIBRARY:
            self._watch_registries(held, named.globals)
        self._follow(held, named.globals)
        if is_users and (added := _added_builtins(named.globals)):
            self._follow(self._hold(Names(vars(builtins), set()), "builtins", is_wide=True), added)
        if is_users and named.globals & _ANY_GLOBAL:
            self._follow(held, (named.attributes & held.before.keys()) or _ordinary_names(held))
        unheard = named.globals if "getattr" in held.before else named.globals - {"getattr"}
        if is_users and _ANY_ATTRIBUTE & (unheard | named.attributes):
            self._reflect()
        for name, module in named.imported(namespace).items():
            if is_users:
                self._follow(self._hold(Names(sys.modules, set()), "sys.modules", is_wide=True), {name})
            self._pending.append((module, name))
        self.mention(named.attributes | {code.co_name})
        self._advance()

    def _reflect(self) -> None:
        """Count every attribute of the user's classes and modules as read."""
        if not self._reflects:
            self._reflects = True
            self.mention({name for other in self._users for name in _ordinary_names(other)})

    def has_reached(self, item: object) -> bool:
        """Whether the search has come to this object."""
        return id(item) in self._seen

    def could_change(self, container: Container, key: Any) -> bool:
        """Whether the run has had the means to change an entry."""
        holder = holder_of(container)
        same = (held.container for held in self.held if holder_of(held.container) is holder)
        reached = [
            getattr(item, "names", None) if isinstance(item, Names | Fields) else None for item in same
        ]
        if isinstance(container, Names | Fields):
            return any(names is None or key in names or key in self.names for names in reached)
        return bool(reached) or id(holder) in self._seen

    def variable(self, name: str) -> None:
        """Note that the run is about to read a variable of the environment."""
        self.answer(f"the environment's {name}", partial(os.environ.get, name))

    def answer(self, path: str, ask: Callable[[], Any]) -> None:
        """Note that the run rests on what `ask` answers now."""
        if all(item.path != path for item in self.watches):
            self.watches.append(Watch.of(path, ask))

    def cached(self, cache: LruCache, results: Iterable[Any]) -> None:
        """Note that the run may get these from a cache.

        Of a library's results, only those count that the run could fill in turn.
        """
        is_all = cache.origin is Origin.USER
        self._fix((item for item in results if is_all or type(item) in BARE_COLLECTIONS), cache.path)
        self._advance()

    def follow_changes(self, baseline: Entries, keys: Set[Any]) -> None:
        """Follow these keys, which unheard code has changed in what may be one of the `baselines`."""
        for held in [held for held in self.held if held.before is baseline]:
            names = held.container.names if isinstance(held.container, Names | Fields) else None
            self._push(held, keys if names is None else keys & names)
        self._advance()

    def baselines(self) -> Iterator[tuple[Container, Entries]]:
        """Each container that the run could change, with the entries that it had."""
        return ((_whole(held.container), held.before) for held in self.held if not held.is_machinery)

    def tensor_attributes(self, tensor: torch.Tensor, path: str) -> None:
        """Count each attribute of a tensor as read that some code has named, since lookups there are not
        heard.
        """
        held = self._hold(Names(vars(tensor), self.names), path)
        self._push(held, self.names)
        self._advance()

    def _watch_registries(self, held: Reached, names: Set[str]) -> None:
        """A library's set of classes may grow: it does whenever another model is imported or first used."""
        for name in held.before.keys() & names:
            found = held.before[name]
            if type(found) is set and found and id(found) not in self._seen and all(map(isclass, found)):
                self._seen[id(found)] = found
                self.watches.append(Watch.of(name, partial(found.issuperset, frozenset(found))))

    def mention(self, names: Set[str]) -> None:
        """Note that some code may look these names up in any class or module."""
        new = names - self.names - _PATCHED
        self.names |= new
        for held in self._namespaces:
            self._push(held, new)

    def _hold(self, container: Container, path: str, **kind: Any) -> Reached:
        self.held.append(held := Reached(container, path, entries(_whole(container)), **kind))
        return held

    def _hold_all(self, container: Container, path: str) -> None:
        held = self._hold(container, path)
        self._push(held, entries(container).keys() if isinstance(container, Names) else held.before.keys())

    def _follow(self, held: Reached, names: Set[str]) -> None:
        """Adds names to a container that has only those that were read."""
        container = held.container
        if isinstance(container, Fields):
            names = set(slots_of(type(container.owner))).intersection(names)
        self._push(held, names - container.names)
        container.names.update(names)

    def _push(self, held: Reached, keys: Set[Any]) -> None:
        for key in held.before.keys() & keys:
            value = held.before[key]
            is_followed = type(value) not in ATOMS and not isinstance(value, torch.Tensor)
            if is_followed and (isinstance(value, _CODE) or self._has_data(held, key)):
                self._pending.append(
                    (value, held.path if key in REGISTRIES else f"{held.path}.{key}".strip("."))
                )
            if type(key) not in ATOMS:
                self._fix([key], held.path)

    def _fix(self, items: Iterable[Any], path: str) -> None:
        for item in items:
            self.fixed[id(item)] = item
            self._pending.append((item, path))

    def _has_data(self, held: Reached, key: Any) -> bool:
        """Names are matched across all code, so a library's private ones are followed only from its own."""
        if held.is_machinery or getattr(held.container, "names", None) is not self.names:
            return not held.is_machinery
        return not key.startswith("_" if held.is_wide else "__")

    def _advance(self) -> None:
        while self._pending:
            item, path = self._pending.pop()
            if type(item) not in ATOMS and id(item) not in self._seen:
                self._seen[id(item)] = item
                self._visit(item, path)

    def _visit(self, item: Any, path: str) -> None:
        cls = type(item)
        if cls is Names or cls in BARE_COLLECTIONS:
            self._hold_all(item, path)
        elif issubclass(cls, torch.Tensor):
            self.pinned.append(item)
        elif holds_state(item):
            self._hold_all(item, path)
            self._attributes(item, path)
        elif item is getattr or item is hasattr:  # under another name, so its calls are not heard
            self._reflect()
        elif cls is types.FunctionType:
            self._function(item)
        elif issubclass(cls, type):
            self._class(item)
        elif issubclass(cls, types.ModuleType):
            self._namespace(vars(item), item.__name__, origin_of(item))
        elif issubclass(cls, nn.Module) and (inner := wrapped_model(item)) is not None:
            self._pending.append((inner, path))
        elif (parts := parts_of(item)) is not None:
            self._immutable(item, parts, path)
        elif issubclass(cls, nn.Module) or not is_infrastructure(cls.__module__):
            self._object(item, path)

    def _immutable(self, item: Any, parts: Iterable[Any], path: str) -> None:
        self._fix(parts, path)
        if isinstance(item, tuple):
            self._attributes(item, path)
        elif type(item) is _lru_cache_wrapper and (cache := self.caches.add(item, path)):
            self.cached(cache, cache.results())
        elif isinstance(item, partial) and (what := native_write(item.func)):  # whose call is not heard
            raise WritesOutput(what)

    def _function(self, function: types.FunctionType) -> None:
        """One whose calls are heard matters only once it has been called."""
        origin = origin_of(function)
        if origin is Origin.MACHINERY:
            if hasattr(function, "__wrapped__") or not is_infrastructure(
                function.__globals__.get("__name__")
            ):
                self._closure(function)
        elif id(function.__code__) in self._entered:
            self._called(function)
        else:
            self._uncalled.setdefault(id(function.__code__), []).append(function)
        if origin is Origin.USER:
            self._namespace(vars(function), function.__name__, origin)

    def _called(self, function: types.FunctionType) -> None:
        self._hold_all(Fields(function, _FUNCTION_FIELDS), function.__name__)
        self._closure(function)
        code = function.__code__
        names_itself = code.co_name in (*mentions(code).globals, *code.co_freevars)
        if names_itself and origin_of(function) is Origin.LIBRARY:
            # It may keep a cache in its own attributes.
            self._pending.append((Names(vars(function), None), function.__name__))

    def _closure(self, function: types.FunctionType) -> None:
        for name, cell in cells_of(function):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._hold_all(cell, name)

    def _class(self, cls: type) -> None:
        if issubclass(cls, nn.Module) or not (is_native(cls) or is_infrastructure(cls.__module__)):
            self._namespace(gc.get_referents(vars(cls))[0], cls.__name__, origin_of(cls), cls)
            self._pending += [(base, "") for base in cls.__bases__]

    def _namespace(
        self, namespace: dict[str, Any], path: str, origin: Origin, cls: type | None = None
    ) -> None:
        is_machinery = origin is Origin.MACHINERY or str(namespace.get("__name__")).startswith("numpy")
        is_wide = is_machinery or (cls is None and origin is not Origin.USER)
        held = self._hold(
            Names(namespace, self.names), path, is_wide=is_wide, is_machinery=is_machinery, cls=cls
        )
        self._namespaces.append(held)
        self._push(held, self.names)
        if origin is Origin.USER:
            self._users.append(held)
            self.mention(_ordinary_names(held) if self._reflects else set())

    def _object(self, item: Any, path: str) -> None:
        cls = type(item)
        if is_opaque(cls) and (found := watch(item, path)) is not None:
            self.watches.append(found)
            self._fix([item, found.value], path)
        if issubclass(cls, COLLECTIONS):
            self._hold_all(item, path)
        self._attributes(item, path)
        if issubclass(cls, nn.Module) and id(item) in self.owners:
            self._follow(self.owners[id(item)][0], {*REGISTRIES})

    def _attributes(self, item: Any, path: str) -> None:
        cls, namespace, slots = type(item), namespace_of(item), set(slots_of(type(item)))
        if not is_native(cls):
            self._hold(Fields(item, {"__class__"} if namespace is item else {"__class__", "__dict__"}), path)
            self._pending.append((cls, path))
        elif not namespace and cls is not types.SimpleNamespace:
            return
        if is_native(cls) or not self._can_hear(cls):
            if namespace is not None:
                self._hold_all(Names(namespace, None), path)
            if slots:
                self._hold_all(Fields(item, slots), path)
            return
        owned = self.owners[id(item)] = []
        if namespace is not None:
            owned.append(self._hold(Names(namespace, set()), path))
        if slots:
            owned.append(self._hold(Fields(item, set()), path))


def _added_builtins(names: Set[str]) -> set[str]:
    """Those of the names under which a program has put data among Python's builtins."""
    found = vars(builtins)
    return {name for name in names & found.keys() if not callable(found[name]) and not name.startswith("__")}


def _whole(container: Container) -> Container:
    """The container with the names that have not been read too."""
    if isinstance(container, Fields) and not container.names:
        return Fields(container.owner, set(slots_of(type(container.owner))))
    return Names(container.namespace, None) if isinstance(container, Names) else container


def _ordinary_names(held: Reached) -> set[str]:
    """Not those under which Python keeps its own records, such as those of an abstract class."""
    return {name for name in held.before if not name.startswith(("__", "_abc_"))}
