"""`lastuse.train_step`: a whole training step as one planned call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from lastuse.capture.capture import Target
from lastuse.capture.tracing import leaves_behind
from lastuse.capture.trees import Flattened, Rebuilt
from lastuse.compiled.failures import Failures, NotCaptured, refuse_communication
from lastuse.compiled.forwards import Forwards, PlannedCall
from lastuse.compiled.group import Group
from lastuse.compiled.models import is_exported, parameter_names
from lastuse.compiled.module import unwrapped
from lastuse.devices.cpu import arena
from lastuse.errors import BudgetError, CaptureError, CheckFailed, UnsupportedCall, UsageError
from lastuse.internals import has_gradient_hooks, no_autocast
from lastuse.jit.call import BoundCall
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.dropped import check_step
from lastuse.jit.prepared import PreparedCall
from lastuse.jit.settings import Settings, example_call
from lastuse.memory.gradients import clip_gradients
from lastuse.plan.plan import Plan
from lastuse.support.user_code import warn
from lastuse.training.losses import default_loss, scalar_of
from lastuse.training.optimizers import innermost, is_accumulating, listed
from lastuse.training.parallel import MOST_BUCKET_BYTES, Replicas
from lastuse.training.program import Training
from lastuse.updates.updaters import Updaters


def train_step(
    model: nn.Module,
    args: Any = None,
    kwargs: Any = None,
    *,
    loss: Any = None,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    budget: int | str | None = None,
    dynamic: bool | None = None,
    clip_grad_norm: float | None = None,
    process_group: Any = None,
    memory: int | str | None = None,
    whole: bool = False,
) -> TrainStep:
    """Plan forward, backward and, with an `optimizer`, the update as one step. See `docs/training.md`."""
    settings = Settings.read(budget, dynamic=dynamic, memory=memory, whole=whole)
    step = TrainStep(model, loss, optimizer, settings, clip_grad_norm, process_group)
    if args is not None or kwargs is not None:
        step._plan_for(*example_call(args, kwargs))
    return step


def _check(model: Any, loss: Any, clip: Any) -> None:
    if is_exported(model):
        raise UsageError(
            "an ExportedProgram has lost any custom backward; give train_step the original module"
        )
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise UsageError(
            "DistributedDataParallel works by hooks; give train_step its .module and process_group="
        )
    if not isinstance(model, nn.Module):
        raise UsageError(f"train_step needs an nn.Module, not a {type(model).__name__}")
    if not any(item.requires_grad for item in model.parameters()):
        raise UsageError("there is nothing to train: no parameter of the model requires a gradient")
    if loss is not None and not callable(loss):
        raise UsageError(
            f"loss must be a function, loss(model, *args, **kwargs), not a {type(loss).__name__}"
        )
    if clip is not None and (isinstance(clip, bool) or not isinstance(clip, Real) or not float(clip) > 0):
        raise UsageError(f"clip_grad_norm must be a positive number, not {clip!r}")


def _check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(
            f"optimizer must be a torch.optim.Optimizer or a list of them, not a {type(optimizer).__name__}"
        )
    if getattr(optimizer, "scaler", None) is not None:
        raise UsageError(
            "this optimizer has a gradient scaler, but a planned step does not scale its loss; keep "
            "accelerator.backward() in a loop of your own, and use lastuse.apply(model, train=True)"
        )
    closure = inspect.signature(type(innermost(optimizer)).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(f"{type(optimizer).__name__} needs a closure, which a planned step cannot give it")


class TrainStep:
    """What `train_step` returns: a callable that makes one planned step.

    A step that cannot be one program is made as a loop would make it: a differentiable call, then backward.
    """

    def __init__(
        self, model: Any, loss: Any, optimizer: Any, settings: Settings, clip: Any, group: Any
    ) -> None:
        _check(model := unwrapped(model), loss, clip)
        optimizers = listed(optimizer)
        for item in optimizers:
            _check_optimizer(item)
        self.grad_norm: Tensor | None = None
        self._model, self._clip, self._optimizers = model, clip, optimizers
        self._replicas = None if group is None else Replicas(model, group)
        self._updater = Updaters(list(map(innermost, optimizers)), settings.budget) if optimizers else None
        names = parameter_names(model) if loss is None else parameter_names(loss)[1:]
        criterion = default_loss if loss is None else loss
        call = partial(_call_loss, criterion, model)
        self._dispatcher = Dispatcher(
            Target(call, (model, loss), scalar_of, names, settings.meta_device), settings
        )
        self._failures = Failures(model, settings)
        self._as_loop = PlannedCall(partial(criterion, model), Group(replace(settings, train=True)), ())
        self._as_loop.forwards = Forwards(model, self._as_loop.group)
        self._as_loop.group.recorder = self._dispatcher.recorder
        self._reached: list[tuple[str, Tensor]] = []  # what the last backward gave gradients, with names
        self._was_whole, self._accumulating, self._has_warned = True, False, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """One whole step. Returns what the loss returned, detached."""
        if any(map(is_accumulating, self._optimizers)):
            return self.accumulate(*args, **kwargs)
        value = self._run(args, kwargs, final=True)
        if self._replicas:
            self._replicas.average_gradients(self._parameters(), self._room_for_buckets())
        if self._clip is not None:
            self.grad_norm = clip_gradients(self._parameters(), self._clip)
        if self._updater:
            for optimizer in self._updater.optimizers:
                check_step(optimizer)
            self._updater.finish()
            self._warn_of_leftovers()
        return value

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run forward and backward and add to `.grad`, without an update."""
        return self._run(args, kwargs, final=False)

    @property
    def plan(self) -> Plan | None:
        """The plan of the last step."""
        return self._dispatcher.plan if self._was_whole else self._as_loop.group.plan

    @property
    def stats(self) -> arena.Stats:
        """The counts of allocations in this thread's last step."""
        return self._dispatcher.recorder.stats

    def release(self) -> None:
        """Give idle arenas back to the system."""
        arena.release()

    def reset(self) -> None:
        """Forget all captures and plans."""
        self._dispatcher.reset()
        self._failures.clear()
        self._as_loop.forget()

    def _parameters(self) -> list[Tensor]:
        """The model's, and those outside it that the optimizer trains."""
        groups = [group for item in self._optimizers for group in innermost(item).param_groups]
        found = (*self._model.parameters(), *(item for group in groups for item in group["params"]))
        return list({id(item): item for item in found}.values())

    def _room_for_buckets(self) -> int:
        """Under a budget they take the place of the arena."""
        plan = self.plan
        if plan is None or plan.budget is None:
            return MOST_BUCKET_BYTES
        arena.release()
        return min(plan.arena_bytes, MOST_BUCKET_BYTES)

    def _warn_of_leftovers(self) -> None:
        left = [name for name, item in self._reached if item.grad is not None]
        self._reached = []
        if left and not self._has_warned:
            self._has_warned = True
            warn(
                f"this step leaves gradients on parameters that its optimizer does not hold, such as "
                f"{left[0]}, and the next backward adds to them; clear them with zero_grad() before their "
                "own step, or freeze them with requires_grad_(False) during this one"
            )

    def _plan_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._attempt(args, kwargs, final=True) is None:
            self._as_loop.prepare(args, kwargs)

    def _attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any], final: bool) -> PreparedCall | None:
        """The step as one program, if it can be one."""
        outcome = self._failures.attempt(partial(self._prepare, args, kwargs, final), args, kwargs)
        self._was_whole = not isinstance(outcome, NotCaptured)
        return None if isinstance(outcome, NotCaptured) else outcome

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], final: bool) -> Any:
        prepared = self._attempt(args, kwargs, final)
        if self._replicas:
            if not self._accumulating:
                self._replicas.share_buffers()
            self._replicas.share_new(self._parameters())
        self._accumulating = not final
        if prepared is None:
            return self._run_as_loop(partial(self._as_loop, *args, **kwargs))
        call = prepared.call
        state = (at for at in call.capture.trained if at >= len(call.capture.passed))
        self._reached = [(call.capture.block.params[at].name, call.inputs[at]) for at in state]
        if self._updater and final:  # the program may update, and free the gradients, as it goes
            for optimizer in self._updater.optimizers:
                check_step(optimizer, [item for _, item in self._reached])
        try:
            return prepared.run()
        except CheckFailed as failure:
            again = partial(self._as_loop.after_failed_check, str(failure), args, kwargs)
        return self._run_as_loop(again)

    def _run_as_loop(self, forward: Callable[[], Any]) -> Any:
        with torch.enable_grad():
            value = forward()
            loss = scalar_of(value)
        parameters = (item for item in leaves_behind([loss]) if isinstance(item, nn.Parameter))
        self._reached = [(f"a parameter of shape {tuple(item.shape)}", item) for item in parameters]
        with no_autocast():
            loss.backward()
        returned = Flattened(value)
        leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in returned.leaves]
        return Rebuilt(returned.spec, leaves).root

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], final: bool) -> PreparedCall:
        variant_of = partial(self._variant, final=final)
        try:
            return self._dispatcher.prepare(args, kwargs, variant_of)
        except BudgetError:
            if not self._updater:
                raise
            with self._updater.slicing_by_model() as has_changed:
                if not has_changed:
                    raise
                return self._dispatcher.prepare(args, kwargs, variant_of)

    def _variant(self, call: BoundCall, final: bool = True) -> Training:
        for position in call.capture.trained:
            _check_trainable(call.inputs[position], call.capture.block.params[position].name)
        needs = {"clip_grad_norm": self._clip is not None, "process_group": self._replicas is not None}
        needs_all = next((name for name, is_given in needs.items() if is_given), "")
        return Training.of(call, self._updater, final, needs_all)


def _call_loss(loss: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    refuse_communication(model, with_hooks=True)
    return loss(model, *args, **kwargs)


def _check_trainable(tensor: Tensor, name: str) -> None:
    if not tensor.is_leaf:
        raise UnsupportedCall(
            f"{name} is the result of other operations, into which a planned step cannot go back; detach it"
        )
    if has_gradient_hooks(tensor):
        raise CaptureError(f"{name} has a gradient hook, which a planned step would skip; remove it")
    if tensor.grad is not None and tensor.grad.layout != torch.strided:
        raise UnsupportedCall(f"{name} has a sparse gradient, which a planned step cannot add to")
