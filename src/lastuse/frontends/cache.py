"""The captures of one model, and the choice of which sizes vary in the next."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lastuse.frontends.capture import LOCK, Capture, Target, Varying, capture
from lastuse.frontends.guards import Guard, kinds, measures, settings
from lastuse.frontends.symbols import NotSymbolic
from lastuse.frontends.trees import Flattened
from lastuse.ir.sizes import Sizes

MOST_CAPTURES = 16
_MOST_FAMILIES = 64
_SUSPICIOUS = 8  # captures for one reason, after which the user is told


@dataclass(eq=False)
class Entry:
    """`plans` belongs to whoever plans the capture."""

    family: Hashable
    capture: Capture
    guard: Guard
    plans: dict[Any, Any] = field(default_factory=dict)


@dataclass
class _History:
    """Of calls that differ only in sizes and integers: the first, and what has been seen to vary."""

    first: tuple[Any, ...]
    varying: dict[int, frozenset[int]] = field(default_factory=dict)
    failures: int = 0


class Captures:
    def __init__(self, target: Target, dynamic: bool | None) -> None:
        self.target, self._dynamic = target, dynamic
        self._entries: list[Entry] = []  # replaced, never changed, so that calls can read it without the lock
        self._histories: dict[Hashable, _History] = {}
        self._reasons: Counter[str] = Counter()
        self.count = 0

    def clear(self) -> None:
        with LOCK:
            self._entries = []
            self._histories.clear()

    def find(self, arguments: Flattened) -> tuple[Entry, Sizes]:
        """A capture that holds for the call, made now if there is none, and the values of its symbols."""
        leaves = arguments.leaves
        family, found = (arguments.spec, kinds(leaves), settings()), measures(leaves)
        for entry in self._entries:
            if entry.family == family and (sizes := entry.guard.sizes(leaves, found)) is not None:
                if entry.capture.watch.is_untouched():
                    return self._used(entry), sizes
        with LOCK:
            reason = "the arguments"
            for entry in self._entries:
                if entry.family == family and (sizes := entry.guard.sizes(leaves, found)) is not None:
                    if (change := entry.capture.watch.change()) is None:
                        return self._used(entry), sizes
                    reason = change
            self._note(reason)
            return self._add(family, arguments, found)

    def _used(self, entry: Entry) -> Entry:
        if not self._entries or self._entries[0] is not entry:
            self._entries = [entry, *(other for other in self._entries if other is not entry)][:MOST_CAPTURES]
        return entry

    def _note(self, reason: str) -> None:
        self.count += 1
        self._reasons[reason] += 1
        if self._reasons[reason] == _SUSPICIOUS and self._dynamic is not False:
            message = (
                f"lastuse has captured the model {_SUSPICIOUS} times for changes in {reason}, which is slow"
            )
            warnings.warn(
                f"{message}; pass a number that keeps changing as a tensor", RuntimeWarning, stacklevel=2
            )

    def _add(self, family: Hashable, arguments: Flattened, found: tuple[Any, ...]) -> tuple[Entry, Sizes]:
        if len(self._histories) > _MOST_FAMILIES:
            self._histories.clear()
        history = self._histories.setdefault(family, _History(found))
        varying = self._varying(history, found) if history.failures < 2 else {}
        if varying:
            try:
                entry = self._entry(family, arguments, varying)
                if (sizes := entry.guard.sizes(arguments.leaves, found)) is not None:
                    return self._used(entry), sizes
            except NotSymbolic:
                pass
            history.failures += 1
        return self._used(self._entry(family, arguments, {})), {}

    def _entry(self, family: Hashable, arguments: Flattened, varying: Varying) -> Entry:
        made = capture(self.target, arguments, varying)
        return Entry(family, made, Guard(made, arguments.leaves))

    def _varying(self, history: _History, found: Sequence[Any]) -> Varying:
        """A size of 0 or 1 is fixed in the capture that sees it, since code treats those apart."""
        if self._dynamic is False:
            return {}
        varying = {}
        for leaf, (first, now) in enumerate(zip(history.first, found, strict=True)):
            if type(now) is int:
                if now != first or leaf in history.varying:
                    history.varying[leaf] = frozenset()
                    varying.update({leaf: frozenset[int]()} if now >= 0 else {})
                continue
            changed = {dim for dim, size in enumerate(now[0]) if self._dynamic or size != first[0][dim]}
            history.varying[leaf] = history.varying.get(leaf, frozenset()) | changed
            if dims := frozenset(dim for dim in history.varying[leaf] if now[0][dim] > 1):
                varying[leaf] = dims
        return varying
