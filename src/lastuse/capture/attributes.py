"""Report the attributes that a run looks up and assigns, and hide its assignments from other threads.

The classes of the objects concerned get a `__getattribute__` and a `__setattr__` for the length of the run.
To another thread, an attribute that the run has assigned keeps its value until the run is undone.
"""

from __future__ import annotations

import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from torch import nn

from lastuse.capture.containers import namespace_of
from lastuse.internals import REGISTRIES
from lastuse.support.patching import patched

Key: TypeAlias = tuple[int, str]  # the `id` of an object or of its namespace, and a name
_ABSENT = object()


class Attributes:
    """The patches of attribute access during one run, and what they have seen.

    This thread's assignments go to `on_assignment`, and its lookups to `on_lookup` unless they are `known`.
    """

    def __init__(
        self,
        on_lookup: Callable[[Any, str, types.FrameType], None] | None = None,
        on_assignment: Callable[[Any, str], None] | None = None,
    ) -> None:
        self.classes: list[type] = []
        self.known: set[Key] = set()
        self.foreign: set[Key] = set()  # what other threads have assigned, and the run has not
        self._on_lookup, self._on_assignment = on_lookup, on_assignment
        self._thread = threading.get_ident()
        self._outside: dict[Key, Any] = {}  # what other threads see of those that the run has assigned
        self._waiting: dict[Key, Any] = {}  # the owners of those that another thread has assigned since
        self._patches = ExitStack()

    @contextmanager
    def patching(self, classes: Iterable[type]) -> Iterator[None]:
        """Patch these classes inside the block. Afterwards, make the assignments that other threads had to
        wait with.
        """
        try:
            with self._patches:
                self._patches.enter_context(patched(nn.Module, "register_buffer", self._registering()))
                for cls in classes:
                    self.patch_class(cls)
                yield
        finally:
            self._on_lookup = self._on_assignment = None
            outside, self._outside = self._outside, {}
            while self._waiting:
                key, owner = self._waiting.popitem()
                setattr(owner, key[1], outside[key])

    def patch_class(self, cls: type) -> bool:
        """Patch one more class, and say whether its lookups will be reported.

        They are not where a class has its own way to look attributes up, which may go round the usual one.
        """
        if not issubclass(cls, nn.Module) and hasattr(cls, "__getattr__"):
            return False
        found: Any = cls.__getattribute__
        if type(found) is not types.WrapperDescriptorType:
            return getattr(found, "patched_by", None) is self
        if "__getattribute__" in vars(cls):
            return False
        try:
            self._patches.enter_context(patched(cls, "__getattribute__", self._look_up_for(cls)))
        except TypeError:  # its metaclass is native, as pybind11's is
            return False
        self._patches.enter_context(patched(cls, "__setattr__", self._assign_for(cls)))
        self.classes.append(cls)
        return True

    def _look_up_for(self, cls: Any) -> Callable[[Any, str], Any]:
        def look_up(owner: Any, name: str) -> Any:
            key = id(owner), name
            if self._thread != threading.get_ident():
                if (value := self._outside.get(key, self)) is _ABSENT:
                    raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")
                if value is not self:
                    return value
            elif key not in self.known and self._on_lookup:
                self._on_lookup(owner, name, sys._getframe(1))
            return super(cls, owner).__getattribute__(name)

        look_up.patched_by = self  # type: ignore[attr-defined]
        return look_up

    def _assign_for(self, cls: Any) -> Callable[[Any, str, Any], None]:
        own = vars(cls).get("__setattr__")

        def assign(owner: Any, name: str, value: Any) -> None:
            if not self._lets_through(owner, name, value):
                return
            if own is None:
                super(cls, owner).__setattr__(name, value)
            else:
                own(owner, name, value)

        return assign

    def _registering(self) -> Callable[..., None]:
        original = nn.Module.register_buffer

        def register_buffer(self_: nn.Module, name: str, tensor: Any, persistent: bool = True) -> None:
            if self._lets_through(self_, name, tensor):
                original(self_, name, tensor, persistent)

        return register_buffer

    def _lets_through(self, owner: Any, name: str, value: Any) -> bool:
        """Takes note of an assignment. Another thread's waits, if the run has made one there."""
        key, namespace = (id(owner), name), namespace_of(owner)
        if not isinstance(namespace, dict):
            namespace = {}
        registries = [namespace.get(item, {}) for item in REGISTRIES] if isinstance(owner, nn.Module) else []
        keys = {(id(item), name) for item in (owner, namespace, *registries)}
        if self._thread != threading.get_ident():
            if key in self._outside:
                self._outside[key], self._waiting[key] = value, owner
                return False
            self.foreign |= keys
            return True
        self.foreign -= keys
        if self._on_assignment:
            self._on_assignment(owner, name)
        if (
            key not in self._outside
            and threading.active_count() > 1
            and not isinstance(owner, threading.local)
        ):
            default = inspect.getattr_static(type(owner), name, _ABSENT)
            before = next((item[name] for item in (namespace, *registries) if name in item), default)
            if not inspect.isdatadescriptor(default):
                self._outside[key] = _ABSENT if before is default and hasattr(default, "__get__") else before
        return True
