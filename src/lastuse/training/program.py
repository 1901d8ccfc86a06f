"""The program of `train_step`: forward, backward and the optimizer's updates, as one function.

It shares its end, `passes/gradients.py`, with the program of a differentiable call. The rest must differ.
Here the loss is known, so the capture has backward from it alone, the program runs without a pause, and it
may update a weight as soon as that has its gradient. `Joint` in `differentiable/program.py` learns only in
backward which results the loss used, hands control to its caller halfway, and may change no weight.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from lastuse.capture.capture import Capture
from lastuse.ir.checks import AFTER_CHECKS, end_of_checks
from lastuse.ir.nodes import Block, Function, Op, Var
from lastuse.ir.types import HOST
from lastuse.jit.call import BoundCall
from lastuse.jit.context import tensor_bytes
from lastuse.memory import scratch
from lastuse.memory.access import is_in_scratch, is_in_use
from lastuse.memory.gradients import zeros_for
from lastuse.memory.ledger import HOST_LEDGER
from lastuse.memory.overlap import overlapping
from lastuse.passes.gradients import Gradient, add_to_totals
from lastuse.plan.plan import Context, Plan
from lastuse.support.units import format_bytes
from lastuse.updates.updater import Updater
from lastuse.updates.updaters import Updaters

_LARGE_SHARE = 12  # a gradient of more than one such part of the limit goes to a scratch file


@dataclass(frozen=True)
class Training:
    """The variant of a capture that adds each gradient to its `.grad`, and may update parameters too.

    Parameters are named by their rank in `capture.trained`.
    """

    scratch: tuple[tuple[int, int], ...]  # each that the optimizer updates, with the bytes that this takes
    early: frozenset[int]  # those that are updated as their gradients become final
    updater: Updaters | None = field(compare=False)
    needs_all: str = field(compare=False)  # the option, if any, that needs all gradients at once

    @staticmethod
    def of(call: BoundCall, updater: Updaters | None, final: bool, needs_all: str) -> Training:
        """Choose the variant for a call, and reserve its room on disk. One that is not `final` only
        accumulates.
        """
        trained, groups = _trained(call), updater.groups() if updater else {}
        updated = [rank for rank, item in enumerate(trained) if id(item) in groups]
        needs = (
            tuple(zip(updated, updater.scratch_bytes([trained[rank] for rank in updated]), strict=True))
            if updater
            else ()
        )
        early: frozenset[int] = frozenset()
        if updater and updater.may_update_early and final and not needs_all:
            # Backward may still read a parameter through another input that shares its memory.
            shared = overlapping(call.inputs, call.capture.trained)
            batched = updater.worth_waiting([trained[rank] for rank in updated])
            early = frozenset(
                rank
                for rank in updated
                if call.capture.trained[rank] not in shared
                and id(trained[rank]) not in batched
                and not _is_too_large(trained[rank])
            )
        if is_in_use():
            _make_room([item for rank, item in enumerate(trained) if rank not in early], updater)
        return Training(needs, early, updater, needs_all)

    def lower(self, call: BoundCall, context: Context) -> tuple[Function, Context]:
        """Build the function to plan, and add the optimizer's memory to what its plan reports.

        A trained input that is fetched lives in a scratch file, as its gradient and its state will.
        """
        stored = {rank for rank, position in enumerate(call.capture.trained) if position in context.fetched}
        if self.updater:
            context = self._with_optimizer(context, self.updater, _trained(call), stored)
        return self._function(call.capture, stored - self.early), context

    def host(self, call: BoundCall, plan: Plan) -> object:
        """Make the object through which the program reaches `.grad` and the optimizer."""
        trained = _trained(call)
        early = self.early if _frees_gradients(plan) else ()
        owners, groups = (self.updater.owners(), self.updater.groups()) if self.updater else ({}, {})
        return _Host(
            trained, {rank: (owners[id(trained[rank])], groups[id(trained[rank])]) for rank in early}
        )

    def _with_optimizer(
        self, context: Context, updater: Updaters, parameters: list[Tensor], stored: set[int]
    ) -> Context:
        in_memory = [item for rank, item in enumerate(parameters) if rank not in stored]
        in_scratch = [parameters[rank] for rank, _ in self.scratch if rank in stored]
        assumptions, notes, recording = context.assumptions, context.notes, context.recording
        if not updater.is_separable:
            assumptions += ("the optimizer's own step() works on one parameter at a time",)
        if self.needs_all and in_memory:
            held = format_bytes(tensor_bytes(in_memory))
            notes += (
                f"{self.needs_all} needs all gradients at once, so their {held} are held until the update.",
            )
        if recording:
            recording = replace(recording, update_bytes=updater.eager_bytes(parameters))
        return replace(
            context,
            resident={**context.resident, "optimizer state": updater.state_bytes(in_memory)},
            assumptions=assumptions,
            notes=notes,
            recording=recording,
            growth_bytes=updater.missing_state_bytes(in_memory),
            spilled_bytes=tensor_bytes(in_scratch) + updater.state_bytes(in_scratch),
            clipped_bytes=tensor_bytes(in_scratch) if self.needs_all else 0,
        )

    def _function(self, capture: Capture, stored: set[int]) -> Function:
        """Each gradient is added to its parameter's `.grad`, which is returned unless `stored` or dead.

        It dies at its update. Of the updates that wait, the largest stands at the end and does nothing, so
        that the plan counts it.
        """
        block, host, updates = capture.block, Var("host", HOST), dict(self.scratch)
        count = len(block.results) - len(capture.trained)
        ops, params = list(block.ops), (*block.params, host)
        if checked := end_of_checks(ops):  # no `.grad` is touched by a step that may still be taken back
            host = Var("host", HOST)
            ops.insert(
                checked, Op(AFTER_CHECKS, params[-1:], results=(host,), source=ops[checked - 1].source)
            )
        parameters = [block.params[position] for position in capture.trained]
        gradients = dict(enumerate(map(Gradient, parameters, block.results[count:])))
        additions, totals, sources = add_to_totals(block.ops, gradients, host, stored)
        largest = max(updates.keys() - self.early, key=updates.__getitem__, default=None)
        ops += additions + [
            Op("lastuse.update", (host, rank, parameters[rank], total, updates[rank]), source=sources[rank])
            for rank, total in totals.items()
            if rank in self.early or rank == largest
        ]
        kept = [total for rank, total in totals.items() if rank not in self.early and rank not in stored]
        body = Block(params, tuple(ops), (*block.results[:count], *kept))
        return Function("main", body, frozenset(body.params))


@dataclass
class _Host:
    """What `lastuse.gradient`, `stored_gradient` and `update` call. An update that is not `early` waits."""

    parameters: list[Tensor]
    early: dict[int, tuple[Updater, dict[str, Any]]]  # by rank: the parameter's optimizer, and its group

    def gradient(self, index: int, stored: bool = False) -> Tensor:
        parameter = self.parameters[index]
        if parameter.grad is None:
            parameter.grad = zeros_for(parameter, stored)
        return parameter.grad

    def update(self, index: int) -> None:
        if index in self.early:
            updater, group = self.early[index]
            updater.update(self.parameters[index], group)


def _make_room(waiting: list[Tensor], updater: Updaters | None) -> None:
    """Too little disk must show before a step changes anything."""
    state = updater.move_state() if updater else []
    gradients = (item.nbytes for item in waiting if item.grad is None and item.is_cpu and is_in_scratch(item))
    scratch.reserve([*state, *gradients])


def _is_too_large(parameter: Tensor) -> bool:
    """Whether its gradient had better not be in memory, even for a moment."""
    limit = HOST_LEDGER.limit_bytes
    return limit is not None and parameter.nbytes * _LARGE_SHARE > limit and is_in_scratch(parameter)


def _trained(call: BoundCall) -> list[Tensor]:
    return [call.inputs[position] for position in call.capture.trained]


def _frees_gradients(plan: Plan) -> bool:
    """If all gradients are alive at once anyway, updates wait, so that an error changes no weight."""
    names = [
        op.name for op in plan.layout.trace.instructions if op.name in ("lastuse.gradient", "lastuse.update")
    ]
    return "lastuse.update" in names and "lastuse.gradient" in names[names.index("lastuse.update") :]
