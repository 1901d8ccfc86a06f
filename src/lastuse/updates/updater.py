"""Apply an optimizer to one parameter at a time, and by slices where it works element by element.

The optimizer's own `step` does the arithmetic, on a shallow copy that sees only the parameter or the slice.
"""

from __future__ import annotations

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, optim

from lastuse.devices.table import device_named
from lastuse.differentiable.deferred import before_step
from lastuse.internals import GLOBAL_STEP_HOOKS, WRAPPED_BY_SCHEDULER, step_hooks
from lastuse.ir.devices import is_host
from lastuse.jit.context import tensor_bytes
from lastuse.memory import link, offloading, scratch, spilling, staging
from lastuse.memory.access import allocate_like, is_in_scratch, ordinary
from lastuse.memory.gradients import in_memory_order
from lastuse.memory.ledger import HOST_LEDGER
from lastuse.memory.tensor import StoredTensor

_ELEMENTWISE = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad,
    optim.Adadelta, optim.ASGD, optim.Rprop,
)  # fmt: skip
_BY_PARAMETER = (*_ELEMENTWISE, optim.Adafactor, optim.Muon)
_NEED_A_DEVICE = ("fused", "capturable")  # options that a tensor without data is refused under
_TEMPORARIES = 8  # tensors like its input that an update holds at once, at most, its first state included
_STAGED = 4  # and a weight, its gradient and two moments, where those come from the host
_FOREACH_TEMPORARIES = 3  # of a step whose state exists
_LEAST_SLICE, _SMALL_SLICE = 1 << 10, 1 << 18  # elements
_HOST_SHARE, _GPU_SHARE = 16, 4  # an update takes one part in so many of the budget
_MAPPED_BYTES = 8 * scratch.CHUNK_BYTES  # around the slices of a weight, its gradient and state, in a file


class Updater:
    """An optimizer, applied in pieces that are small beside the budget."""

    def __init__(self, optimizer: optim.Optimizer, budget: int | str | None) -> None:
        self.optimizer = optimizer
        self._budget = budget
        self._kind = _kind_of(type(optimizer))

    @contextlib.contextmanager
    def slicing_by_model(self) -> Iterator[bool]:
        """Size the slices by the model from now on, unless the block raises, and say whether that changes
        any.

        Slices that grow with the budget would outgrow the one that a refusal names. These are the slices of a
        budget with room for just the largest gradient.
        """
        parameters = [item for group in self.optimizer.param_groups for item in group["params"]]
        budget, slices = self._budget, list(map(self._slice, parameters))
        if isinstance(budget, int):
            self._budget = max((item.nbytes for item in parameters if item.requires_grad), default=0)
        try:
            yield slices != list(map(self._slice, parameters))
        except BaseException:
            self._budget = budget
            raise

    def groups(self) -> dict[int, dict[str, Any]]:
        """The group of each parameter, by `id`."""
        return {id(item): group for group in self.optimizer.param_groups for item in group["params"]}

    @property
    def is_separable(self) -> bool:
        """Whether its step is torch's own, which works on each parameter by itself."""
        patched = "step" in vars(self.optimizer) and not hasattr(self.optimizer.step, WRAPPED_BY_SCHEDULER)
        return self._kind in _BY_PARAMETER and not patched

    @property
    def is_hooked(self) -> bool:
        """Whether the user has hooks on the step. They may look at all gradients, so no update may come
        early.
        """
        hooks = (*step_hooks(self.optimizer), *GLOBAL_STEP_HOOKS)
        modules = [getattr(hook, "__module__", None) or "" for group in hooks for hook in group.values()]
        return not all(name.startswith("lastuse.") for name in modules)

    def scratch_bytes(self, parameters: list[Tensor]) -> list[int]:
        """The bytes that each parameter's update holds, with any others that are updated beside it.

        A step that lastuse does not know needs no room in the plan if the net is there to catch it.
        """
        groups, is_separable = self.groups(), self.is_separable
        if (
            not is_separable
            and self._budget is None
            and HOST_LEDGER.has_net
            and all(item.is_cpu for item in parameters)
        ):
            return [0] * len(parameters)
        batched = sum(item.numel() for item in parameters if self._is_batched(item))
        together = (
            0
            if is_separable
            else _FOREACH_TEMPORARIES
            * tensor_bytes(
                item
                for item in parameters
                if _goes_together(item, group := groups[id(item)]) and not self._is_restrained(group)
            )
        )
        needs = []
        for parameter in parameters:
            count, copies = parameter.numel(), _TEMPORARIES + _STAGED * offloading.is_on_host(parameter)
            if self._is_sliced(parameter):
                count = self._slice(parameter)
            elif self._is_batched(parameter):
                count = min(batched, self._slice(parameter))
            mapped = _MAPPED_BYTES if parameter.is_cpu and is_in_scratch(parameter) else 0
            needs.append(max(copies * count * parameter.element_size() + mapped, together))
        return needs

    def worth_waiting(self, parameters: list[Tensor]) -> set[int]:
        """The `id` of each small parameter whose update waits, so that many can go together."""
        chosen, count = set(), 0
        for parameter in sorted(filter(self._is_batched, parameters), key=Tensor.numel):
            count += parameter.numel()
            if count <= self._slice(parameter):
                chosen.add(id(parameter))
        return chosen

    def _slice(self, parameter: Tensor) -> int:
        """The most elements that the optimizer is given at once."""
        most = device_named(str(parameter.device)).update_elements
        if offloading.is_on_host(parameter):  # the ring has been sized for the limit on memory
            most = min(most, link.capacity_bytes(parameter.device) // (4 * _TEMPORARIES))
        if isinstance(self._budget, int):
            share = _HOST_SHARE if is_host(parameter.device.type) else _GPU_SHARE
            return min(max(self._budget // (share * 4 * _TEMPORARIES), _LEAST_SLICE), most)
        return most if self._budget is None else min(most, _SMALL_SLICE)

    def _is_batched(self, parameter: Tensor) -> bool:
        if (
            is_host(parameter.device.type)
            or type(parameter) is StoredTensor
            or parameter.numel() > self._slice(parameter)
        ):
            return False
        return self._kind in _ELEMENTWISE and self.is_separable

    def eager_bytes(self, parameters: list[Tensor]) -> int:
        """The temporaries of the optimizer's own `step`: two like the largest parameter, or one for each."""
        groups = self.groups()
        updated = [item for item in parameters if id(item) in groups]
        together = tensor_bytes(item for item in updated if _goes_together(item, groups[id(item)]))
        largest = max((item.nbytes for item in updated), default=0)
        if self._kind is optim.SGD:
            return max(largest, together) if any(group["weight_decay"] for group in groups.values()) else 0
        return 0 if all(group.get("fused") for group in groups.values()) else max(2 * largest, together)

    def state_bytes(self, parameters: list[Tensor]) -> int:
        """The bytes of the parameters' state. Where there is none yet, a step without data finds them."""
        groups, total = self.groups(), 0
        copies: dict[tuple[Any, ...], int] = {}
        for parameter in (item for item in parameters if id(item) in groups):
            state, key = (
                self.optimizer.state.get(parameter),
                (id(groups[id(parameter)]), parameter.shape, parameter.dtype),
            )
            if not state and key not in copies and self._kind in _BY_PARAMETER:
                copies[key] = tensor_bytes(self._first_state(parameter, groups[id(parameter)]).values())
            total += tensor_bytes(state.values()) if state else copies.get(key, 0)
        return total

    def without_state(self, parameters: list[Tensor]) -> list[Tensor]:
        """Those of the parameters that the optimizer has no state for yet."""
        return [item for item in parameters if not self.optimizer.state.get(item)]

    def move_state(self) -> list[int]:
        """Put state, such as a checkpoint's, beside its parameter in a scratch file.

        Returns the bytes of each tensor of state that is still to be made there.
        """
        groups = self.optimizer.param_groups
        stored = [item for group in groups for item in group["params"] if is_in_scratch(item)]
        self._put_away(stored)
        waiting = [item for item in self.without_state(stored) if item.requires_grad and item.is_cpu]
        return [item.nbytes for item in waiting for _ in range(self.state_bytes([item]) // item.nbytes)]

    def _put_away(self, parameters: list[Tensor]) -> None:
        states = (self.optimizer.state.get(item, {}).values() for item in parameters)
        tensors = [item for state in states for item in state if isinstance(item, Tensor)]
        spilling.spill(spilling.movable(tensors))
        scratch.put_away(*tensors, *map(ordinary, parameters))

    def _first_state(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        empty, state = torch.empty_like(parameter, device="meta"), dict[str, Any]()
        empty.grad = torch.empty_like(empty)
        with contextlib.suppress(RuntimeError):  # some need a value, by which time their state is made
            self._step(empty, group | {key: False for key in _NEED_A_DEVICE if key in group}, state)
        return state

    def _is_sliced(self, parameter: Tensor) -> bool:
        large = parameter.numel() > self._slice(parameter) and in_memory_order(parameter).is_contiguous()
        return large and self._kind in _ELEMENTWISE and self.is_separable

    def update(self, parameter: Tensor, group: dict[str, Any]) -> None:
        """Change the parameter by its gradient, and free that."""
        gradient, state = parameter.grad, self.optimizer.state[parameter]
        before_step(self.optimizer)
        assert gradient is not None
        alike = [gradient, *(item for item in state.values() if _is_like(item, parameter))]
        if self._is_sliced(parameter) and all(item.stride() == parameter.stride() for item in alike):
            self._by_slices(parameter, group, state)
        else:
            staging.map_for_writing(ordinary(parameter), *state.values())
            self._step(parameter, group, state)
        if not state:
            del self.optimizer.state[parameter]
        parameter.grad = None
        if is_in_scratch(parameter):
            self._put_away([parameter])

    def _by_slices(self, parameter: Tensor, group: dict[str, Any], state: dict[str, Any]) -> None:
        """Each slice starts from the same counters. State that the first step makes is gathered whole."""
        before, assembled = dict(state), dict[str, Any]()
        weight, is_stored = ordinary(parameter).detach(), is_in_scratch(parameter)
        allocate = allocate_like if is_stored else torch.empty_like
        step, alike = (
            self._slice(parameter),
            [key for key, item in before.items() if _is_like(item, parameter)],
        )
        cuts = [slice(start, start + step) for start in range(0, parameter.numel(), step)]
        wholes = parameter.grad, weight, *(before[key] for key in alike)
        turns = staging.staged(([_part(item, rows) for item in wholes] for rows in cuts), read_only=1)
        for (gradient, part, *parts), rows in zip(turns, cuts, strict=True):
            part.grad, sliced = gradient, dict(zip(alike, parts, strict=True))
            own = {key: sliced[key] if key in sliced else _copied(item) for key, item in before.items()}
            given = dict(own)
            self._step(part, group, own)
            for key, item in own.items():
                if not _is_like(item, part):
                    assembled[key] = item
                elif item is not given.get(key):
                    if key not in assembled:
                        assembled[key] = allocate(weight, dtype=item.dtype)
                    staging.fill(_part(assembled[key], rows), item)
            if is_stored:
                scratch.put_away(*assembled.values())
        torch.autograd.graph.increment_version(parameter)
        state.update({key: assembled.get(key, before.get(key)) for key in own})

    def _step(self, parameter: Tensor, group: dict[str, Any], state: dict[str, Any]) -> None:
        """What waits on the host is brought to its GPU once, and not for each of the optimizer's kernels."""
        if not offloading.is_on_host(parameter):
            return self._step_together({parameter: state}, group)
        gradient = parameter.grad
        with torch.no_grad(), offloading.on_device([parameter, *state.values()]) as (weight, *values):
            weight.grad = gradient.read() if isinstance(gradient, StoredTensor) else gradient
            given = dict(zip(state, values, strict=True))
            self._step_together({weight: (own := dict(given))}, group)
        state.update({key: item for key, item in own.items() if item is not given.get(key)})
        return torch.autograd.graph.increment_version(parameter)

    def _step_together(self, states: dict[Tensor, dict[str, Any]], group: dict[str, Any]) -> None:
        cls = type(self.optimizer)
        copy = cls.__new__(cls)
        vars(copy).update(vars(self.optimizer), param_groups=[{**group, "params": list(states)}])
        vars(copy).update(state=defaultdict(dict, states))
        if next(iter(states)).is_meta:  # a trial is never fused, so it cannot take what a scaler has left
            vars(copy).update(grad_scale=None, found_inf=None)
        with torch.no_grad():
            inspect.unwrap(cls.step)(copy)  # without the hooks and the profiler's label

    def update_group(self, group: dict[str, Any]) -> None:
        """Update all that have a gradient. Small ones go together, where each kernel costs a launch."""
        batch, count = list[Tensor](), 0
        for parameter in (item for item in group["params"] if item.grad is not None):
            if not self._is_batched(parameter):
                self.update(parameter, group)
                continue
            if count + parameter.numel() > self._slice(parameter):
                self._update_batch(batch, group)
                batch, count = [], 0
            batch.append(parameter)
            count += parameter.numel()
        if batch:
            self._update_batch(batch, group)

    def _update_batch(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        states = self.optimizer.state
        before_step(self.optimizer)
        self._step_together({item: states[item] for item in parameters}, group)
        for parameter in parameters:
            if not states[parameter]:
                del states[parameter]
            parameter.grad = None

    def step(self) -> None:
        """Call the optimizer's real step."""
        restrained = [group for group in self.optimizer.param_groups if self._is_restrained(group)]
        try:
            for group in restrained:
                group["foreach"] = False
            self.optimizer.step()
        finally:
            for group in restrained:
                group["foreach"] = None

    def _is_restrained(self, group: dict[str, Any]) -> bool:
        """Under a budget, the real `step` goes one parameter at a time, unless the user has chosen how."""
        is_default = group.get("foreach", False) is None and not group.get("fused")
        return is_default and self._budget is not None


def _kind_of(cls: type) -> type:
    """The optimizer of torch's that a class is, if it adds to that but changes none of its methods."""
    known = next((item for item in cls.__mro__ if item in _BY_PARAMETER), cls)
    names = (name for name, _ in inspect.getmembers(known, inspect.isroutine) if not name.startswith("__"))
    is_same = all(_function(cls, name) is _function(known, name) for name in names)
    return known if is_same else cls


def _function(cls: type, name: str) -> Any:
    """Torch wraps each class's `step` when the first such optimizer is made."""
    return inspect.unwrap(inspect.getattr_static(cls, name), stop=lambda item: not hasattr(item, "hooked"))


def _goes_together(parameter: Tensor, group: dict[str, Any]) -> bool:
    """Whether the optimizer's own `step` has temporaries for a whole group, as by default on a GPU."""
    choice = group.get("foreach", False)
    return not group.get("fused") and (not is_host(parameter.device.type) if choice is None else bool(choice))


def _part(tensor: Any, rows: slice) -> Tensor:
    return in_memory_order(tensor).view(-1)[rows]


def _is_like(item: Any, parameter: Tensor) -> bool:
    return isinstance(item, Tensor) and item.shape == parameter.shape and item.dim() > 0


def _copied(item: Any) -> Any:
    return item.clone() if isinstance(item, Tensor) else item
