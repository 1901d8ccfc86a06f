"""A differentiable call between its forward and its backward.

Forward runs a plan up to its cut, and backward runs the rest. Where that cannot serve, backward *replays*
the call from its inputs: when other results have gradients than were expected, when a retained graph is used
again, and when the caller has changed a result that backward reads. Gradients that no plan gives come
from a *rerun* of the model's own code.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lastuse.analysis.aliases import Aliases
from lastuse.devices.cpu import arena
from lastuse.differentiable.choice import Chooser
from lastuse.differentiable.deferred import DeferredTensor, ThunkInputs
from lastuse.differentiable.gradients import Totals
from lastuse.differentiable.links import guarded
from lastuse.differentiable.program import Joint, Order
from lastuse.differentiable.rerun import Original, Rerun
from lastuse.differentiable.split import SplitCapture, positions_read
from lastuse.errors import BudgetError, UsageError
from lastuse.internals import after_backward, is_batched, running_backward_id
from lastuse.ir.nodes import Var
from lastuse.ir.operators import View
from lastuse.jit.call import BoundCall
from lastuse.jit.changes import WriteWatch, versions
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.executable import Executable
from lastuse.jit.prepared import PreparedCall
from lastuse.jit.shared_budget import SharedBudget, prepare_beside
from lastuse.jit.undoing import Generators
from lastuse.plan.plan import Plan

_reads: WeakKeyDictionary[Executable, tuple[int, ...]] = WeakKeyDictionary()


class _Saved(NamedTuple):
    """What forward left for the backward half of its plan, and the versions of those that backward reads."""

    executable: Executable
    values: list[Any]
    versions: dict[int, int]  # by position among the inputs and then the values
    awaited: object  # while this lives, the ledger expects a backward


class _Anticipated(NamedTuple):
    """The inputs' gradients, by position, as they are if that of the loss is 1."""

    plan: Plan
    gradients: dict[int, Tensor]


class PendingCall:
    """One call whose backward may still come, with what that needs."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        call: BoundCall,
        variant: Joint,
        chooser: Chooser,
        shared: SharedBudget | None,
    ) -> None:
        self.call = replace(call, inputs=list(call.inputs), nodes=[])
        self._dispatcher, self._chooser, self._shared = dispatcher, chooser, shared
        self._variant, self._split = variant, variant.split
        self._generators = Generators(call.inputs) if variant.split.draws else None
        self._saved: _Saved | _Anticipated | None = None
        self._original = Original(dispatcher, self.call)
        self._reruns: dict[int, Rerun] = {}  # by the backward that each serves
        self.intermediates: list[weakref.ref[Tensor]] = []  # results from which others are made
        self._deferred: WeakKeyDictionary[ThunkInputs, None] = WeakKeyDictionary()

    def forward(self, prepared: PreparedCall) -> list[Any]:
        """Run forward, and return the leaves of the result, outside autograd."""
        split, inputs = self._split, self.call.inputs
        totals = [None] * len(self._variant.existing)  # only backward reads them
        prepared.call.inputs += totals
        supply = iter(prepared.execute())
        self._chooser.note_forward()
        results = [self._result(position, supply) for position in range(len(split.results))]
        self._before = {at: next(supply) for at in split.written}
        self._watch = WriteWatch(inputs, set(range(len(inputs))) - self._before.keys(), summed=split.reads)
        made = (item for item in results if type(item) is Tensor)
        self._result_bytes = sum(item.nbytes for item in made)
        if self._variant.order is Order.AHEAD:
            positions = split.backward_from(self._variant.seeds).gradients
            self._saved = _Anticipated(prepared.executable.plan, dict(zip(positions, supply, strict=True)))
        elif self._variant.seeds:
            values, executable = [*totals, *supply], prepared.executable
            read = versions([*inputs, *values], _read_by(executable, split))
            awaited = executable.streaming and executable.streaming.ledger.turns.expect_backward()
            self._saved = _Saved(executable, values, read, awaited)
        return results

    def _result(self, position: int, supply: Iterator[Any]) -> Any:
        """A new object, so that the values saved for backward never come to hold the graph."""
        split, var = self._split, self._split.results[position]
        if thunk := self._variant.deferred.get(position):
            values = list(islice(supply, len(thunk.inputs)))
            borrowed = [
                at
                for at, item in enumerate(thunk.inputs)
                if split.is_visible(item) and not self._variant.copies(thunk, item)
            ]
            self._deferred[thunk_inputs := ThunkInputs(thunk, self.call.sizes, values, borrowed)] = None
            return DeferredTensor.of(thunk_inputs)
        value = next(supply)
        if not isinstance(value, Tensor) or var in split.inputs:
            return value
        # Autograd refuses to change a view in place. It must, if another tensor would change with it.
        is_shared = position in split.incoming and not split.is_alone(position)
        with torch.no_grad():
            return value.view_as(value) if is_shared else value.detach()

    def backward(self, gradients: Sequence[Tensor | None], nodes: list[Any]) -> list[Tensor | None]:
        """Compute the trained inputs' gradients. A `UsageError` comes before any is made, and changes
        nothing.
        """
        capture = self.call.capture
        given = {at: item for at, item in zip(capture.seeds, gradients, strict=True) if item is not None}
        totals = Totals(self.call.inputs, dict(zip(capture.trained, nodes, strict=True)))
        is_unplanned = torch.is_grad_enabled() or running_backward_id() in self._reruns
        is_unplanned = is_unplanned or any(map(is_batched, given.values()))
        if given and not is_unplanned:
            try:
                self._protect_deferred(self._planned(given, totals))
            except BudgetError:  # of a replay, which has made no gradient yet
                if not self._dispatcher.settings.unasked:
                    raise
                is_unplanned = True
        if given and is_unplanned:
            for position, gradient in guarded(self.rerun().to_inputs(given), self.intermediates).items():
                if gradient is not None:
                    totals.pass_on(position, gradient)
        return list(map(totals.take, capture.trained))

    def rerun(self) -> Rerun:
        """Make the graph that eager would have made. One serves all of the backward that is running."""
        if (backward := running_backward_id()) not in self._reruns:
            self._check_unchanged(self._split.forward_reads)
            self._saved = None
            with self._generators.rewound() if self._generators else nullcontext():
                self._reruns[backward] = self._original.rerun(self._before)
            after_backward(lambda: self._reruns.pop(backward).close())
        return self._reruns[backward]

    def _planned(self, given: dict[int, Tensor], totals: Totals) -> Plan:
        saved, self._saved = self._saved, None
        self._chooser.note_backward(seeds := tuple(given))
        incoming = [_laid_out(item, self._split.incoming[at], self.call) for at, item in given.items()]
        if isinstance(saved, _Anticipated) and seeds == self._variant.seeds:
            return self._scale(saved, totals, *incoming)
        if isinstance(saved, _Saved) and seeds == self._variant.seeds and self._is_intact(saved):
            return self._resume(saved, totals, incoming)
        del saved
        return self._replay(seeds, totals, incoming)

    def _scale(self, anticipated: _Anticipated, totals: Totals, factor: Tensor) -> Plan:
        self._check_unchanged(self._split.backward_from(self._variant.seeds).reads)
        factor = factor.reshape(())
        while anticipated.gradients:
            position, gradient = anticipated.gradients.popitem()
            totals.pass_on(position, gradient.mul_(factor.to(gradient.device)))
        return anticipated.plan

    def _resume(self, saved: _Saved, totals: Totals, incoming: list[Tensor]) -> Plan:
        """The program gets the only reference to each saved value, and frees it at its last use."""
        existing = self._variant.existing
        saved.values[: len(existing)] = map(totals.gradient, existing)
        inputs = [*self.call.inputs, *saved.values, totals, *incoming]
        saved.values.clear()
        saved.executable.backward.run(inputs, self._dispatcher.recorder)
        return saved.executable.plan

    def _is_intact(self, saved: _Saved) -> bool:
        found = versions([*self.call.inputs, *saved.values], saved.versions)
        return found == saved.versions and not self._watch.overwritten(saved.versions)

    def _replay(self, seeds: tuple[int, ...], totals: Totals, incoming: list[Tensor]) -> Plan:
        inputs = list(self.call.inputs)
        for position, before in self._before.items():
            inputs[position] = before.clone()
        call, variant = replace(self.call, inputs=inputs), Joint(seeds, self._split, order=Order.REPLAY)
        settings = self._dispatcher.settings
        if self._shared:
            counted = sum(item.nbytes for item in incoming)
            executable = self._shared.prepare(self._dispatcher, call, variant, counted).executable
        elif settings.is_limited and settings.budget is None and self._watch.is_unchanged():
            variant = self._chooser.plain()  # the next call will need this plan anyway
            executable = self._dispatcher.prepare_bound(call, lambda _: variant).executable
        else:
            executable = prepare_beside(self._result_bytes, self._dispatcher, call, variant).executable
        assert executable.halves is not None
        self._check_unchanged(_read_by(executable, self._split))
        with self._generators.rewound() if self._generators else nullcontext():
            recorder, handed = self._dispatcher.recorder, len(executable.halves.cut.args[0])
            arguments = [*inputs, *executable.run(list(inputs), recorder)[handed:], totals, *incoming]
            executable.backward.run(arguments, recorder)
        return executable.plan

    def _check_unchanged(self, positions: Sequence[int]) -> None:
        for position in self._watch.counted_writes(positions):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: {self._split.block.params[position].name}, since the planned call"
            )
        for position in self._watch.overwritten(positions):
            raise UsageError(
                f"{self._split.block.params[position].name} has been overwritten since the planned call, "
                "as through .data or NumPy, and backward needs the values that it had; change it after "
                "backward or before the call, or pass a clone()"
            )

    def _protect_deferred(self, plan: Plan) -> None:
        """An update is likely to follow, so unread results copy their weights now, if the budget has room."""
        budget = self._dispatcher.settings.budget
        limit = plan.peak_bytes if budget == "min" else budget
        needed = sum(self.call.inputs[at].nbytes for at in self.call.capture.trained) + self._result_bytes
        for thunk_inputs in list(self._deferred):
            needed += (copied := thunk_inputs.changing_bytes())
            if copied and (not isinstance(limit, int) or needed <= limit):
                arena.release()
                thunk_inputs.copy(lambda tensor: tensor.requires_grad)


def _read_by(executable: Executable, split: SplitCapture) -> tuple[int, ...]:
    """The positions of the inputs and saved tensors whose storage the backward half reads."""
    if executable not in _reads:
        assert executable.halves is not None
        body, cut = executable.halves.backward.body, executable.halves.cut
        aliases = Aliases(executable.plan.function.body, split.operators)
        _reads[executable] = positions_read(body.params[: -len(cut.results)], body.ops, aliases)
    return _reads[executable]


def _laid_out(gradient: Tensor, var: Var, call: BoundCall) -> Tensor:
    """With the strides that were planned for. The gradient of a sum, for one, comes expanded."""
    if var.tensor.depends_on_data:
        return gradient.contiguous()
    view = View.of(var.tensor, call.sizes)
    pairs = zip(view.shape, view.strides, gradient.stride(), strict=True)
    if type(gradient) is Tensor and all(size == 1 or one == other for size, one, other in pairs):
        return gradient
    dense = gradient.to_dense()
    return torch.empty_strided(view.shape, view.strides, dtype=dense.dtype, device=dense.device).copy_(dense)
