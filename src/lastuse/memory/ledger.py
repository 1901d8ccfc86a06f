"""The ledger: the one owner of a device's memory, shared by all models and threads of the process.

It knows the limit, measures what the process holds, keeps the pins, and gives out the rest as reservations.
A call reserves its plan's bytes, and waits until they are free. `room.py` moves tensors out to make more.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from lastuse.memory import net, page_cache
from lastuse.memory.files import copied_pins
from lastuse.memory.net import EVERYTHING
from lastuse.memory.pins import Pins
from lastuse.memory.records import Record
from lastuse.memory.spaces import GpuSpace, HostSpace, Space
from lastuse.memory.turns import Claim, Turns
from lastuse.plan.process import BESIDE_BUFFERS, BUFFER_BYTES, room_for_pins
from lastuse.plan.room import Room

_AMPLE = 4  # a tensor is kept in memory while the limit leaves this many times its size free


class Ledger:
    """The accounts of one device."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.limit_bytes: int | None = None  # the smallest in force; `limits.py` sets it
        self.has_warned = False  # of memory that is not torch's, under this limit
        self.pins, self.turns = Pins(), Turns(lambda needed: not self.lacking_bytes(needed))
        self._models: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self.eager_threads: set[int] = set()  # those that have used weights between plans

    @property
    def models(self) -> list[nn.Module]:
        """The models that are compiled or applied. Another thread may be adding one."""
        return [model for reference in self._models.valuerefs() if (model := reference()) is not None]

    def add_models(self, models: Iterable[nn.Module]) -> None:
        """Register models whose weights may be moved to make room."""
        self._models.update({id(model): model for model in models})

    @property
    def has_net(self) -> bool:
        """Whether code that has no plan is bounded too."""
        return self.limit_bytes is not None and self is HOST_LEDGER and net.is_loaded()

    def set_limit(self, limit_bytes: int | None) -> None:
        """Put a new limit in force, or none."""
        self.has_warned &= limit_bytes == self.limit_bytes
        if self is HOST_LEDGER and limit_bytes != self.limit_bytes:
            page_cache.start_afresh(is_limited=limit_bytes is not None)
        self.limit_bytes = limit_bytes
        self.enforce()

    def enforce(self) -> None:
        """Tell the net the limit and the reserved bytes.

        The net warns of memory that is not torch's only while there is no model whose calls would.
        """
        with self.pins.lock:  # so that no thread has the last word with older figures
            self.space.enforce(self.limit_bytes, self.turns.reserved_bytes, warns=not self._models)

    def held_bytes(self) -> int:
        """What the device holds besides pins, measured now."""
        return self.space.held_bytes(self.pins.bytes)

    def room(self, is_warm: bool = False) -> Room:
        """Measure the room that a plan has now. One that `is_warm` has run, and needs a smaller margin."""
        limit = EVERYTHING if self.limit_bytes is None else self.limit_bytes
        buffers = BUFFER_BYTES if self is HOST_LEDGER and not page_cache.is_used() else 0
        share = self.space.spare_share
        return Room(limit, self.held_bytes(), spare_share=share, is_warm=is_warm, buffer_bytes=buffers)

    def lacking_bytes(self, needed_bytes: int, is_warm: bool = True) -> int:
        """Return by how much a need does not fit. Idle arenas are released first, if that matters."""
        if needed_bytes <= self.room(is_warm).free_bytes:
            return 0
        self.space.release_idle()
        return max(needed_bytes - self.room(is_warm).free_bytes, 0)

    def is_short_of(self, needed_bytes: int) -> bool:
        """Whether a tensor of this size, which is to last, had better go to the store."""
        if (limit := self.limit_bytes) is None:
            return False
        return self.held_bytes() + self.pins.bytes + _AMPLE * needed_bytes > limit - limit // _AMPLE

    def tidy(self, thoroughly: bool = False) -> None:
        """Give back all memory that is held and not in use."""
        self.space.tidy(self.pins.bytes, thoroughly)
        self.enforce()

    def alone(self) -> AbstractContextManager[None]:
        """Wait until no call is running, and keep others waiting meanwhile: to plan, or to move weights."""
        return self.turns.taken(Claim(exclusive=True))

    @contextmanager
    def reserve(self, claim: Claim, make_room: Callable[[int], object]) -> Iterator[None]:
        """Wait for a claim's bytes, and hold them. Pins give way, and fill what is left.

        Where they are lacking even with nothing else running, `make_room` hears by how much. The call then
        goes ahead in any case, and the net catches what does not fit.
        """
        if self.limit_bytes is None:
            if claim.demand:
                self.pins.keep(claim.demand, EVERYTHING)
            yield
            return
        try:
            with self.turns.taken(claim):
                if self.turns.running == (claim,):
                    self._clear_room(claim.needed_bytes, make_room)
                self._share_out(claim)
                self.enforce()
                yield
        finally:
            self.enforce()

    def _clear_room(self, needed_bytes: int, make_room: Callable[[int], object]) -> None:
        self.space.put_away(self.pins.bytes)
        if self.lacking_bytes(needed_bytes):
            self.tidy()
            if lacking := self.lacking_bytes(needed_bytes):
                make_room(lacking)
                self.space.put_away(self.pins.bytes)

    def _share_out(self, claim: Claim) -> None:
        """Give what no call has reserved to pins. Buffers get the slack that those leave for other code."""
        with self.pins.lock:
            limit, reserved = self.limit_bytes or EVERYTHING, self.turns.reserved_bytes
            if claim.buffer_bytes:
                self.lacking_bytes(reserved + claim.buffer_bytes + BESIDE_BUFFERS)
            if lost := {pin.span[:2] for pin in copied_pins() if pin.is_lost}:
                self.pins.drop(lambda item: isinstance(item, Record) and (item.store, item.offset) in lost)
            running = [other.demand for other in self.turns.running if other.demand and other is not claim]
            held = self.held_bytes() + self.space.spare_bytes(self.limit_bytes) + reserved
            self.pins.keep(claim.demand, room_for_pins(self.limit_bytes, held), running)
            if claim.buffer_bytes:
                spare = limit - held - self.pins.bytes - BESIDE_BUFFERS
                claim.buffer_bytes = max(min(claim.buffer_bytes, spare), 0)
                claim.needed_bytes += claim.buffer_bytes


HOST_LEDGER = Ledger(HostSpace())
_ledgers = {HOST_LEDGER.space.device: HOST_LEDGER}


def ledger_of(device: torch.device) -> Ledger:
    """Any device but a CUDA one counts as the host."""
    if device.type != "cuda":
        return HOST_LEDGER
    return _ledgers.get(device) or _ledgers.setdefault(device, Ledger(GpuSpace(device)))


def ledger_for(items: Iterable[Any]) -> Ledger:
    """That of the first GPU that holds one of these, and else the host's."""
    return next(
        (ledger_of(item.device) for item in items if isinstance(item, Tensor) and item.is_cuda), HOST_LEDGER
    )


def _after_fork() -> None:
    """The other threads are gone, with whatever they had reserved or locked."""
    for ledger in _ledgers.values():
        ledger.pins.lock = threading.RLock()
        ledger.turns.keep_this_thread()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
