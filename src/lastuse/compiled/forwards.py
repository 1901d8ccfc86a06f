"""Stand-ins for `forward`, through which a model's own methods run it planned.

A method such as `generate` may call the model, or a part of it: an encoder, or the base model under an
adapter. So every submodule gets a stand-in, and whichever is called outermost is captured whole. If
that fails it runs as Python, and the stand-ins that it calls take their turn.
"""

from __future__ import annotations

import functools
import inspect
import threading
import types
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import nn

from lastuse.capture.capture import LOCK, Target, is_capturing
from lastuse.capture.containers import Transparent
from lastuse.capture.sources import failing_line
from lastuse.capture.survey import Survey
from lastuse.compiled.copies import hide_from_shallow_copies
from lastuse.compiled.failures import Failures, NotCaptured, refuse_communication
from lastuse.compiled.group import Group
from lastuse.compiled.keeping import call_keeping, submodule
from lastuse.compiled.models import has_python_forward, is_in_training, parameter_names
from lastuse.differentiable.call import ViewsAnArgument, call_with_gradients, prepare_with_gradients
from lastuse.differentiable.rerun import is_rerunning
from lastuse.errors import CheckFailed
from lastuse.internals import is_in_checkpoint, is_observed, is_transforming
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.payoff import Unprofitable
from lastuse.jit.settings import Settings
from lastuse.jit.shortcut import MISSED
from lastuse.jit.variants import INFERENCE
from lastuse.memory.ledger import HOST_LEDGER
from lastuse.memory.limits import IN_FORCE
from lastuse.updates.hooks import slice_stored_steps

_NOT_WORTH_A_PLAN = 16 << 20  # of working memory in eager


class _TakenBack(NamedTuple):
    """The outcome of a call that has not passed the model's checks."""

    reason: str


class PlannedCall(Transparent):
    """A stand-in that calls a model or a function planned, its hooks included."""

    runs_hooks = True
    has_python = True  # not so a model that was loaded from a file
    is_part = False

    def __init__(self, model: Any, group: Group, keep: tuple[str, ...]) -> None:
        self.model, self.group, self.keep = model, group, keep

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without plans."""
        return type(self), (self.model, self.group, self.keep), {"original": self.original}

    @property
    def __wrapped__(self) -> Any:
        return self.model.forward if isinstance(self.model, nn.Module) else self.model

    def eager(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call as it is written."""
        return self.model(*args, **kwargs)

    @functools.cached_property
    def dispatcher(self) -> Dispatcher:
        """The dispatcher of calls without gradients."""
        return self._new_dispatcher(self.group.settings, differentiable=False)

    @functools.cached_property
    def differentiator(self) -> Dispatcher:
        """The dispatcher of calls with gradients. Weights that are being trained cannot be frozen."""
        return self._new_dispatcher(replace(self.group.settings, freeze=False), differentiable=True)

    @functools.cached_property
    def failures(self) -> Failures:
        """The kinds of call that could not be captured."""
        return Failures(self.model, self.group.settings)

    @functools.cached_property
    def forwards(self) -> Forwards:
        """The stand-ins of the model's modules, or of those that the function can reach."""
        if isinstance(self.model, nn.Module):
            return Forwards(self.model, self.group)
        reached = Survey([self.model]).objects.values()
        return Forwards(nn.ModuleList(item for item in reached if isinstance(item, nn.Module)), self.group)

    def _new_dispatcher(self, settings: Settings, differentiable: bool) -> Dispatcher:
        for path in self.keep:
            submodule(self.model, path)
        roots, names = (self.model, self.original), parameter_names(self.__wrapped__)
        dispatcher = Dispatcher(
            Target(self._captured, roots, names=names, differentiable=differentiable), settings
        )
        dispatcher.recorder = self.group.recorder
        dispatcher.captures.may_give_up = self._may_go_unplanned
        if differentiable and isinstance(self.group.last, Dispatcher):
            dispatcher.captures.variation.take_hints(self.group.last.captures.variation)
        return dispatcher

    def _may_go_unplanned(self, eager_bytes: int) -> bool:
        """Only where that breaks no promise: a budget has room for eager, and a limit has its net."""
        settings = self.group.settings
        if settings.whole or settings.budget == "min":
            return False
        if isinstance(settings.budget, int):
            return eager_bytes <= settings.budget
        return not settings.is_limited or HOST_LEDGER.has_net or eager_bytes <= _NOT_WORTH_A_PLAN

    def _captured(self, /, *args: Any, **kwargs: Any) -> Any:
        for model in (self.model, *args):
            refuse_communication(model, with_hooks=model is not self.model or self.runs_hooks)
        return self._keeping(args, kwargs)

    def _keeping(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.keep:
            return self.eager(*args, **kwargs)
        return call_keeping(
            self.eager, {path: submodule(self.model, path) for path in self.keep}, args, kwargs
        )

    def forget(self) -> None:
        """Drop all captures and plans, those of the modules' stand-ins too."""
        for call in (self, *vars(self).get("forwards", ())):
            for name in ("dispatcher", "differentiator"):
                if dispatcher := vars(call).get(name):
                    dispatcher.reset()
            call.failures.clear()
        self.group.kept, self.group.last = {}, None

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plan a call without making it. The parts of one that runs as Python are planned as they come."""
        trains = self.group.settings.train
        self.group.last = dispatcher = self.differentiator if trains else self.dispatcher
        with torch.set_grad_enabled(trains):
            prepare = prepare_with_gradients if trains else type(dispatcher).prepare
            outcome = self.failures.attempt(lambda: prepare(dispatcher, args, kwargs), args, kwargs)
        if isinstance(outcome, NotCaptured):
            with self.group.parts.running(outcome.part) as shared:
                self.group.last = shared

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_capturing() or is_rerunning():
            return self.eager(*args, **kwargs)
        self.group.parts.note_call(args, kwargs)
        if not kwargs and (result := self._repeated(args)) is not MISSED:
            return result
        try:
            result = self.failures.attempt(lambda: self._planned(args, kwargs), args, kwargs)
        except Unprofitable as stop:
            result = self._without_compiling(stop.reason, stop.eager_bytes)
        except ViewsAnArgument:
            result = NotCaptured(f"{type(self.model).__name__}: it returns a view of its input", is_told=True)
        except CheckFailed as failure:
            if not self.has_python:
                raise
            result = _TakenBack(str(failure))
        if isinstance(result, _TakenBack):
            result = self.after_failed_check(result.reason, args, kwargs)
        elif isinstance(result, NotCaptured):
            result = self._as_python(result, args, kwargs)
        if self.keep:
            result, self.group.kept = result
        return result

    def _repeated(self, args: tuple[Any, ...]) -> Any:
        """Go straight to the last call's shortcut, where nothing on the ordinary way to it would act."""
        group = self.group
        if self.keep or IN_FORCE or torch.is_grad_enabled() or group.parts.shared or is_transforming():
            return MISSED
        dispatcher = self.dispatcher
        if group.last is not dispatcher or (shortcut := dispatcher.shortcut) is None:
            return MISSED
        return shortcut.call(args)

    def _planned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        group, with_gradients = self.group, torch.is_grad_enabled()
        shared, trains = group.parts.shared, with_gradients and group.settings.train
        dispatcher = self.differentiator if trains else self.dispatcher
        group.last = shared or dispatcher
        if trains and group.settings.is_limited:
            slice_stored_steps()
        if trains:  # code that has not asked for this plan may write to any result
            declines_views = (self.is_part or group.settings.unasked) and not group.settings.whole
            return call_with_gradients(dispatcher, args, kwargs, shared, declines_views)
        if shared:
            return shared.prepare(dispatcher, dispatcher.bind(args, kwargs), INFERENCE).run()
        if with_gradients and is_in_training(self.model):
            group.warn_once(
                "train",
                f"a {type(self.model).__name__} in training mode is called with gradients on, but under "
                "lastuse it gets none; pass train=True to train it, or call eval() or use torch.no_grad()",
            )
        return dispatcher(args, kwargs)

    def _without_compiling(self, reason: str, eager_bytes: int) -> NotCaptured:
        """The modules of a call that takes little memory are not worth their plans either."""
        settings, name = self.group.settings, getattr(self.model, "__name__", type(self.model).__name__)
        is_small = settings.budget is not None or eager_bytes <= _NOT_WORTH_A_PLAN
        if not settings.unasked:
            self.group.warn_once(
                "payoff",
                f"lastuse has stopped compiling new calls of {name}, since they seldom come again. They run "
                f"as Python{'' if is_small else ' around planned modules'}, with the same results. "
                f"The cause: {reason}",
            )
        return NotCaptured(f"{name}: {reason}", plans_parts=not is_small, is_told=True)

    def _as_python(self, why: NotCaptured, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call as it is written, with each module that it calls planned under one budget."""
        group = self.group
        if not why.plans_parts:
            return self._unplanned(args, kwargs)
        stand_ins = group.autograd(self._modules()) if group.is_active else self.forwards.installed()
        try:
            with stand_ins, self.group.parts.running(why.part, why.is_told) as shared:
                self.group.last = shared
                result = self._keeping(args, kwargs)
            returned = result.values() if isinstance(result, dict) else ()
            group.parts.note_objects(shared, (*args, *kwargs.values(), result, *returned))
            return result
        except Exception as error:
            self.failures.forgive(args, kwargs)
            places = None, failing_line(error).place  # an error on another line has another cause
            if why.refusal and why.refusal.place in places and why.explains(error) and not group.parts.shared:
                raise why.refusal from error
            raise

    def after_failed_check(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call that was taken back as it is written, so that the model raises its own error."""
        result = self._unplanned(args, kwargs)
        if not self.group.settings.unasked:
            self.group.warn_once(
                "check", f"{reason}, but its Python raises nothing; such calls run unplanned"
            )
        return result

    def _unplanned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.group.autograd(self._modules()), self.group.parts.unplanned():
            return self._keeping(args, kwargs)

    def _modules(self) -> nn.Module:
        return self.model if isinstance(self.model, nn.Module) else self.forwards.root.model


class PlannedForward(PlannedCall):
    """A stand-in in a module's `forward` attribute, so that the module's own hooks run outside it.

    `original` is the module's own value of that attribute, and `covered` another group's stand-in.
    It passes for the bound method that it replaces, so that libraries can wrap it and bind it again.
    """

    runs_hooks = False
    covered: PlannedForward | None = None

    def __init__(self, model: Any, group: Group, keep: tuple[str, ...]) -> None:
        super().__init__(model, group, keep)
        self.original = _own_forward(model)

    @property
    def __wrapped__(self) -> Any:
        if self.original:
            return self.original
        cls = type(self.model)
        for base in cls.__mro__:  # as `inspect.getattr_static` would, which takes longer than a small layer
            if "forward" in base.__dict__:
                return base.__dict__["forward"].__get__(self.model, cls)
        raise AttributeError("forward")

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that `lastuse exec` has planned is saved and copied as if it had not."""
        if not self.group.settings.unasked:
            return super().__reduce__()
        return (getitem, ([self.original], 0)) if self.original else (getattr, (self.model, "forward"))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` and `inspect.ismethod` ask for, once the true class has not matched."""
        return types.MethodType if isinstance(self.__wrapped__, types.MethodType) else type(self)

    def __getattr__(self, name: str) -> Any:
        """`__self__`, `__name__`, `__code__` and the rest are the method's."""
        if "model" not in vars(self) or name in ("__setstate__", "__deepcopy__"):  # as while it is unpickled
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @property
    def __func__(self) -> Callable[..., Any]:
        """The method's function, which runs planned if it is given this module."""
        owner, function = self.__wrapped__.__self__, self.__wrapped__.__func__

        @functools.wraps(function)
        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs) if module is owner else function(module, *args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(function)
        return forward

    def eager(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method that it stands in for."""
        return self.__wrapped__(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.group.settings.unasked and is_observed()) and self._serves():
            return super().__call__(*args, **kwargs)
        return (self.covered or self.eager)(*args, **kwargs)

    def _serves(self) -> bool:
        """Not in a `checkpoint` unless applied: backward runs that again, when this stand-in is gone."""
        return self.group.is_active and (self.group.applied or not is_in_checkpoint())

    def renewed(self) -> PlannedForward:
        """Give itself, or a new stand-in if the module has another `forward` by now.

        That `forward` may well call this one.
        """
        if _own_forward(self.model) is self.original:
            return self
        return type(self)(self.model, self.group, self.keep)

    def install(self) -> None:
        """Become the module's `forward`."""
        hide_from_shallow_copies()
        found = vars(self.model).get("forward")
        self.covered = found if isinstance(found, PlannedForward) and found is not self else None
        method = self.__wrapped__  # the class has these names too, so `__getattr__` is not asked for them
        vars(self).update(__doc__=method.__doc__, __annotations__=getattr(method, "__annotations__", {}))
        vars(self.model)["forward"] = self

    def remove(self) -> None:
        """Give the module its `forward` back.

        One that something else has wrapped meanwhile stays, and passes its calls on.
        """
        if vars(self.model).get("forward") is self:
            del vars(self.model)["forward"]
            if (before := self.covered or self.original) is not None:
                vars(self.model)["forward"] = before


class _PlannedPart(PlannedForward):
    """A submodule's stand-in. A model in training may share the submodule, so it drops no gradient."""

    is_part = True

    def _serves(self) -> bool:
        if not super()._serves() or is_capturing() or is_rerunning():
            return False
        if self.group.settings.train or not torch.is_grad_enabled():
            return True
        self.group.warn_once(
            "part",
            f"a {type(self.model).__name__} inside a model under lastuse.apply is called with gradients "
            "enabled, so it runs unplanned; call it under torch.no_grad(), or pass train=True",
        )
        return False


class Forwards:
    """The stand-ins of a model and of its submodules. Each keeps its plans while it is not installed."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.group = group
        self.root = PlannedForward(model, group, group.settings.keep)
        self._parts: dict[int, PlannedForward] = {}

    def __iter__(self) -> Iterator[PlannedForward]:
        return iter((self.root, *self._parts.values()))

    def apply(self) -> None:
        """Install the stand-ins for all threads, in the place of those of an earlier `apply`."""
        with LOCK:
            self._install()
            self.group.applied = True
            for forward in self:
                if forward.covered and forward.covered.group.applied:
                    forward.covered.group.settings.limit.lift()
                    forward.covered = None

    def remove(self) -> None:
        """Undo `apply`, and lift the model's limit."""
        with LOCK:
            self.group.applied = False
            self.group.settings.limit.lift()
            self._remove_if_idle()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Install the stand-ins inside a block. They serve this thread alone."""
        thread, users = threading.get_ident(), self.group.users
        with LOCK:
            self._install()
            users[thread] += 1
        try:
            with self.group.autograd(self.root.model):
                yield
        finally:
            with LOCK:
                users -= Counter([thread])
                self._remove_if_idle()

    def around(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method of the model, so that the stand-ins are installed while it runs."""

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.installed():
                result = method(*args, **kwargs)
            return self._resumed(result) if inspect.isgenerator(result) else result

        return call

    def _resumed(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """A method that streams its results runs each time that one is asked for."""
        sent = None
        try:
            while True:
                with self.installed():
                    item = generator.send(sent)
                sent = yield item
        except StopIteration as stop:
            return stop.value
        finally:
            generator.close()

    def _install(self) -> None:
        if self.group.applied or self.group.users:
            return
        self.root, model = self.root.renewed(), self.root.model
        self._parts = {
            id(part): (self._parts.get(id(part)) or _PlannedPart(part, self.group, ())).renewed()
            for part in model.modules()
            if part is not model and has_python_forward(part)
        }
        for forward in self:
            forward.install()

    def _remove_if_idle(self) -> None:
        if not self.group.applied and not self.group.users:
            for forward in self:
                forward.remove()


def _own_forward(module: nn.Module) -> Any:
    """Under `lastuse exec`, another module's stand-in is a method that the script has borrowed."""
    found = vars(module).get("forward")
    if not isinstance(found, PlannedForward) or (found.model is not module and found.group.settings.unasked):
        return found
    return found.original
