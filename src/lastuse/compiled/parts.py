"""Keep track of the calls that run as Python, in which the modules that they call are planned."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lastuse.jit.settings import Settings
from lastuse.jit.shared_budget import SharedBudget
from lastuse.support.user_code import warn


class _OfThread(threading.local):
    """The state of one thread's calls."""

    shared: SharedBudget | None = None
    is_unplanned = False


class EagerParts:
    """The calls of one model that are running as Python, and the places that the user has been told of."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._local = _OfThread()
        self._most_backwards = 0  # of the parts in any one call
        self._told: set[str] = set()
        self._carriers: list[weakref.ref[Any]] = []  # what the last such call took or gave, such as a cache
        self._carried: tuple[str, ...] = ()  # the places that ran as Python in it
        self.of_earlier_calls: tuple[str, ...] = ()  # those, while the latest call goes on from it

    @property
    def shared(self) -> SharedBudget | None:
        """The budget of this thread's outermost such call."""
        return self._local.shared

    @property
    def is_unplanned(self) -> bool:
        """Whether this thread is in a call that runs without any plans."""
        return self._local.is_unplanned

    def note_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Find out whether a call goes on from one that ran as Python, as a token does from its prompt."""
        if self._carried and not self.shared:
            alive = {id(item) for carrier in self._carriers if (item := carrier()) is not None}
            goes_on = not alive.isdisjoint(map(id, (*args, *kwargs.values())))
            self.of_earlier_calls = self._carried if goes_on else ()

    def note_objects(self, shared: SharedBudget, objects: Iterable[Any]) -> None:
        """Remember the arguments and results, other than tensors, of a call that has run as Python."""
        self._carried = tuple(dict.fromkeys((*self.of_earlier_calls, *shared.eager_parts)))
        self._carriers = [
            weakref.ref(item)
            for item in objects
            if type(item).__weakrefoffset__ and not isinstance(item, torch.Tensor) and not callable(item)
        ]

    @contextmanager
    def unplanned(self) -> Iterator[None]:
        """Run a block of this thread without any plans."""
        outer, self._local.is_unplanned = self._local.is_unplanned, True
        try:
            yield
        finally:
            self._local.is_unplanned = outer

    @contextmanager
    def running(self, part: str, is_told: bool = False) -> Iterator[SharedBudget]:
        """Run a block as Python, and give the budget that its planned parts share.

        `part` says where and why. The warning waits until eager has shown that the call is sound.
        """
        outer = self.shared
        self._local.shared = shared = outer or SharedBudget(self._settings, self._most_backwards == 1)
        shared.eager_parts[part] = None
        try:
            yield shared
        finally:
            self._local.shared = outer
            self._most_backwards = max(self._most_backwards, shared.backwards)
        if part not in self._told and not (is_told or self._settings.unasked):
            self._told.add(part)
            warn(
                f"lastuse cannot capture {part}. The code around that line runs as Python, which no "
                "budget bounds, and the modules that it calls are planned; whole=True makes this an error"
            )
