"""A GPU's random generator as a counter, from which any part of a call can draw its own numbers again.

Its state is a seed and an offset. A kernel takes the offset, and moves it on by as much as it may use. Within
flash and efficient attention each head of each sequence has a stretch of those numbers, one after another.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

OFFSET_UNIT = 4  # the generator takes only multiples of this
_FLASH_DRAWS = 32
_MOST_TRIES = 64
_Result = TypeVar("_Result")
_lock = threading.RLock()


class State(NamedTuple):
    """The state of a generator. The seed is signed, as a tensor holds it."""

    seed: int
    offset: int


def draws_per_head(kernel: str, scores: int) -> int:
    """How far one head with this many scores moves the offset."""
    return _FLASH_DRAWS if kernel == "flash" else scores


def state_of(device: torch.device) -> State:
    """Read the state of a GPU's default generator."""
    generator = torch.cuda.default_generators[device.index]
    seed = generator.initial_seed()
    return State(seed - (1 << 64) if seed >= 1 << 63 else seed, generator.get_offset())


def set_state(device: torch.device, state: State) -> None:
    """Set a GPU's default generator. It is seeded only for another seed, which resets cuDNN's dropout."""
    generator = torch.cuda.default_generators[device.index]
    if state_of(device).seed != state.seed:
        generator.manual_seed(state.seed % (1 << 64))
    generator.set_offset(state.offset)


@contextmanager
def holding_state(device: torch.device) -> Iterator[None]:
    """Leave the generator as it was. One thread at a time does so, or they would restore each other's."""
    with _lock:
        before = state_of(device)
        try:
            yield
        finally:
            set_state(device, before)


def draw_states(batch: int, heads: int, each: int, device: str) -> Tensor:
    """Move the generator on as a call of attention would, whose heads draw `each`.

    Returns the `State` at which each head starts, on the host and in the shape `(batch, heads, 1, 2)`.
    """
    with _lock:
        seed, offset = state_of(place := torch.device(device))
        set_state(place, State(seed, offset + batch * heads * each))
    offsets = offset + each * torch.arange(batch * heads, device="cpu")
    return torch.stack((torch.full_like(offsets, seed), offsets), 1).view(batch, heads, 1, 2)


def drawn_from(device: torch.device, state: State, count: int, call: Callable[[], _Result]) -> _Result:
    """Make a call that draws `count` numbers, as from `state`. The generator is left as it was.

    The kernels take no generator but the device's own. If another thread has drawn from that meanwhile, the
    call may have had other numbers, so it is made again.
    """
    with holding_state(device):
        for _ in range(_MOST_TRIES):
            set_state(device, state)
            result = call()
            if state_of(device) == State(state.seed, state.offset + count):
                return result
            del result
    raise RuntimeError(
        "attention cannot draw its dropout in tiles while other threads keep drawing on the same GPU"
    )
