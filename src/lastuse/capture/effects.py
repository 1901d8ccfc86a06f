"""What a model's Python code changes besides tensors: attributes that it sets, and arguments that it fills.

Such changes are undone after the capture and made again after every call. One that would differ from call
to call, such as a counter or a growing list, is refused.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lastuse.capture.containers import (
    Container,
    Entries,
    containers_in,
    difference,
    entries,
    holder_of,
    put,
    remove,
    restore,
)
from lastuse.capture.listening import Listener
from lastuse.capture.placeholders import is_module, is_placeholder, leaves_in
from lastuse.capture.stand_ins import StandIn
from lastuse.capture.survey import Survey
from lastuse.capture.symbols import SYMBOLIC, FillsCache
from lastuse.errors import CaptureError
from lastuse.internals import REGISTRIES, pytree


@dataclass(frozen=True)
class Effect:
    """A change to one container: the model's `container`, or that at position `argument` in the call's."""

    container: Container | None
    argument: int | None
    keys: tuple[Any, ...]
    removed: tuple[Any, ...]


Changes = Sequence[tuple[Effect, tuple[Any, ...]]]  # effects with their values


def argument_containers(nodes: Sequence[Any]) -> list[Container]:
    """List the containers of a call's mutable arguments, in the order in which effects number them."""
    return [container for node in nodes for container in containers_in(node)]


def replay(
    effects: Sequence[Effect], values: Sequence[Sequence[Any]], arguments: Sequence[Container]
) -> None:
    """Make the effects, with their values for this call."""
    for effect, new in zip(effects, values, strict=True):
        container = effect.container if effect.argument is None else arguments[effect.argument]
        for key in effect.removed:
            remove(container, key)
        for key, value in zip(effect.keys, new, strict=True):
            put(container, key, value)


class SetUp(CaptureError):
    """The error for a model that stores a function it has made. `changes` are its effects without tensors."""

    def __init__(self, changes: Changes) -> None:
        super().__init__("the model returns or stores a function that it makes as it runs")
        self.changes = changes


@contextmanager
def applied_for_good(changes: Changes) -> Iterator[None]:
    """Make the changes for good, unless the block fails."""
    saved = [entries(effect.container) for effect, _ in changes]
    try:
        replay([effect for effect, _ in changes], [values for _, values in changes], ())
        yield
    except BaseException:
        for (effect, _), before in zip(changes, saved, strict=True):
            restore(effect.container, before, [*effect.keys, *effect.removed])
        raise


class _Difference(NamedTuple):
    """What a run has changed in one container."""

    container: Container
    before: Entries
    path: str
    changed: Entries
    removed: list[Any]


class EffectTracker:
    """A snapshot of the containers, made before the model runs, which afterwards gives its effects.

    What another thread changes meanwhile is no effect, and is not undone.
    """

    def __init__(self, state: Survey, arguments: Sequence[Container], listener: Listener) -> None:
        self._state, self._arguments, self._listener = state, arguments, listener
        self._saved = list(map(entries, state.containers))
        self._was_alone = threading.active_count() == 1
        self.before = list(map(entries, arguments))

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Afterwards the model's Python objects are as they were."""
        try:
            torch.clear_autocast_cache()
            yield
        finally:
            torch.clear_autocast_cache()
            for container, before, _, changed, removed in self._differences():
                restore(container, before, [*changed, *removed])

    def baselines(self) -> Iterator[tuple[Container, Entries]]:
        """Each of the model's containers, with the entries to which it will be put back."""
        return zip(self._state.containers, self._saved, strict=True)

    def changes(self) -> tuple[list[Effect], list[tuple[Any, ...]]]:
        """Find the effects so far and their values. One that cannot be repeated is refused."""
        found: list[tuple[Effect, Entries]] = []
        overwritten: dict[int, list[str]] = {}
        for holder, name in sorted(self._listener.overwritten):
            overwritten.setdefault(holder, []).append(name)
        for container, before, path, changed, removed in self._differences(overwritten.keys()):
            names = overwritten.get(id(holder_of(container)), [])
            counted = {key: value for key, value in changed.items() if key not in names}
            _check_repeatable(container, before, counted, removed, path)
            if names:  # even with the value that it had, which no guard checks
                changed = {
                    key: value for key, value in entries(container).items() if key in {*changed, *names}
                }
            found.append((Effect(container, None, tuple(changed), tuple(removed)), changed))
        for position, (container, before) in enumerate(zip(self._arguments, self.before, strict=True)):
            changed, removed = difference(before, entries(container))
            found.append((Effect(None, position, tuple(changed), tuple(removed)), changed))
        found = [(effect, changed) for effect, changed in found if changed or effect.removed]
        for effect, _ in found:
            _check_keys(effect.keys)
        return [effect for effect, _ in found], [tuple(changed.values()) for _, changed in found]

    def replaced(self, effects: Sequence[Effect]) -> Iterator[tuple[Container, Any, Any]]:
        """Yield the container, the key and the old value of each entry that the effects set.

        A module's tables of parameters, buffers and submodules are left out.
        """
        saved = dict(zip(map(id, self._state.containers), self._saved, strict=True))
        modules = map(self._state.objects.get, self._state.modules if effects else ())
        tables = {id(vars(module).get(name)) for module in modules for name in REGISTRIES}
        for effect in effects:
            if id(effect.container) not in tables:
                yield from (
                    (effect.container, key, saved[id(effect.container)].get(key)) for key in effect.keys
                )

    def _differences(self, also: Collection[int] = ()) -> Iterator[_Difference]:
        """The run's own changes to each container that has any, or whose holder is among `also`."""
        state = self._state
        for container, before, path in zip(state.containers, self._saved, state.paths, strict=True):
            changed, removed = difference(before, entries(container))
            if (changed or removed) and not self._was_alone:
                changed = {
                    key: item for key, item in changed.items() if self._is_own(container, path, key, item)
                }
                removed = [key for key in removed if self._is_own(container, path, key, None)]
            if changed or removed or (also and id(holder_of(container)) in also):
                yield _Difference(container, before, path, changed, removed)

    def _is_own(self, container: Container, path: str, key: Any, value: Any) -> bool:
        if any(isinstance(leaf, StandIn) for leaf in pytree.tree_leaves(value)):
            return True
        if (id(holder_of(container)), key) in self._listener.attributes.foreign:
            return False
        is_in_tensor = any(f"{path}.".startswith(f"{name}.") for name in self._state.names)  # so not heard
        return is_in_tensor or self._listener.reads.could_change(container, key)


def _check_keys(keys: tuple[Any, ...]) -> None:
    """The values of an effect are made anew in each call, but its keys are kept."""
    compound = [key for key in keys if type(key) is not str and type(key) is not int]
    for leaf in leaves_in(compound, is_module):
        if type(leaf) in SYMBOLIC:
            raise FillsCache("the model stores something under a number that varies")
        if is_placeholder(leaf):
            raise CaptureError("the model stores something under a tensor, which a planned call would skip")


def _check_repeatable(
    container: Container, before: Entries, changed: Entries, removed: list[Any], path: str
) -> None:
    if isinstance(container, list | deque) and (removed or changed.keys() - before.keys()):
        raise CaptureError(
            f"the model changes the length of the Python list {path or 'that it holds'} as it runs, which a "
            "planned call would skip; return the values instead, or name the submodule in keep="
        )
    for key, value in changed.items():
        if type(value) in (int, float) and type(before.get(key)) in (int, float) and value != before[key]:
            name = f"{path}.{key}".strip(".")
            raise CaptureError(
                f"the model changes the Python number {name} as it runs, which a planned call would skip; "
                "keep it in a buffer instead"
            )
