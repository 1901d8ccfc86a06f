"""Loading an optimizer's saved state inside a GPU's limit. Torch alone would put all of it on the GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from lastuse.memory import offloading, scratch, spilling
from lastuse.memory.ledger import Ledger, ledger_of
from lastuse.memory.tensor import StoredTensor
from lastuse.support.patching import patch_for_good

_PLANS_SHARE = 4  # loaded state leaves one part in this many of the limit free, for the plans to come


class _Place(NamedTuple):
    """Where a saved state has a large tensor that is like its weight."""

    state: dict[str, Any]
    key: str
    weight: Tensor


@cache
def bound_loaded_state(impose_limits: Callable[[Ledger], None]) -> None:
    """From now on `Optimizer.load_state_dict` heeds the limits, which `impose_limits` puts in force."""
    original = optim.Optimizer.load_state_dict

    @wraps(original)
    def load_state_dict(self: optim.Optimizer, state_dict: dict[str, Any]) -> None:
        with self.register_load_state_dict_pre_hook(partial(_within_limits, impose_limits)):  # the last one
            original(self, state_dict)

    patch_for_good(optim.Optimizer, "load_state_dict", load_state_dict)


def _within_limits(
    impose_limits: Callable[[Ledger], None], optimizer: optim.Optimizer, saved: dict[str, Any]
) -> dict[str, Any]:
    """The saved state, with tensors that wait on the host where their weights do.

    If a GPU has no room for all the state, its weights move there first.
    """
    states = {key: dict(item) if type(item) is dict else item for key, item in saved["state"].items()}
    places = list(_places(optimizer, saved["param_groups"], states))
    for device in {place.weight.device for place in places}:
        impose_limits(ledger := ledger_of(device))
        own = [place for place in places if place.weight.device == device]
        weights = [place.weight for place in own if not offloading.source_of(place.weight)]
        room = ledger.room()
        is_short = room.free_bytes - sum(item.nbytes for item in weights) < room.limit_bytes // _PLANS_SHARE
        if is_short:
            with ledger.alone():
                spilling.spill(spilling.movable(weights))
        for state, key, weight in own:
            if is_short or offloading.source_of(weight):
                state[key] = offloading.copy_from_host(state[key], like=weight)
    return {**saved, "state": states} if places else saved


def _places(
    optimizer: optim.Optimizer, groups: list[dict[str, Any]], states: dict[Any, Any]
) -> Iterator[_Place]:
    """Torch pairs the saved numbers with the parameters in their order, and reports it if they differ."""
    numbers = (number for group in groups for number in group["params"])
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    for number, weight in zip(numbers, weights, strict=False):
        if _may_wait(weight) and type(state := states.get(number)) is dict:
            yield from (_Place(state, key, weight) for key, item in state.items() if _is_like(item, weight))


def _may_wait(weight: Tensor) -> bool:
    """Whether it is a GPU's large weight, of no subclass that keeps its elements in a way of its own."""
    is_plain = type(weight) in (Tensor, nn.Parameter, StoredTensor) and weight.layout == torch.strided
    return is_plain and weight.is_cuda and weight.is_floating_point() and weight.nbytes >= scratch.LEAST_BYTES


def _is_like(item: Any, weight: Tensor) -> bool:
    is_on_host = isinstance(item, Tensor) and item.is_cpu and item.layout == torch.strided
    return is_on_host and item.shape == weight.shape
