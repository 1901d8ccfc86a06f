"""Making room under a limit, by moving tensors to the store. The cheapest way comes first.

A tensor that was made under the limit moves in place, which is always safe. An older one gets another
storage, which is safe only while no other thread can be inside a kernel on it.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn, optim

from lastuse.devices.table import gpus
from lastuse.internals import SUBMODULES
from lastuse.memory import access, net, scratch, spilling
from lastuse.memory.ledger import HOST_LEDGER, Ledger, ledger_for
from lastuse.memory.limits import ModelLimit, spread_net
from lastuse.memory.turns import Claim

_EXTRA_SHARE = 16  # one part of the limit in this many moves beyond what is lacking, so that moves are rare
# A thread whose innermost frame is in one of these is waiting, for a lock, a job or a connection.
_WAITING = {"threading", "queue", "selectors", "socket", "subprocess", "concurrent.futures.thread"}
_FIRST_CAPTURE_BYTES = 96 << 20  # what a first capture and plan may add to the process, imports included
_CAPTURE_BYTES = 24 << 20
_WORTH_TRYING_BYTES = 8 << 20  # tidying that frees less is no reason to plan again
_has_captured = threading.Event()


def settle_in(limit: ModelLimit, models: Sequence[nn.Module]) -> None:
    """Enter models in their device's ledger with their limit, and make room to compile them.

    Where there are no weights and a GPU is in use, only the first call says which device that is.
    """
    weights = [item for model in models for item in model.parameters()]
    if not weights and gpus():
        return
    ledger = ledger_for(weights)
    ledger.add_models(models)
    limit.impose(ledger)
    limit.forget_the_dead(ledger, "compiling")
    if ledger.limit_bytes is None:
        return
    needed = _FIRST_CAPTURE_BYTES if ledger is HOST_LEDGER else 0
    in_files = sum(item.nbytes for item in weights if access.recipe_of(item))
    if not ledger.turns.running and ledger.lacking_bytes(needed + in_files, is_warm=False):
        ledger.space.shrink_libraries()
        ledger.tidy()
    if weights and ledger.lacking_bytes(needed, is_warm=False):
        with ledger.alone():
            mover = Mover(ledger, weights, weights)
            ledger.tidy()
            if ledger.lacking_bytes(needed, is_warm=False) and mover.move_own():
                ledger.tidy()
            while (lacking := ledger.lacking_bytes(0)) and mover.take_next_step(lacking + needed):
                pass
    spread_net()


@contextmanager
def room_to_capture() -> Iterator[None]:
    """Reserve memory for a capture, which runs on the host whatever device the model is on."""
    needed = _CAPTURE_BYTES if _has_captured.is_set() else _FIRST_CAPTURE_BYTES
    with HOST_LEDGER.reserve(Claim(needed), Mover(HOST_LEDGER).move_loose):
        yield
    _has_captured.set()


class Mover:
    """The maker of room for one call, whose weights and buffers are `own`. It moves tensors to the store.

    Of those only the `fetchable` move: the call would bring any other straight back.
    """

    def __init__(self, ledger: Ledger, own: Sequence[Tensor] = (), fetchable: Sequence[Tensor] = ()) -> None:
        self.ledger, self._own, self._fetchable = ledger, own, fetchable
        self._has_tidied = self._is_spent = False

    def own_bytes(self, among: Sequence[Tensor] | None = None) -> int:
        """Return what moving the call's own weights would free."""
        chosen = set(map(id, self._fetchable if among is None else among))
        groups = self._movable(item for item in self._fetchable if id(item) in chosen)
        return 0 if self._is_spent else _total(groups)

    def other_bytes(self) -> int:
        """Return what moving other tensors would free, as far as that is quickly found."""
        planned = self._of_others(self.ledger.models, self._may_swap)
        return 0 if self._is_spent else self._loose_bytes() + _total(planned)

    def take_next_step(self, lacking_bytes: int = net.EVERYTHING) -> bool:
        """Free more in the cheapest way that is left. False if none is."""
        ledger, limit, held = self.ledger, self.ledger.limit_bytes, self.ledger.held_bytes()
        if not self._has_tidied:
            self._has_tidied = True
            ledger.tidy(thoroughly=True)
            freed = held - ledger.held_bytes()
            if ledger.limit_bytes != limit or freed >= min(lacking_bytes, _WORTH_TRYING_BYTES):
                return True
        if not self._is_spent:
            self._is_spent = not (self.move_own() if self._is_hopeless() else self._move(lacking_bytes))
        ledger.tidy()
        return not self._is_spent

    def move_loose(self, lacking_bytes: int) -> bool:
        """Move tensors that are no planned model's weights. No plan rests on where those lie."""
        if not self._loose_bytes():
            return False
        wanted = min(lacking_bytes + (self.ledger.limit_bytes or 0) // _EXTRA_SHARE, net.EVERYTHING)
        scratch.evict(self._weight_addresses(), among=False, wanted_bytes=wanted)
        return True

    def move_own(self) -> bool:
        """Move the call's own weights, and return whether any has moved."""
        return spilling.spill(self._movable(self._fetchable))

    def _move(self, lacking_bytes: int) -> bool:
        return (
            self.move_loose(lacking_bytes)
            or spilling.spill(self._of_others(self.ledger.models, self._may_swap), self._may_swap)
            or self.move_own()
            or spilling.spill(self._of_others(_all_owners(), _is_only_thread), _is_only_thread)
        )

    def _is_hopeless(self) -> bool:
        """Whether the process would be over the limit even with all moved. Others are then left in peace."""
        beyond = -self.ledger.room(is_warm=True).free_bytes - self.own_bytes() - self.other_bytes()
        return beyond > 0 and beyond > _total(self._of_others(_all_owners(), _is_only_thread))

    def _loose_bytes(self) -> int:
        return net.movable_bytes(self._weight_addresses(), among=False) if self.ledger is HOST_LEDGER else 0

    def _movable(self, tensors: Iterable[Tensor]) -> list[spilling.Shared]:
        return spilling.movable(item for item in tensors if item.device == self.ledger.space.device)

    def _of_others(self, owners: Iterable[object], may_swap: Callable[[], bool]) -> list[spilling.Shared]:
        own = set(map(id, self._own))
        groups = self._movable(item for owner in list(owners) for item in _tensors_of(owner))
        others = (group for group in groups if own.isdisjoint(map(id, group.tensors)))
        return list(others) if may_swap() else [group for group in others if group.moves_in_place]

    def _weight_addresses(self) -> set[int]:
        weights = (item for model in self.ledger.models for item in _weights_of(model))
        return spilling.addresses([*self._own, *weights])

    def _may_swap(self) -> bool:
        """Whether the weights of planned models are idle."""
        is_running = any(claim.thread != threading.get_ident() for claim in self.ledger.turns.running)
        return not is_running and _are_waiting(list(self.ledger.eager_threads))


def _total(groups: Iterable[spilling.Shared]) -> int:
    return sum(group.nbytes for group in groups)


def _weights_of(model: nn.Module) -> list[Tensor]:
    return [*nn.Module.parameters(model), *nn.Module.buffers(model)]


def _tensors_of(owner: object) -> Iterator[Tensor]:
    if isinstance(owner, nn.Module):
        for weight in _weights_of(owner):
            yield weight
            if weight.is_leaf and weight.grad is not None:
                yield weight.grad
    elif isinstance(owner, optim.Optimizer):
        states = (state for state in list(owner.state.values()) if isinstance(state, dict))
        yield from (item for state in states for item in list(state.values()) if isinstance(item, Tensor))


def _all_owners() -> Iterator[object]:
    """Every model and optimizer of the process, such as a moving average that was made before the limit."""
    for item in gc.get_objects() if _is_only_thread() else ():
        is_owner = issubclass(type(item), nn.Module | optim.Optimizer)
        if is_owner and (SUBMODULES in vars(item) or "param_groups" in vars(item)):  # and so is made
            yield item


def _is_only_thread() -> bool:
    return _are_waiting(sys._current_frames())


def _are_waiting(threads: Iterable[int]) -> bool:
    """Whether each of these threads is this one, has ended, or waits."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return all(frames[item].f_globals.get("__name__") in _WAITING for item in threads if item in frames)
