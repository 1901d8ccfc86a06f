"""Calls under a limit on memory: each gets a plan that has room in the process as that is now.

The ledger says what is free. Where that is too little, tensors move to the device's store, from which plans
fetch weights as they do from a checkpoint. Only then is a smaller plan made. If even that does not fit, the
call's caches and results go to the store too, and only then is it refused.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Protocol
from weakref import WeakSet

from torch import Tensor, nn

from lastuse.capture.capture import Target
from lastuse.errors import BudgetError
from lastuse.ir.sizes import Sizes
from lastuse.ir.types import TensorType
from lastuse.jit.caches import large_arguments, needs_store, result_bytes
from lastuse.jit.call import BoundCall
from lastuse.jit.executable import Executable
from lastuse.jit.problem import PlanningProblem
from lastuse.jit.stored import streamable, unloaded_trained
from lastuse.jit.streaming import StoredInputs, Streaming
from lastuse.jit.variants import INFERENCE, Inference, Variant
from lastuse.memory import scratch, spilling
from lastuse.memory.ledger import Ledger, ledger_for
from lastuse.memory.limits import IN_FORCE, ModelLimit
from lastuse.memory.room import Mover, settle_in
from lastuse.plan.plan import Plan
from lastuse.plan.room import NoRoom, Room, plan_in_room
from lastuse.support.user_code import warn

_MOST_FOR_RESULTS = 0.75  # the share of the room that new results may take in memory
_TRAINED_COPIES = 4  # a weight, its gradient, and an optimizer's two moments


class Plans(Protocol):
    """The part of a `Dispatcher` that `Admission` asks for plans."""

    def known_plan(self, call: BoundCall, variant: Variant, ledger: Ledger) -> Executable | None:
        """Return the call's plan under this ledger's limit, if it has been made."""

    def executable(self, call: BoundCall, variant: Variant, mover: Mover) -> Executable:
        """Find or make the call's plan."""


class Admission:
    """The choice of a plan that fits under the limit, for each call of one dispatcher."""

    def __init__(self, limit: ModelLimit, target: Target) -> None:
        self._limit, self._trains = limit, target.is_training
        self._models = [root for root in target.roots if isinstance(root, nn.Module)]
        self._outgrown: WeakSet[Executable] = WeakSet()
        self._last: Streaming | None = None  # of the plan last chosen, until one has run
        self._is_warm = self._has_started = False

    def start(self) -> None:
        """Put the limit in force, and make room for the first capture."""
        if not self._has_started:
            self._has_started = True
            settle_in(self._limit, self._models)

    def ledger_over(self, call: BoundCall) -> Ledger | None:
        """Return the ledger of the call's device, if a limit is in force there."""
        if self._limit.memory is None and not IN_FORCE:
            return None
        self._limit.impose(ledger := ledger_for(call.inputs))
        self._limit.forget_the_dead(ledger, "calling")  # the name of this model may have been that of another
        return None if ledger.limit_bytes is None else ledger

    def choose(
        self, call: BoundCall, variant_of: Callable[[BoundCall], Variant], ledger: Ledger, plans: Plans
    ) -> tuple[Variant, Executable]:
        """Choose a call's variant and plan. Other calls wait only if something must be planned or moved."""
        if self._trains:
            ledger.eager_threads.add(threading.get_ident())
        if (last := self._last) and last.has_run:
            self._is_warm, self._last = True, None
        try:
            chosen = self._as_before(call, variant_of, ledger, plans)
            if chosen is None:
                with ledger.alone():
                    chosen = self._with_changes(call, variant_of, _mover_for(call, ledger), plans)
        except BudgetError as error:
            self._limit.note_outcome(ledger, is_refused=True)
            raise BudgetError(str(error), error.smallest) from None
        self._limit.note_outcome(ledger, is_refused=False)
        if not self._is_warm:
            self._last = chosen[1].streaming
        return chosen

    def fit(self, call: BoundCall, problem: PlanningProblem, growth_bytes: int, mover: Mover) -> Plan:
        """Make a plan that fits beside all else. `growth_bytes` is what its first run adds for good."""
        ledger = mover.ledger
        ledger.pins.clear()
        later = Room(
            limit_bytes=0,
            held_bytes=0,
            growth_bytes=growth_bytes + _later_bytes(call, problem),
            movable_bytes=mover.own_bytes(),
            gradient_bytes=mover.own_bytes(among=[call.inputs[at] for at in call.capture.trained]),
            others_bytes=mover.other_bytes(),
            spare_share=ledger.space.spare_share,
            is_warm=self._is_warm,
        )

        def measure() -> Room:
            ledger.tidy()
            now = ledger.room()
            return later._replace(
                limit_bytes=now.limit_bytes, held_bytes=now.held_bytes, buffer_bytes=now.buffer_bytes
            )

        return plan_in_room(problem.plan, problem.options.budget, measure)

    def has_room(self, call: BoundCall, ledger: Ledger, sizes: Sizes, peak_bytes: int) -> bool:
        """Whether a plan with this peak would fit once the call's arguments have grown to `sizes`."""
        if needs_store(call):  # where a longer cache takes no more memory
            return True
        room = ledger.room(self._is_warm)._replace(growth_bytes=_argument_growth(call, sizes))
        return peak_bytes <= room.budget_bytes

    def _as_before(
        self, call: BoundCall, variant_of: Callable[[BoundCall], Variant], ledger: Ledger, plans: Plans
    ) -> tuple[Variant, Executable] | None:
        if unloaded_trained(call):
            return None
        found = plans.known_plan(call, variant := _placed(variant_of(call), call), ledger)
        return (variant, found) if found and not self._lacking_bytes(found, ledger) else None

    def _with_changes(
        self, call: BoundCall, variant_of: Callable[[BoundCall], Variant], mover: Mover, plans: Plans
    ) -> tuple[Variant, Executable]:
        ledger = mover.ledger
        _load_trained(call, ledger)
        if variant_of(call) == INFERENCE and self._are_results_too_large(call, mover):
            _give_up_on_results(call)
        while True:
            variant = _placed(variant_of(call), call)
            try:
                executable = plans.executable(call, variant, mover)
            except NoRoom as error:
                if mover.take_next_step() or not error.smallest:  # without one, it is only advice to move
                    continue
                if variant == INFERENCE and _give_up_on_results(call):
                    continue
                raise
            if self._lacking_bytes(executable, ledger):
                ledger.tidy()
            if not (lacking := self._lacking_bytes(executable, ledger)):
                return variant, executable
            if not mover.take_next_step(lacking):
                return variant, self._replanned(call, variant, executable, mover, plans)

    def _are_results_too_large(self, call: BoundCall, mover: Mover) -> bool:
        """Whether they would leave so little room that a plan beside them is not worth a search."""
        freed_bytes = sum(call.inputs[item.param].nbytes for item in call.capture.donations)
        new_bytes = result_bytes(call, call.sizes) - freed_bytes
        if new_bytes <= (free := mover.ledger.room(self._is_warm).free_bytes) * _MOST_FOR_RESULTS:
            return False
        return new_bytes > (free + mover.own_bytes() + mover.other_bytes()) * _MOST_FOR_RESULTS

    def _lacking_bytes(self, executable: Executable, ledger: Ledger) -> int:
        if executable.streaming is None or executable in self._outgrown:
            return 0
        return ledger.lacking_bytes(executable.streaming.needed_bytes, self._is_warm)

    def _replanned(
        self, call: BoundCall, variant: Variant, old: Executable, mover: Mover, plans: Plans
    ) -> Executable:
        """The process has grown since `old` was made, by memory that lastuse cannot move."""
        known, call.entry.plans = call.entry.plans, {}
        try:
            return plans.executable(call, variant, mover)
        except BudgetError as error:
            call.entry.plans = known
            self._outgrown.add(old)
            if not mover.ledger.has_warned:
                mover.ledger.has_warned, reason = True, error.reason
                warn(
                    "memory that lastuse cannot move, such as lists and NumPy arrays, has grown since this "
                    f"call was planned, and now {reason}"
                )
            return plans.executable(call, variant, mover)


def _placed(variant: Variant, call: BoundCall) -> Variant:
    """The variant that has the call's caches and results in a store, if they need that."""
    return Inference(large_arguments(call)) if variant == INFERENCE and needs_store(call) else variant


def _give_up_on_results(call: BoundCall) -> bool:
    """Send results of this size to the store from now on. False if there are none."""
    if size := result_bytes(call, call.sizes):
        call.entry.unfitting_bytes = min(size, call.entry.unfitting_bytes or size)
    return bool(size)


def _mover_for(call: BoundCall, ledger: Ledger) -> Mover:
    first = len(call.capture.passed)
    fetchable = [call.inputs[position] for position in streamable(call.capture) if position >= first]
    return Mover(ledger, _tensors(call.inputs[first:]), fetchable)


def _load_trained(call: BoundCall, ledger: Ledger) -> None:
    """Weights that are still in a checkpoint go where their gradients and optimizer state will have room."""
    pending = unloaded_trained(call)
    if not pending:
        return
    ledger.tidy()
    if ledger.room().free_bytes < _TRAINED_COPIES * sum(item.nbytes for item in pending):
        large = [item for item in pending if item.nbytes >= scratch.LEAST_BYTES]
        scratch.reserve(item.nbytes for item in large if item.is_cpu)
        for item in large:
            item.make_writable()
    for item in unloaded_trained(call):
        item.load(in_scratch=False)


def untouched_bytes(call: BoundCall, stored: StoredInputs) -> int:
    """What the call's inputs add to the process once they are read, as weights that transformers maps do."""
    fetched = dict(stored.fetched)
    return spilling.absent_bytes(_tensors(item for at, item in enumerate(call.inputs) if at not in fetched))


def _tensors(items: Iterable[object]) -> list[Tensor]:
    return [item for item in items if isinstance(item, Tensor)]


def _later_bytes(call: BoundCall, problem: PlanningProblem) -> int:
    """The copies of frozen weights, and what arguments such as a cache gain up to the planned sizes."""
    frozen_bytes = sum(var.tensor.bytes_at({}) for var in problem.options.frozen or ())
    is_in_memory = problem.options.stored_arguments is None
    return frozen_bytes + (_argument_growth(call, problem.sizes) if is_in_memory else 0)


def _argument_growth(call: BoundCall, sizes: Sizes) -> int:
    arguments = call.capture.block.params[: len(call.capture.passed)]
    types = [var.type for var in arguments if isinstance(var.type, TensorType)]
    return sum(type_.bytes_at(sizes) - type_.bytes_at(call.sizes) for type_ in types)
