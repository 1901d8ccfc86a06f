"""One call from end to end: find its capture and its plan, run it, and hand back what the model would."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from lastuse.capture.capture import LOCK, Capture, Target
from lastuse.capture.trees import Flattened
from lastuse.devices.cpu import arena
from lastuse.errors import LossError, UnsupportedCall, UsageError
from lastuse.internals import free_after_fork, no_autocast
from lastuse.ir.sizes import Sizes
from lastuse.jit.ahead import Outlook
from lastuse.jit.cache import CacheEntry, CaptureCache
from lastuse.jit.call import BoundCall
from lastuse.jit.dropped import trainable_in
from lastuse.jit.executable import Executable, StatsRecorder
from lastuse.jit.frozen import Shared
from lastuse.jit.limit import Admission, untouched_bytes
from lastuse.jit.masks import known_ones
from lastuse.jit.plans import PlanKey, PlanSet
from lastuse.jit.prepared import PreparedCall
from lastuse.jit.problem import PlanningProblem
from lastuse.jit.settings import Settings
from lastuse.jit.shortcut import MISSED, Shortcut, Streak
from lastuse.jit.stored import stored_inputs
from lastuse.jit.streaming import Streaming, in_process, measured_own_bytes
from lastuse.jit.strides import unexpected_strides
from lastuse.jit.variants import Variant, inference, stored_arguments
from lastuse.memory.ledger import Ledger
from lastuse.memory.limits import IN_FORCE
from lastuse.memory.room import Mover
from lastuse.plan.plan import Plan

if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: free_after_fork(LOCK))


class Served(NamedTuple):
    """The capture and the plan that served a call."""

    entry: CacheEntry
    executable: Executable


class Dispatcher:
    """The way from each call of one target to its plan. It captures and plans whatever its caches lack."""

    def __init__(self, target: Target, settings: Settings, is_copy: bool = False) -> None:
        """The model of a copy may not be whole yet, so its limit waits for the first call."""
        self.settings = settings
        is_bounded = settings.budget is not None or settings.memory is not None
        self.captures = CaptureCache(target, settings.dynamic, is_bounded)
        self.recorder = StatsRecorder()
        self.last: Served | None = None
        self._admission = Admission(settings.limit, target)
        self.model_states: WeakKeyDictionary[Capture, Any] = WeakKeyDictionary()  # of differentiable calls
        self.seed_habits: dict[tuple[int, ...], tuple[int, ...]] = {}  # which results got their gradients
        self._frozen = Shared()
        self.shortcut: Shortcut | None = None
        self._streak = Streak()
        if settings.measure and not is_copy:
            self._admission.start()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without plans. `functools.wraps` hands a stand-in's dispatcher to its wrapper."""
        return Dispatcher, (self.captures.target, self.settings, True)

    @property
    def plan(self) -> Plan | None:
        """The plan last made or used."""
        return self.last.executable.plan if self.last else None

    def reset(self) -> None:
        """Forget all captures, plans and frozen weights, and give idle arenas back."""
        self.captures.clear()
        self._frozen.clear()
        self.last = self.shortcut = None
        arena.release()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shortcut = self.shortcut
        if shortcut and not kwargs and not IN_FORCE and (result := shortcut.call(args)) is not MISSED:
            if torch.is_grad_enabled():
                shortcut.trainable.drop()
            return result
        prepared = self.prepare(args, kwargs)
        entry, executable = prepared.call.entry, prepared.executable
        if not kwargs and not executable.streaming and self._streak.add(entry, executable, args):
            self.shortcut = Shortcut(entry, executable, args, self.recorder)
        return prepared.run()

    def prepare(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        variant_of: Callable[[BoundCall], Variant] = inference,
    ) -> PreparedCall:
        """Find or make a call's capture, and then the plan of the variant that it needs."""
        return self.prepare_bound(self.bind(args, kwargs), variant_of)

    def prepare_bound(self, call: BoundCall, variant_of: Callable[[BoundCall], Variant]) -> PreparedCall:
        """Find or make the plan for a call that has its capture. Under a limit, make room for it too."""
        self._admission.start()
        if ledger := self._admission.ledger_over(call):
            return PreparedCall(call, *self._admission.choose(call, variant_of, ledger, self), self.recorder)
        variant = variant_of(call)
        return PreparedCall(call, variant, self.executable(call, variant), self.recorder)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundCall:
        """Find or make a call's capture, and collect the inputs of its program."""
        with _unsupported():
            arguments = Flattened((args, kwargs), ints=True, known=self.captures.shared)
        leaves = arguments.leaves
        loses_gradients = not self.captures.target.is_training and torch.is_grad_enabled()
        if loses_gradients and any(getattr(leaf, "requires_grad", False) for leaf in leaves):
            raise UsageError(
                "an input requires a gradient, but a compiled model runs without autograd; "
                "train with train=True or lastuse.train_step, or call it under torch.no_grad()"
            )
        with _unsupported():
            entry, sizes = self.captures.find(arguments)
        if self.captures.share(entry, arguments):
            return self.bind(args, kwargs)
        capture = entry.capture
        inputs = [*map(leaves.__getitem__, capture.passed), *capture.state.tensors, *capture.constants]
        if loses_gradients:
            trainable_in(capture).drop()
        kept = leaves if self.captures.target.differentiable else ()
        return BoundCall(entry, sizes, inputs, arguments.nodes, kept)

    def known_plan(self, call: BoundCall, variant: Variant, ledger: Ledger) -> Executable | None:
        """The plan that `executable` would give, if it has been made."""
        return self._found(call, self._key(call, variant, ledger.limit_bytes))

    def executable(self, call: BoundCall, variant: Variant, mover: Mover | None = None) -> Executable:
        """Find or make the plan of one variant. Under a limit, `mover` knows what could make room."""
        key = self._key(call, variant, mover.ledger.limit_bytes if mover else None)
        found = self._found(call, key)
        if found and not (call.sizes and self._wants_smaller(call, key, found)):
            return found
        entry = call.entry
        with LOCK, torch.inference_mode(False), no_autocast(), entry.account.charged():
            if key not in entry.plans:  # a limit that is no longer the smallest seldom comes back
                kept = (None, key.limit_bytes)
                entry.plans = {old: plans for old, plans in entry.plans.items() if old.limit_bytes in kept}
            plans = entry.plans.get(key) or entry.plans.setdefault(key, PlanSet(call.capture))
            make, outlook = partial(self._make, call, key, mover), self._outlook(call, mover)
            if found:
                found = plans.add_smaller(call.sizes, make)
            else:
                found = plans.find(call.sizes) or plans.add(call.sizes, make, outlook)
        entry.account.eager_bytes = max(entry.account.eager_bytes, found.plan.eager_bytes)
        self.last, self.shortcut = Served(call.entry, found), None
        return found

    def _wants_smaller(self, call: BoundCall, key: PlanKey, found: Executable) -> bool:
        """Whether to plan for a call's own sizes. Tiles that nobody has asked for must not make it slow."""
        if self.settings.dynamic is not None or self.captures.is_bounded or key.limit_bytes is not None:
            return False
        plans = call.entry.plans.get(key)
        return plans is not None and plans.wants_smaller(found, call.sizes)

    def _outlook(self, call: BoundCall, mover: Mover | None) -> Outlook:
        dynamic, is_bounded = self.settings.dynamic, self.captures.is_bounded
        return Outlook(
            may_leap=dynamic is None and not (is_bounded or call.capture.trained),
            is_bounded=is_bounded,
            has_example=bool(dynamic),
            has_room=partial(self._admission.has_room, call, mover.ledger) if mover else None,
        )

    def _key(self, call: BoundCall, variant: Variant, limit_bytes: int | None) -> PlanKey:
        copied = unexpected_strides(call) if self.captures.is_bounded else ()
        stored = stored_inputs(call, stored_arguments(variant) or ())
        return PlanKey(variant, bool(known_ones(call, self.settings)), stored, copied, limit_bytes)

    def _found(self, call: BoundCall, key: PlanKey) -> Executable | None:
        plans = call.entry.plans.get(key)
        if found := plans.find(call.sizes) if plans else None:
            self.last, self.shortcut = Served(call.entry, found), None
        return found

    def _make(
        self, call: BoundCall, key: PlanKey, mover: Mover | None, sizes: Sizes, is_optional: bool
    ) -> Executable:
        problem = PlanningProblem(
            call, key, sizes, known_ones(call, self.settings), self.settings, is_optional
        )
        growth = problem.context.growth_bytes
        if mover is None or key.limit_bytes is None:
            plan = problem.plan(problem.options.budget)
        else:
            growth += untouched_bytes(call, key.stored)
            plan = self._admission.fit(call, problem, growth, mover)
        made = Executable(plan, self.settings.engine, key.for_ones).freeze(call.inputs, self._frozen)
        made.runner_for(call.inputs)  # so that what it keeps is measured
        own = measured_own_bytes(made.plan, growth)
        made.plan = in_process(made.plan, dict(problem.options.stored), key.limit_bytes, own, call.inputs)
        if key.limit_bytes is not None or key.stored.positions:
            made.streaming = Streaming(made.plan, key.stored, growth)
        return made


@contextmanager
def _unsupported() -> Iterator[None]:
    """What a capture cannot take, the model's own Python still may."""
    try:
        yield
    except (LossError, UnsupportedCall):
        raise
    except UsageError as error:
        raise UnsupportedCall(str(error)).with_traceback(error.__traceback__) from None
