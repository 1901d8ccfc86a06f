"""Undo or refuse what a run has changed beyond the survey, as in a library's globals.

Such a change is no effect, so no planned call would repeat it.
"""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import torch

from lastuse.capture.containers import (
    Container,
    Entries,
    Fields,
    Names,
    difference,
    entries,
    holder_of,
    restore,
)
from lastuse.capture.output import WritesOutput
from lastuse.capture.placeholders import holds_placeholder
from lastuse.capture.reads import Reached, Reads
from lastuse.capture.survey import Survey
from lastuse.errors import CaptureError
from lastuse.internals import pytree

Foreign = Set[
    tuple[int, Any]
]  # the entries that another thread assigned, by their holder's `id` and their key


class BeyondSurvey(CaptureError):
    """The error for a tensor stored in `containers` that were not surveyed. Each comes with its path."""

    def __init__(self, containers: list[tuple[Container, str]]) -> None:
        super().__init__(f"the model changes {containers[0][1]} as it runs, which a planned call would skip")
        self.containers = containers


class _Change(NamedTuple):
    """The `keys` of a container that the run itself has changed. `name` is that of anyone's first change."""

    held: Reached
    name: str
    keys: list[Any]
    now: Entries

    @property
    def is_first_fill(self) -> bool:
        return all(key in self.now and _is_first_fill(self.held, key, self.now[key]) for key in self.keys)

    def undo(self, keys: list[Any]) -> None:
        restore(self.held.cls or self.held.container, self.held.before, keys)

    def container(self) -> Container:
        """One that has just these keys, if they are names."""
        found = self.held.container
        if isinstance(found, Names):
            return self.held.cls or Names(found.namespace, set(self.keys))
        return Fields(found.owner, set(self.keys)) if isinstance(found, Fields) else found


def undo_stray_changes(
    reads: Reads, survey: Survey, foreign: Foreign, error: BaseException | None
) -> BeyondSurvey | None:
    """Undo the changes of a run that has failed with `error`, or has stored a placeholder, and say where.

    What is set on first use stays, since the set-up that it stands for may not be done twice. But a flag goes
    back with the tensor that it describes, and so does one that says that a message has been written.
    """
    changes = [change for change in _changes(reads, survey, foreign) if change.keys]
    stored = [(key, change.now.get(key)) for change in changes for key in change.keys]
    has_escaped = any(holds_placeholder(entry, reads.has_reached) for entry in stored)
    if not has_escaped and error is None:
        return None
    if not has_escaped and not isinstance(error, WritesOutput):
        changes = [change for change in changes if not change.is_first_fill]
    for watch in reads.watches:
        if watch.undo is not None and not watch.holds():
            watch.undo()
    undone = []
    for change in changes:
        if keys := [key for key in change.keys if not _is_new_code(change, key, reads)]:
            change.undo(keys)
            undone.append((change.container(), change.held.path or change.name))
    return BeyondSurvey(undone) if has_escaped else None


def check_stray_changes(reads: Reads, survey: Survey, foreign: Foreign) -> str | None:
    """Name a cache or flag that the run set on first use, or that another thread changed, if there is one.

    The next capture finds it set. Any other change is undone, and refused.
    """
    filled, refused = None, None
    for change in _changes(reads, survey, foreign):
        if change.is_first_fill:
            filled = change.name
        else:
            refused = change.name
            change.undo(change.keys)
    for watch in reads.watches:
        if watch.holds():
            continue
        if watch.undo is None:
            filled = watch.path
        else:
            refused = watch.path
            watch.undo()
    if refused is not None:
        raise CaptureError(f"the model changes {refused} as it runs, which a planned call would skip")
    return filled


def _changes(reads: Reads, survey: Survey, foreign: Foreign) -> Iterator[_Change]:
    for held in reads.held:
        if not held.is_machinery and (keys := _changed_keys(held)):
            container, holder = held.container, id(holder_of(held.container))
            own = [key for key in keys if not survey.covers(container, key) and (holder, key) not in foreign]
            yield _Change(held, f"{held.path}.{keys[0]}".strip("."), own, entries(container))


def _is_new_code(change: _Change, key: Any, reads: Reads) -> bool:
    """Whether the entry registers a Python module, a class or a function."""
    entry = key, change.now.get(key)
    is_code = any(isinstance(item, types.ModuleType | type | types.FunctionType) for item in entry)
    return is_code and change.held.before.get(key) is None and not holds_placeholder(entry, reads.has_reached)


def _changed_keys(held: Reached) -> list[Any]:
    names = getattr(held.container, "names", None)
    before = held.before if names is None else {key: held.before[key] for key in held.before.keys() & names}
    changed, removed = difference(before, entries(held.container))
    return [*changed, *removed]


def _is_first_fill(held: Reached, key: Any, value: Any) -> bool:
    was_empty = held.before.get(key) is None or held.before[key] is False
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(value))
    return was_empty and not has_tensors and not isinstance(held.container, list | deque)
