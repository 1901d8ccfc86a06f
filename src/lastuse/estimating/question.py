"""`lastuse.estimate`, which captures a call on the meta device and plans it without running it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch

from lastuse.capture.capture import Target
from lastuse.capture.trees import Flattened
from lastuse.compiled.models import parameter_names
from lastuse.compiled.module import as_callable
from lastuse.errors import BudgetError, UsageError
from lastuse.estimating.answer import Estimate
from lastuse.estimating.encodings import Encoded
from lastuse.estimating.overhead import KERNEL_BYTES, loading_bytes, overhead_bytes
from lastuse.ir.fetching import Stored
from lastuse.jit.call import BoundCall
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.masks import known_ones
from lastuse.jit.plans import PlanKey
from lastuse.jit.problem import PlanningProblem
from lastuse.jit.settings import Settings, example_call
from lastuse.jit.stored import fetched_inputs, streamable
from lastuse.jit.streaming import StoredInputs, in_process
from lastuse.jit.variants import INFERENCE, Variant
from lastuse.memory.ledger import HOST_LEDGER
from lastuse.memory.limits import bytes_on
from lastuse.memory.scratch import LEAST_BYTES
from lastuse.ops.resolve import name_of
from lastuse.ops.table import TorchOperators
from lastuse.plan.eager import EagerUse, eager_use, undo_capture
from lastuse.plan.options import parse_budget
from lastuse.plan.plan import Context, Plan
from lastuse.plan.room import NoRoom, Room, plan_in_room
from lastuse.support.units import parse_memory
from lastuse.training.optimizers import listed
from lastuse.training.step import TrainStep

_NOTE = "This is an estimate: no kernel was run, so scratch is modelled."


def estimate(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    train: bool = False,
    loss: Any = None,
    optimizer: torch.optim.Optimizer | None = None,
    budget: int | str | None = None,
    memory: int | str | None = None,
) -> Estimate:
    """Return the plan that `compile`, or with `train` `train_step`, would make. See `docs/estimate.md`.

    The model and its inputs may be on the meta device, and are then taken to be on the CPU.
    """
    if not isinstance(train, bool):
        raise UsageError(f"train must be True or False, not {train!r}")
    if not train and (loss is not None or optimizer is not None):
        raise UsageError("loss and optimizer describe a training step: pass train=True as well")
    if args is None and kwargs is None:
        raise UsageError("an estimate needs example inputs: pass args or kwargs, on the meta device if large")
    limits = parse_budget(budget), parse_memory(memory)
    return Question(model, *example_call(args, kwargs), train, loss, optimizer, *limits).plan


@dataclass(frozen=True)
class Question:
    """One call of a model to be estimated. It is captured once, whichever answers are asked for.

    With a `file_dtype`, the weights are taken to come from a checkpoint that has them in that dtype,
    but for those that are `encoded`.
    """

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    train: bool = False
    loss: Any = None
    optimizer: torch.optim.Optimizer | None = None
    budget: int | str | None = None
    memory: int | str | None = None
    file_dtype: torch.dtype | None = None
    encoded: Encoded = field(default_factory=Encoded)

    @cached_property
    def _settings(self) -> Settings:
        return Settings(self.budget, dynamic=False, engine="interp", measure=False)

    @cached_property
    def _step(self) -> TrainStep:
        return TrainStep(self.model, self.loss, self.optimizer, self._settings, None, None)

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        if self.train:
            return self._step._dispatcher
        model = as_callable(self.model)
        target = Target(model, (model,), names=parameter_names(model), meta_device=self._settings.meta_device)
        return Dispatcher(target, self._settings)

    @cached_property
    def _call(self) -> BoundCall:
        with _off_the_meta_device(), torch.no_grad():
            return self._dispatcher.bind(self.args, self.kwargs)

    @cached_property
    def _variant(self) -> Variant:
        return self._step._variant(self._call) if self.train else INFERENCE

    @cached_property
    def plan(self) -> Estimate:
        """The plan for the call, with the memory of the whole process."""
        tensors = self._tensors()
        before = overhead_bytes(tensors)
        with _off_the_meta_device():
            problem, plan = self._planned()
        own = max(before, overhead_bytes(tensors)) + KERNEL_BYTES
        plan = in_process(plan, dict(problem.options.stored), self._limit, own)
        notes = filter(None, (*plan.context.notes, self.encoded.note, _NOTE))
        plan = replace(plan, context=replace(plan.context, notes=tuple(notes)))
        resident = dict(self._problem({}).context.resident)
        resident["weights"] -= sum(
            item.nbytes - int(item.numel() * size) for item, size in self._frozen.items()
        )
        return Estimate(
            **{item.name: getattr(plan, item.name) for item in fields(plan)},
            eager_resident=resident,
            eager_overhead_bytes=before + KERNEL_BYTES + plan.eager.malloc_bytes,
            loading_bytes=self._loading_bytes(resident["weights"], before),
        )

    @cached_property
    def eager(self) -> tuple[Context, EagerUse]:
        """What is resident and what eager adds to it, without the search for a plan."""
        problem = self._problem({})
        function, context = problem.function, problem.context
        given = [var for var in function.body.params if var not in function.borrowed]
        assert context.recording is not None
        operators = TorchOperators(measure=False)
        artefacts = undo_capture(function.body, operators, problem.ones)[1]
        return context, eager_use(context.recording, operators, problem.sizes, given, artefacts)

    @cached_property
    def _frozen(self) -> dict[torch.Tensor, float]:
        """The sizes of the encoded weights that the call reads. One that it trains is decoded for good."""
        inputs = dict(enumerate(self._call.inputs))
        read = {id(inputs[position]) for position in inputs.keys() - set(self._call.capture.trained)}
        return {item: size for item, size in self.encoded.sizes.items() if id(item) in read}

    @cached_property
    def _limit(self) -> int | None:
        return None if self.memory is None else bytes_on(HOST_LEDGER, self.memory)

    def _planned(self) -> tuple[PlanningProblem, Plan]:
        """Plan as under a real limit: with the weights where they are, or failing that in scratch files."""
        call = self._call
        trained, fetched = set(call.capture.trained), fetched_inputs(call)
        state = [position for position in streamable(call.capture) if position >= len(call.capture.passed)]
        if self.file_dtype is not None and self._limit is not None:
            published = (position for position in state if call.inputs[position].is_floating_point())
            fetched = dict.fromkeys(published, Stored(name_of(self.file_dtype), True))
        for position in state:
            if size := self._frozen.get(call.inputs[position]):
                fetched[position] = Stored("float32", is_mappable=False, encoded_size=size)
        fetched = {position: item for position, item in fetched.items() if position not in trained}
        if self._limit is None:
            problem = self._problem(fetched)
            return problem, problem.plan(self.budget)
        movable = [at for at in state if at not in fetched and call.inputs[at].nbytes >= LEAST_BYTES]
        with contextlib.suppress(NoRoom):
            if movable:
                return self._in_room(fetched, movable, self._limit)
        spilled = {position: Stored(name_of(call.inputs[position].dtype), True) for position in movable}
        try:
            return self._in_room(fetched | spilled, [], self._limit)
        except NoRoom as error:
            raise BudgetError(str(error), error.smallest) from None

    def _in_room(
        self, fetched: dict[int, Stored], movable: list[int], limit: int
    ) -> tuple[PlanningProblem, Plan]:
        problem, call, tensors = self._problem(fetched), self._call, self._tensors()
        sizes = {position: call.inputs[position].nbytes for position in movable}
        gradients = sum(sizes.get(position, 0) for position in call.capture.trained)

        def measure() -> Room:
            held = overhead_bytes(tensors) + KERNEL_BYTES + sum(problem.context.resident.values())
            return Room(limit, held, 0, sum(sizes.values()), gradients)

        return problem, plan_in_room(problem.plan, self.budget, measure)

    def _problem(self, fetched: dict[int, Stored]) -> PlanningProblem:
        call, variant = self._call, self._variant
        ones = known_ones(call, self._settings)
        key = PlanKey(variant, bool(ones), StoredInputs(tuple(fetched.items())), limit_bytes=self._limit)
        return PlanningProblem(call, key, call.sizes, ones, self._settings)

    def _tensors(self) -> list[torch.Tensor]:
        """List the tensors that the estimate counts itself, and that are therefore not overhead."""
        tensors = Flattened((self.args, self.kwargs)).leaves
        if isinstance(self.model, torch.nn.Module):
            tensors += [*self.model.parameters(), *self.model.buffers()]
            tensors += [item.grad for item in self.model.parameters() if item.grad is not None]
        for optimizer in listed(self.optimizer):
            tensors += Flattened(list(getattr(optimizer, "state", {}).values())).leaves
        return tensors

    def _loading_bytes(self, weight_bytes: int, overhead: int) -> int:
        """Estimate the peak of loading. transformers holds all of a file while converting its dtype."""
        if self.file_dtype is None:
            return loading_bytes(weight_bytes, overhead)
        converted = [
            item
            for item in self.model.parameters()
            if item.dtype != self.file_dtype and item not in self._frozen
        ]
        return overhead + sum(item.nbytes + item.numel() * self.file_dtype.itemsize for item in converted)


def _off_the_meta_device() -> contextlib.AbstractContextManager[Any]:
    """The caller may still be inside the `with torch.device("meta")` in which it built the model."""
    return torch.device("cpu") if torch.get_default_device().type == "meta" else contextlib.nullcontext()
