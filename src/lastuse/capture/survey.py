"""Find what a model holds before it runs: its tensors, and the containers that its Python may change.

The search covers modules, the objects that they hold, and the closures, globals and classes of the user's
code. It stops at some depth and size, since a model may hold its whole trainer. What a run reads beyond that
is found by `reads.py`.
"""

from __future__ import annotations

import logging
import types
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from torch import nn

from lastuse.capture.code_names import mentions
from lastuse.capture.containers import (
    BARE_COLLECTIONS,
    COLLECTIONS,
    Container,
    Names,
    containers_in,
    entries,
    holder_of,
)
from lastuse.capture.reachable import ATOMS, cells_of, holds_state, is_infrastructure, parts_of, wrapped_model
from lastuse.capture.trees import is_value
from lastuse.internals import GLOBAL_HOOKS, REGISTRIES
from lastuse.memory.tensor import StoredTensor
from lastuse.support.user_code import Origin, origin_of

_DEEPEST = 5  # objects that are not modules, one inside another
_LONGEST = 20_000
_NOT_SEARCHED = (torch.Tensor, types.ModuleType, logging.Logger, torch.optim.Optimizer)


def is_ordinary(item: object) -> bool:
    """Whether it is a dense tensor that can be an input of a program."""
    if not isinstance(item, torch.Tensor):
        return False
    return (type(item) in (torch.Tensor, StoredTensor) or isinstance(item, nn.Parameter)) and _is_dense_data(
        item
    )


def _is_dense_data(tensor: torch.Tensor) -> bool:
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not special and not nn.parameter.is_lazy(tensor)


def _is_leaf(item: object) -> bool:
    return isinstance(item, torch.Tensor) or is_value(item)


class Survey:
    """The containers and tensors that can be reached from some roots, or from `more` containers by path."""

    def __init__(self, roots: Iterable[Any], more: Iterable[tuple[Container, str]] = ()) -> None:
        self.containers: list[Container] = []
        self.paths: list[str] = []
        self.holders: dict[int, Container] = {}  # the first container of each, by `id`
        self.objects: dict[int, Any] = {}
        self.modules: dict[int, str] = {}  # the path of each, by `id`
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []
        self._known: set[int] = set()  # the `id` of each tensor
        for root in (*roots, *GLOBAL_HOOKS):
            self._visit(root, "", 0)
        for container, path in more:
            self.objects[id(container)] = container
            self._hold(container, path, _DEEPEST - 1)

    def covers(self, container: Container, key: Any) -> bool:
        """Whether one of the containers has this entry of another, or would have."""
        own = self.holders.get(id(holder_of(container)))
        return own is not None and (not isinstance(own, Names) or own.names is None or key in own.names)

    def _visit(self, item: Any, path: str, depth: int) -> None:
        is_collection = (cls := type(item)) in BARE_COLLECTIONS
        if id(item) in self.objects or depth > _DEEPEST or (not is_collection and _is_leaf(item)):
            return
        self.objects[id(item)] = item
        if is_collection or holds_state(item):
            if len(item) <= _LONGEST:
                self._hold(item, path, depth)
        elif issubclass(cls, nn.Module):
            self._module(item, path)
        elif cls is types.FunctionType:
            self._function(item, depth)
        elif issubclass(cls, type):
            if origin_of(item) is Origin.USER:
                self._hold(item, item.__name__, depth + 1)
                self._visit(item.__bases__, path, depth)
        elif cls is Names:
            self._hold(item, path, depth)
        elif (parts := parts_of(item)) is not None:
            for part in islice(parts, _LONGEST):
                self._visit(part, path, depth)
        elif not issubclass(cls, _NOT_SEARCHED) and not is_infrastructure(cls.__module__):
            self._visit(cls, path, depth)
            for container in containers_in(item):
                if not isinstance(container, COLLECTIONS) or len(container) <= _LONGEST:
                    self._hold(container, path, depth + (container is not item))

    def _module(self, module: nn.Module, path: str) -> None:
        if (inner := wrapped_model(module)) is not None:
            return self._visit(inner, path, 0)
        self.modules[id(module)] = path
        for name in REGISTRIES:
            self._visit(vars(module).get(name), path, 0)
        self._hold(Names(vars(module), None), path, 0)
        return self._visit(type(module), path, 0)

    def _function(self, function: types.FunctionType, depth: int) -> None:
        for name, cell in cells_of(function):
            if id(cell) not in self.objects:
                self.objects[id(cell)] = cell
                self._hold(cell, name, depth + 1)
        if origin_of(function) is Origin.USER:
            self._visit((function.__defaults__, function.__kwdefaults__), "", depth + 1)
            self._hold(vars(function), function.__name__, depth + 1)
            named, namespace = mentions(function.__code__), function.__globals__
            self._hold(used := Names(namespace, set(named.globals)), "", depth + 1)
            values = [*entries(used).values(), *named.imported(namespace).values()]
            self._python_modules(values, named.attributes, depth, set())

    def _python_modules(
        self, values: Iterable[Any], names: frozenset[str], depth: int, seen: set[int]
    ) -> None:
        for value in values:
            if (
                isinstance(value, types.ModuleType)
                and id(value) not in seen
                and origin_of(value) is Origin.USER
            ):
                seen.add(id(value))
                self._hold(used := Names(vars(value), set(names)), value.__name__, depth + 1)
                self._python_modules(entries(used).values(), names, depth, seen)

    def _hold(self, container: Container, path: str, depth: int) -> None:
        self.containers.append(container)
        self.paths.append(path)
        self.holders.setdefault(id(holder_of(container)), container)
        for key, value in entries(container).items():
            if type(value) in ATOMS:
                continue
            name = f"{path}.{key}".strip(".")
            if not is_ordinary(value):
                self._visit(value, name, depth)
            elif id(value) not in self._known:
                self._known.add(id(value))
                self.tensors.append(value)
                self.names.append(name)
                self._hold(vars(value), name, depth + 1)
