"""A breadth-first search of the heap from the user's names, to the tensors that each name keeps."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

import torch

from lastuse.diagnose.retained.links import ANY_ITEM, link, links
from lastuse.diagnose.retained.references import (
    ATOMS,
    closure,
    gradient_of,
    is_anchor_type,
    python_referents,
    referents,
    storage_keys,
    variables_of,
    viewed_bytes,
)
from lastuse.diagnose.tensors import is_tensor, tensors_in
from lastuse.internals import BUFFERS, PARAMETERS
from lastuse.support.user_code import Origin, namespace_origin, origin_of


@dataclass(frozen=True)
class _Variable:
    """A variable of the user's, as a root of the search."""

    name: str


@dataclass
class Retainer:
    """A place that keeps tensors: `direct` are their storages, `keys` those and their graphs' too."""

    name: str
    is_variable: bool
    direct: list[int]
    keys: list[int]
    viewed: dict[int, int] = field(default_factory=dict)  # of each of `direct`, the bytes that are in view


class Heap:
    """A snapshot of what the user's variables and modules lead to, by the shortest chains.

    It keeps all that alive.
    """

    def __init__(self) -> None:
        self.parents: dict[int, Any] = {}
        self._objects: list[Any] = []
        self._holds: list[tuple[Any, Any]] = []
        self._names: dict[int, str] = {}
        self._anchor_types: dict[type, bool] = {dict: False}
        self._frames = _running_frames()
        self._modules = [(name, each) for name, each in list(sys.modules.items()) if _is_module(each)]
        self._add_user_variables(
            [frame for frame in self._frames if origin_of(frame) is not Origin.MACHINERY]
        )
        for name, module in self._modules:
            self.parents.setdefault(id(module), _Variable(name))
            self.parents.setdefault(id(_namespace(module)), module)
        self._add_modules(users=True)
        self._search(0)

    def search_libraries(self) -> None:
        """Go on from the installed modules, and then from the other running frames. This is the slow part."""
        searched = len(self._objects)
        self._add_modules(users=False)
        self._search(searched)
        searched = len(self._objects)
        for frame in self._frames:
            if origin_of(frame) is Origin.MACHINERY and frame.f_code.co_name != "<module>":
                self._add_variables(variables_of(frame), f"<{frame.f_code.co_name}>.")
        self._search(searched)

    def holders(self) -> Iterator[Retainer]:
        """List the holders of tensors, nearest first. The items of one container have one holder."""
        groups: dict[str, list[tuple[Any, Any]]] = {}
        for owner, anchor in self._holds:
            groups.setdefault(self._general_name(owner, anchor), []).append((owner, anchor))
        for name, holds in groups.items():
            anchors = [anchor for _, anchor in holds]
            keys = storage_keys(closure(anchors, self.parents).values())
            if keys:
                exact = self._exact_name(*holds[0]) if len(holds) == 1 and ANY_ITEM in name else name
                viewed = viewed_bytes(anchors)
                yield Retainer(exact, type(holds[0][0]) is _Variable, list(viewed), keys, viewed)

    def training_state(self) -> set[int]:
        """The storages of gradients, optimizer state, and the weights of models that have a plain name."""
        state: list[Any] = []
        kinds = set(map(type, self._objects))
        wanted = {k for k in kinds if issubclass(k, torch.Tensor | torch.nn.Module | torch.optim.Optimizer)}
        for value in (value for value in self._objects if type(value) in wanted):
            if is_tensor(value):
                state.append(gradient_of(value))
            elif issubclass(type(value), torch.optim.Optimizer):
                state += tensors_in(vars(value).get("state"), depth=4)
                if self._is_named(value):
                    state += tensors_in(vars(value).get("param_groups"))
            elif self._is_named(value):
                state += tensors_in([vars(value).get(PARAMETERS), vars(value).get(BUFFERS)])
        return set(storage_keys(state))

    def _is_named(self, value: Any) -> bool:
        """Whether attributes alone lead to it, with no container, cache or traceback on the way."""
        return not set("[<") & set(self._name_of(value))

    def _add_user_variables(self, frames: list[FrameType]) -> None:
        namespaces = [frame.f_globals for frame in frames]
        if (main := sys.modules.get("__main__")) is not None:
            namespaces.append(vars(main))
        for frame in frames:
            if not any(frame.f_code.co_name == "<module>" and frame.f_locals is each for each in namespaces):
                self._add_variables(variables_of(frame))
        for namespace in namespaces:
            if id(namespace) not in self.parents:
                self.parents[id(namespace)] = None
                self._add_variables(namespace)

    def _add_variables(self, variables: dict[str, Any], prefix: str = "") -> None:
        for name, value in list(variables.items()):
            if not _is_module(value):
                self._reach(_Variable(f"{prefix}{name}"), value)

    def _add_modules(self, users: bool) -> None:
        for _, module in self._modules:
            namespace = _namespace(module)
            is_users = "__file__" in namespace and namespace_origin(namespace) is Origin.USER
            if self.parents[id(namespace)] is not None and is_users == users:
                self._objects.append(namespace)

    def _reach(self, owner: Any, value: Any) -> None:
        kind = type(value)
        if kind not in self._anchor_types:
            self._anchor_types[kind] = is_anchor_type(kind)
        if self._anchor_types[kind]:
            self._holds.append((owner, value))
        if id(value) not in self.parents:
            self.parents[id(value)] = owner
            self._objects.append(value)

    def _search(self, position: int) -> None:
        """Graphs are left for `holders`, so that each is charged to every tensor that leads to it."""
        objects, parents, anchor_types = self._objects, self.parents, self._anchor_types
        while position < len(objects):
            owner = objects[position]
            position += 1
            if not anchor_types[type(owner)]:
                targets = python_referents(owner)
            elif is_tensor(owner):
                targets = [target for target in referents(owner) if not is_anchor_type(type(target))]
            else:
                continue
            for target in targets:
                kind = type(target)
                if kind not in ATOMS and (id(target) not in parents or anchor_types.get(kind)):
                    self._reach(owner, target)

    def _path(self, value: Any) -> list[Any]:
        """From a variable to the value."""
        path = [value]
        while type(path[-1]) is not _Variable:
            path.append(self.parents[id(path[-1])])
        return path[::-1]

    def _exact_name(self, owner: Any, target: Any) -> str:
        variable, *path = [*self._path(owner), target]
        return str(variable.name) + "".join(links(path))

    def _general_name(self, owner: Any, target: Any) -> str:
        if type(owner) is _Variable:
            return owner.name
        return self._name_of(owner) + link(self.parents[id(owner)], owner, target, exact=False)

    def _name_of(self, value: Any) -> str:
        if id(value) not in self._names:
            for step in self._path(value)[1:]:
                if id(step) not in self._names:
                    self._names[id(step)] = self._general_name(self.parents[id(step)], step)
        return self._names[id(value)]


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _namespace(module: ModuleType) -> Any:
    """Without waking a lazy module."""
    return ModuleType.__getattribute__(module, "__dict__")


def _running_frames() -> list[FrameType]:
    """Of every thread, innermost first, less lastuse's own."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    frames = (frame for stack in stacks for frame, _ in stack)
    return [frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith("lastuse.")]
