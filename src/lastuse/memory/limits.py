"""The limits that users set, by `memory=` and by `lastuse.limit`. Of those in force, the smallest holds."""

from __future__ import annotations

import gc
import weakref
from dataclasses import dataclass

from lastuse.devices.cpu import arena
from lastuse.errors import UsageError
from lastuse.memory.ledger import HOST_LEDGER, Ledger
from lastuse.memory.resuming import bound_loaded_state
from lastuse.support.units import parse_memory


@dataclass
class _Entry:
    """One limit on one device."""

    bytes: int
    is_automatic: bool
    is_of_model: bool  # and so in force until the garbage collector finds that model
    was_refused: bool = False  # at its model's last call


# By the `id` of a limit, and its ledger. A call sees quickly that it is empty.
IN_FORCE: dict[tuple[int, Ledger], _Entry] = {}
_of_process: list[ProcessLimit] = []


def limit(memory: int | str) -> ProcessLimit:
    """Keep the process inside `memory` from now on, or as a context manager until the block ends.

    See `docs/memory.md`.
    """
    if (parsed := parse_memory(memory)) is None:
        raise UsageError('lastuse.limit needs a size, such as "2GiB", or "auto"')
    return ProcessLimit(parsed)


def bytes_on(ledger: Ledger, memory: int | str) -> int:
    """Turn a limit into bytes. While one "auto" is in force another is the same, and is not measured."""
    if isinstance(memory, int):
        return memory
    known = (entry.bytes for entry in _entries(ledger) if entry.is_automatic)
    return next(known, None) or ledger.space.automatic_limit()


def spread_net() -> None:
    """Build the net if need be. That takes memory, so a caller that can move weights out does so first."""
    if HOST_LEDGER.limit_bytes is not None and arena.is_available():
        HOST_LEDGER.enforce()


class ProcessLimit:
    """The limit that `lastuse.limit` sets: on the host at once, and on a GPU from the first call there."""

    def __init__(self, memory: int | str) -> None:
        self.memory = memory
        _impose(id(self), HOST_LEDGER, memory, is_of_model=False)
        _of_process.append(self)
        spread_net()

    def __enter__(self) -> ProcessLimit:
        return self

    def __exit__(self, *_: object) -> None:
        if self in _of_process:
            _of_process.remove(self)
            lift(id(self))


class ModelLimit:
    """The `memory=` of one model, which may be None. It holds on the device of the model's last call."""

    def __init__(self, memory: int | str | None) -> None:
        self.memory = memory
        self._has_served, self._occasions = False, set[str]()
        if memory is not None:
            weakref.finalize(self, lift, id(self)).atexit = False

    def impose(self, ledger: Ledger) -> None:
        """Put this limit in force on a device, beside the process's own."""
        _impose_process_limits(ledger)
        if self.memory is not None and (id(self), ledger) not in IN_FORCE:
            self.lift()
            _impose(id(self), ledger, self.memory, is_of_model=True)

    def lift(self) -> None:
        """Take this limit out of force, until the model's next call."""
        lift(id(self))

    def note_outcome(self, ledger: Ledger, is_refused: bool) -> None:
        """Record whether a call was refused. A refused limit gives way to the next one that is set."""
        self._has_served |= not is_refused
        if not self._has_served:
            self.lift()
        elif entry := IN_FORCE.get((id(self), ledger)):
            entry.was_refused = is_refused

    def forget_the_dead(self, ledger: Ledger, occasion: str) -> None:
        """Collect garbage, once for each occasion, if another model's limit is smaller than this one.

        A model has cycles, so its limit outlives the user's last reference to it.
        """
        if occasion in self._occasions:
            return
        self._occasions.add(occasion)
        own = IN_FORCE.get((id(self), ledger))
        if any(entry.is_of_model and (own is None or entry.bytes < own.bytes) for entry in _entries(ledger)):
            gc.collect()


def _impose_process_limits(ledger: Ledger) -> None:
    for other in _of_process:
        if (id(other), ledger) not in IN_FORCE:
            _impose(id(other), ledger, other.memory, is_of_model=False)


def _entries(ledger: Ledger) -> list[_Entry]:
    return [entry for (_, place), entry in IN_FORCE.copy().items() if place is ledger]


def _impose(key: int, ledger: Ledger, memory: int | str, is_of_model: bool) -> None:
    if ledger is not HOST_LEDGER or not is_of_model:  # a GPU may come under it, and has no net
        bound_loaded_state(_impose_process_limits)
    for (other, place), entry in IN_FORCE.copy().items():
        if place is ledger and entry.was_refused:
            lift(other)
    new = _Entry(bytes_on(ledger, memory), memory == "auto", is_of_model)
    is_lowest = ledger.limit_bytes is None or new.bytes < ledger.limit_bytes
    if is_lowest:
        ledger.space.prepare(new.bytes)
        ledger.pins.clear()
        ledger.space.put_away(0)
    IN_FORCE[key, ledger] = new
    _settle(ledger)


def lift(key: int) -> None:
    """Take the limit with this `id` out of force."""
    for other, ledger in IN_FORCE.copy():
        if other == key and IN_FORCE.pop((key, ledger), None) is not None:
            _settle(ledger)


def _settle(ledger: Ledger) -> None:
    ledger.set_limit(min((entry.bytes for entry in _entries(ledger)), default=None))
