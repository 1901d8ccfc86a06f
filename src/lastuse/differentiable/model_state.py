"""A model's Python objects as they were at a call, so that its code can later run as it would have then."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lastuse.capture.capture import Capture
from lastuse.capture.containers import Container, Entries, difference, entries, restore
from lastuse.jit.dispatcher import Dispatcher

_ANY = object()  # stands for a tensor that the call replaces unread


class ModelState:
    """The entries of every container that a capture has read: modes, hooks, parameters and attributes.

    A tensor that the call replaces unread is not held, since it may hold the graph of the call before.
    """

    def __init__(self, capture: Capture) -> None:
        guard = capture.state
        self._containers = guard.containers  # a new list whenever the guard finds something touched
        self._changed = [effect.container for effect in capture.effects if effect.argument is None]
        self._entries = [
            {key: _ANY if guard.discards((at, key)) else item for key, item in entries(container).items()}
            for at, container in enumerate(self._containers)
        ]

    @staticmethod
    def of(capture: Capture, dispatcher: Dispatcher) -> ModelState:
        """Record the state as it is now. Calls share one record for as long as the guard finds nothing
        touched.
        """
        known: ModelState | None = dispatcher.model_states.get(capture)
        if known is None or known._containers is not capture.state.containers:
            known = dispatcher.model_states[capture] = ModelState(capture)
        return known

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put the objects back as they were at the call, inside a block.

        Afterwards the objects are as they are now, whatever the model's code has done to them.
        """
        containers = [*self._containers, *self._changed]
        now = list(map(entries, containers))
        try:
            _fill(self._containers, self._entries)
            yield
        finally:
            _fill(containers, now)


def _fill(containers: Sequence[Container], contents: Sequence[Entries]) -> None:
    for container, content in zip(containers, contents, strict=True):
        found = entries(container)
        wanted = {key: found.get(key) if item is _ANY else item for key, item in content.items()}
        changed, removed = difference(found, wanted)
        restore(container, wanted, [*changed, *removed])
        if isinstance(container, dict) and list(entries(container)) != list(wanted):  # as hooks run in order
            restore(container, {}, list(wanted))
            restore(container, wanted, list(wanted))
