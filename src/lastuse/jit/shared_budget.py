"""One budget for all the planned parts of a call that itself runs as Python.

Each part is planned for what is left when it starts: the budget, less the tensors that have been made since
the call began and are still alive. That holds in the call's backward too.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import torch

from lastuse.devices.cpu import arena
from lastuse.devices.table import gpus
from lastuse.errors import BudgetError
from lastuse.ir.nodes import Block, Function
from lastuse.jit.call import BoundCall
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.prepared import PreparedCall
from lastuse.jit.settings import Settings
from lastuse.jit.variants import Variant
from lastuse.memory.ledger import HOST_LEDGER, ledger_for
from lastuse.ops.table import TorchOperators
from lastuse.plan.options import Options
from lastuse.plan.plan import Context, Plan
from lastuse.plan.planner import make_plan
from lastuse.support.units import format_bytes

_STEPS = 8  # what is held is rounded up to one such part of the budget, so that like calls share a plan
_SMALL_ARENA = 16
_IDLE_ARENA_BYTES = 4 << 20
_UNKNOWN = "what the parts that run as Python allocate is not known beforehand; only what they leave counts"


@dataclass(frozen=True)
class WithHeldBytes:
    """A variant, planned to leave `held_bytes` of the budget to others."""

    variant: Variant
    held_bytes: int

    def lower(self, call: BoundCall, context: Context) -> tuple[Function, Context]:
        """Lower the variant, with the held bytes added to its context."""
        return self.variant.lower(call, replace(context, held_bytes=context.held_bytes + self.held_bytes))

    def host(self, call: BoundCall, plan: Plan) -> object | None:
        """Return the variant's own host."""
        return self.variant.host(call, plan)


class SharedBudget:
    """The budget of one call in parts, with the places that ran as Python and the peak so far.

    `expects_one` says that earlier calls had only one part with a backward.
    """

    def __init__(self, settings: Settings, expects_one: bool = False) -> None:
        self.budget, self._expects_one = settings.budget, expects_one
        self._is_limited = settings.budget is not None or settings.is_limited
        self.backwards = 0  # the parts so far that have one
        self.eager_parts: dict[str, None] = {}
        self._start = {device: _allocated_bytes(device) for device in (HOST_LEDGER.space.device, *gpus())}
        self._highest: tuple[int, Plan] | None = None  # the bytes held beside the plan that set the peak

    @property
    def plan(self) -> Plan:
        """The plan of the part in which the call had its peak, with what was alive beside it."""
        held, plan = self._highest or (0, _empty_plan())
        context = replace(
            plan.context,
            assumptions=(*plan.context.assumptions, _UNKNOWN),
            notes=(*plan.context.notes, *(f"Runs as Python: {part}" for part in self.eager_parts)),
            eager_parts=tuple(self.eager_parts),
            held_bytes=held,
        )
        return replace(plan, budget=self.budget, context=context)

    def may_save_activations(self) -> bool:
        """Count a part that has a backward, and return whether it may fill the budget with what it saves."""
        self.backwards += 1
        return not self._is_limited or (self._expects_one and self.backwards == 1)

    def prepare(
        self, dispatcher: Dispatcher, call: BoundCall, variant: Variant, counted: int = 0
    ) -> PreparedCall:
        """Plan a part for what is left.

        `counted` are bytes that are alive already, but that the plan counts itself.
        """
        ledger = ledger_for(call.inputs)
        ledger.eager_threads.add(threading.get_ident())
        device = ledger.space.device
        held = max(_allocated_bytes(device) - self._start.get(device, 0) - counted, 0)
        if isinstance(self.budget, int):
            prepared = _within(self.budget, held, dispatcher, call, variant)
            layout = prepared.executable.plan.layout
            if held + arena.mapped_bytes() + layout.peak_bytes - layout.arena_bytes > self.budget:
                arena.release()  # the idle one is larger than this part has room for
            # Python goes on after the part, and needs the room that a large idle arena would take.
            prepared.executable.keeps_arena = layout.arena_bytes * _SMALL_ARENA <= self.budget
        else:
            prepared = dispatcher.prepare_bound(call, lambda _: variant)
            if not self._is_limited:  # an idle arena would add to the peak of the Python that follows
                prepared.executable.keeps_arena = prepared.executable.plan.arena_bytes <= _IDLE_ARENA_BYTES
        plan, highest = prepared.executable.plan, self._highest
        if highest is None or held + _own_bytes(plan) > highest[0] + _own_bytes(highest[1]):
            self._highest = held, plan
        return prepared


def prepare_beside(
    held_bytes: int, dispatcher: Dispatcher, call: BoundCall, variant: Variant
) -> PreparedCall:
    """Plan a call for what is left of the budget. In a refusal, `smallest` includes `held_bytes`."""
    try:
        return replace(
            dispatcher.prepare_bound(call, lambda _: WithHeldBytes(variant, held_bytes)), variant=variant
        )
    except BudgetError as error:
        needed = held_bytes + error.smallest
        raise BudgetError(
            f"no plan fits: this part of the call needs {format_bytes(error.smallest)}, and what ran "
            f"before it holds {format_bytes(held_bytes)}. "
            f"Pass budget={needed}; later parts may need more.\n{error.details}",
            needed,
        ) from None


def _within(
    budget: int, held: int, dispatcher: Dispatcher, call: BoundCall, variant: Variant
) -> PreparedCall:
    for reserved in _reserves(budget, held, call, variant):
        with suppress(BudgetError):
            prepared = prepare_beside(reserved, dispatcher, call, variant)
            if held + _own_bytes(prepared.executable.plan) <= budget:
                return prepared
    return prepare_beside(held, dispatcher, call, variant)


def _reserves(budget: int, held: int, call: BoundCall, variant: Variant) -> Iterator[int]:
    """What to leave to others: as much as in a plan that exists and fits, or else a round figure."""
    for key, plans in list(call.entry.plans.items()):
        if isinstance(key.variant, WithHeldBytes) and key.variant.variant == variant:
            found = plans.find(call.sizes)
            if found and held + _own_bytes(found.plan) <= budget:
                yield key.variant.held_bytes
    step = max(budget // _STEPS, 1)
    if (rounded := (held // step + 1) * step) < budget:
        yield rounded


def _allocated_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else arena.allocated_bytes()


def _own_bytes(plan: Plan) -> int:
    return plan.layout.peak_bytes


@cache
def _empty_plan() -> Plan:
    return make_plan(Function("main", Block((), ())), {}, TorchOperators(measure=False), Options())
