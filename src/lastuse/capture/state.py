"""Whether everything that a capture read, besides its arguments, is still as it was.

Tensors in the containers that it read are the model's *state*: they may be changed or replaced by like ones,
and each call reads them from where they are. So may a container or a plain object, as a recurrent model
replaces the tuple of its state in each call.
"""

from __future__ import annotations

import gc
import threading
import types
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import is_
from typing import Any, NamedTuple, TypeAlias

import torch

from lastuse.capture.containers import Container, Entries, Fields, Names, difference, entries, holder_of
from lastuse.capture.reachable import ATOMS
from lastuse.capture.reads import Reached, Reads
from lastuse.capture.stray_changes import check_stray_changes
from lastuse.capture.survey import Survey, is_ordinary
from lastuse.capture.trees import is_plain_class, is_value
from lastuse.engines.driver import driver_library
from lastuse.internals import TensorGuards

Place: TypeAlias = tuple[int, Any]  # the position of a container, and a key in it
_STATE = object()  # stands for a tensor of the state among the saved entries
_DISCARDED = object()  # and for a tensor that the run replaces unread, which is no part of the state


def metadata_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All of a tensor that a captured program may rest on, apart from its data."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return (tensor.layout, id(tensor))
    return (tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad)


class Snapshot(NamedTuple):
    """What the quick check compares by identity. Native code reads it too."""

    referrers: tuple[Any, ...]
    contents: tuple[Any, ...]  # `gc.get_referents` of those
    bindings: tuple[tuple[dict[str, Any], str, Any], ...]  # a namespace, a name in it, and its value

    def holds(self) -> bool:
        """Whether the very same objects are in the very same places."""
        if driver := driver_library.loaded:
            return bool(driver.holds(*self))
        contents = gc.get_referents(*self.referrers)
        return (
            len(contents) == len(self.contents)
            and all(map(is_, contents, self.contents))
            and all(namespace.get(name, _STATE) is value for namespace, name, value in self.bindings)
        )


@dataclass(frozen=True)
class Findings:
    """What a run has shown of the objects that it reached. An entry is its holder's `id` and its key."""

    named: list[Any] = field(default_factory=list)  # that its effects or its result name
    discarded: set[tuple[int, Any]] = field(default_factory=set)  # entries whose tensor it replaced unread
    foreign: set[tuple[int, Any]] = field(default_factory=set)  # entries that another thread assigned


class StateGuard:
    """A record of the Python objects that a capture read, which tells when one of them has changed.

    It is made once the run's effects on the surveyed containers have been undone.
    """

    def __init__(self, survey: Survey, reads: Reads, findings: Findings) -> None:
        self.containers: list[Container] = []
        self.paths: list[str] = []
        self._saved: list[Entries] = []
        self._wide: set[int] = set()
        self._discarded = findings.discarded
        surveyed = dict(zip(map(id, survey.tensors), survey.names, strict=True))
        places, owns = self._keep_all(reads, surveyed)
        self._watches = [*reads.watches, *reads.caches.watches()]
        self.tensors = [tensor for tensor in survey.tensors if id(tensor) in places]
        self.names = [surveyed[id(tensor)] for tensor in self.tensors]
        self.places = [places[id(tensor)] for tensor in self.tensors]  # where each is held
        self._owns = [owns[id(tensor)] for tensor in self.tensors]  # the container of each one's attributes
        self._pinned = list({id(tensor): tensor for tensor in reads.pinned if is_ordinary(tensor)}.values())
        self._described = list(map(metadata_of, (*self.tensors, *self._pinned)))
        self._fixed = reads.fixed | {id(item): item for item in findings.named}
        self._index()
        self._remember()
        # If something is set for good, the capture serves one call only.
        self._filled = check_stray_changes(reads, survey, findings.foreign)

    @staticmethod
    def of_tensors(model: torch.nn.Module) -> StateGuard:
        """The guard of a program that reads a model's parameters and buffers, and nothing else."""
        return StateGuard(Survey([model]), Reads([model], lambda cls: True), Findings())

    def _keep_all(
        self, reads: Reads, surveyed: dict[int, str]
    ) -> tuple[dict[int, list[Place]], dict[int, int]]:
        """For each tensor by its `id`, where it is held, and which container has its own attributes."""
        places: dict[int, list[Place]] = {}
        owns: dict[int, int] = {}
        for at, held in enumerate(reads.held):  # which grows by the attributes of tensors
            for key, tensor in self._keep(held, surveyed):
                if id(tensor) not in places:
                    owns[id(tensor)] = len(reads.held)
                    reads.tensor_attributes(tensor, surveyed.get(id(tensor), held.path))
                places.setdefault(id(tensor), []).append((at, key))
                if id(tensor) not in surveyed:
                    reads.pinned.append(tensor)
        return places, owns

    def _keep(self, held: Reached, surveyed: dict[int, str]) -> list[tuple[Any, torch.Tensor]]:
        """Returns the tensors in the container."""
        container = held.container
        if held.is_wide:
            self._wide.add(len(self.containers))
            container = Names(container.namespace, container.names & container.namespace.keys())
        found = entries(container)
        self.containers.append(container)
        self.paths.append(held.path)
        if self._discarded:
            holder = id(holder_of(container))
            found.update({key: _DISCARDED for key in found if (holder, key) in self._discarded})
        self._saved.append({key: _STATE if id(value) in surveyed else value for key, value in found.items()})
        return [(key, value) for key, value in found.items() if isinstance(value, torch.Tensor)]

    def _index(self) -> None:
        """Find the objects that the run reached, and those of them for which a like one would do."""
        values = {
            id(item): item for saved in self._saved for item in saved.values() if type(item) not in ATOMS
        }
        holders = {id(holder_of(container)) for container in self.containers}
        self.reached = values.keys() | self._fixed.keys()  # by `id`
        self._movable = {
            key for key in (values.keys() & holders) - self._fixed.keys() if _can_move(values[key])
        }

    def discards(self, place: Place) -> bool:
        """Whether the run replaces the tensor at this place without reading it."""
        return self._saved[place[0]].get(place[1]) is _DISCARDED

    def _remember(self) -> None:
        """Prepare the quick check: the very same objects, in the very same places."""
        referrers, bindings, self._locals = {}, [], []
        for at, container in enumerate(self.containers):
            if at in self._wide:
                bindings += [(container.namespace, *entry) for entry in entries(container).items()]
            elif isinstance(referrer := holder_of(container), threading.local):
                self._locals.append((container, entries(container)))
            else:
                referrers[id(referrer)] = referrer
        contents = gc.get_referents(*referrers.values())
        self.snapshot = Snapshot(tuple(referrers.values()), tuple(contents), tuple(bindings))
        shapes = [list(item.shape) for item in self.tensors]
        strides = [list(item.stride()) for item in self.tensors]
        self._guards = TensorGuards(*self.tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)  # type: ignore[arg-type]

    @property
    def needs_asking(self) -> bool:
        """Whether there is more to check than `snapshot` and `tensors`."""
        return bool(self._filled or self._watches or self._locals or self._pinned)

    def answers_alike(self) -> bool:
        """Whether the part of the quick check holds that only Python can make."""
        return (
            self._filled is None
            and all(item.holds() for item in self._watches)
            and not any(any(difference(last, entries(container))) for container, last in self._locals)
            and list(map(metadata_of, self._pinned)) == self._described[len(self.tensors) :]
        )

    def is_untouched(self) -> bool:
        """Whether the quick check holds. If it does not, `change` decides."""
        return self.snapshot.holds() and self._guards.check(*self.tensors) and self.answers_alike()

    def change(self) -> str | None:
        """Name something that has changed so that the capture is stale, or renew `tensors` and give None."""
        if stale := self._filled or next((item.path for item in self._watches if not item.holds()), None):
            return stale
        containers, now, moved = self._follow()
        tensors: list[Any] = []
        for (at, key), own in zip((places[0] for places in self.places), self._owns, strict=True):
            tensors.append(tensor := now[at].get(key))
            if is_ordinary(tensor) and vars(tensor) is not containers[own].namespace:
                containers[own] = Names(vars(tensor), containers[own].names)
                now[own] = entries(containers[own])
        if name := self._changed_entry(now, moved) or self._changed_tensor(now, tensors):
            return name
        if moved:
            others = self.reached - moved.keys()
            if len({*map(id, moved.values())} - others) < len(moved):
                return "a shared object"
            self._saved = [
                {key: moved.get(id(item), item) for key, item in old.items()} for old in self._saved
            ]
        self.containers, self.tensors = containers, tensors
        if moved:
            self._index()
        self._remember()
        return None

    def _follow(self) -> tuple[list[Container], list[Entries], dict[int, Any]]:
        """The containers and their entries as they are now, and what has taken each replaced one's place."""
        containers, now, moved = [], [], dict[int, Any]()
        for container, saved in zip(self.containers, self._saved, strict=True):  # each after its parent
            if moved and id(holder_of(container)) in moved:
                container = _with_holder(container, moved[id(holder_of(container))])
            containers.append(container)
            now.append(found := entries(container))
            for key, old in saved.items():
                if id(old) in self._movable and (new := found.get(key)) is not old and type(new) is type(old):
                    moved.setdefault(id(old), new)
        return containers, now, moved

    def _changed_entry(self, now: Iterable[Entries], moved: dict[int, Any]) -> str | None:
        for container, found, saved, path in zip(self.containers, now, self._saved, self.paths, strict=True):
            if isinstance(container, dict) and len(found) == len(saved) and list(found) != list(saved):
                return f"the keys of {path}"
            for key in (*found, *saved):
                if key not in found or key not in saved or not _is_alike(saved[key], found[key], moved):
                    return f"{path}.{key}".strip(".")
        return None

    def _changed_tensor(self, now: list[Entries], tensors: list[Any]) -> str | None:
        pinned = set(map(id, self._pinned))
        for old, new, places, name in zip(self.tensors, tensors, self.places, self.names, strict=True):
            if any(now[at][key] is not new for at, key in places) or (new is not old and id(old) in pinned):
                return name
        names = [*self.names, *["a tensor"] * len(self._pinned)]
        for tensor, described, name in zip((*tensors, *self._pinned), self._described, names, strict=True):
            if metadata_of(tensor) != described:
                return name
        return "a shared tensor" if len(set(map(id, tensors))) < len(tensors) else None


def _is_alike(saved: Any, found: Any, moved: dict[int, Any]) -> bool:
    if saved is _STATE or saved is _DISCARDED:
        return is_ordinary(found)
    if id(saved) in moved:
        return found is moved[id(saved)]
    if saved is found or type(saved) is not type(found):
        return saved is found
    if isinstance(saved, tuple):
        return len(saved) == len(found) and all(
            _is_alike(*pair, moved) for pair in zip(saved, found, strict=True)
        )
    return (is_value(saved) and repr(saved) == repr(found)) or (
        isinstance(saved, types.MethodType) and saved == found
    )


def _can_move(item: Any) -> bool:
    """Whether its containers show all that the run could find in it."""
    cls: Any = type(item)
    return issubclass(cls, tuple | deque) or (is_plain_class(cls) and not issubclass(cls, torch.nn.Module))


def _with_holder(container: Container, holder: Any) -> Container:
    if isinstance(container, Names):
        return Names(holder, container.names)
    return Fields(holder, container.names) if isinstance(container, Fields) else holder
