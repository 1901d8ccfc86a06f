"""`lastuse.compile` and `lastuse.apply`."""

from __future__ import annotations

import functools
import inspect
import os
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lastuse.compiled.forwards import Forwards, PlannedCall
from lastuse.compiled.group import Group
from lastuse.compiled.models import is_exported
from lastuse.devices.cpu import arena as arenas
from lastuse.errors import UsageError
from lastuse.internals import MODULE_CONVERT, REGISTRIES, UNSAVED_BUFFERS
from lastuse.ir.nodes import Program
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.settings import Settings, example_call
from lastuse.jit.shared_budget import SharedBudget
from lastuse.plan.plan import Plan

if TYPE_CHECKING:
    from lastuse.jit.profile import Profile

_SHARED = (*REGISTRIES, UNSAVED_BUFFERS)


def compile(
    model: Any = None,
    args: Any = None,
    kwargs: Any = None,
    *,
    budget: int | str | None = None,
    dynamic: bool | None = None,
    exact: bool = False,
    freeze: bool = False,
    engine: str = "auto",
    arena: bool = True,
    keep: Any = (),
    memory: int | str | None = None,
    train: bool = False,
    whole: bool = False,
) -> Any:
    """Make a module that stands in for `model` and runs it inside `budget`. See `docs/api.md`.

    `model` is a module, a function, an `ExportedProgram` or a parsed program. With example `args` or `kwargs`
    it is planned now, and otherwise at its first call. Without `model` this is a decorator.
    """
    options: dict[str, Any] = {"budget": budget, "dynamic": dynamic, "exact": exact, "freeze": freeze}
    options |= {
        "engine": engine,
        "arena": arena,
        "keep": keep,
        "memory": memory,
        "train": train,
        "whole": whole,
    }
    settings = Settings.read(**options)
    if model is None:
        return functools.partial(compile, args=args, kwargs=kwargs, **options)
    if isinstance(model, Program):
        from lastuse.language.module import compile_program

        return compile_program(model, args, **options)
    return _planned_for(Compiled(as_callable(model), settings), args, kwargs)


def apply(model: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Compiled:
    """Compile in place, so that `model(...)` and `model.generate(...)` run planned until `remove()`.

    `model` is a module, or a pipeline: an object that has modules among its attributes.
    """
    if not isinstance(model := unwrapped(model), nn.Module):
        if args is not None or kwargs is not None:
            raise UsageError("lastuse.apply takes an example call only with an nn.Module")
        model = _Pipeline(model)
    fast = _planned_for(Compiled(model, Settings.read(**options), in_place=True), args, kwargs)
    fast._lastuse_forwards.apply()
    return fast


class _Pipeline(nn.Module):
    """The modules of a pipeline as one module. Calling it calls the pipeline, which runs as it is written."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__()
        attributes = getattr(pipeline, "__dict__", {})
        modules = {name: unwrapped(item) for name, item in attributes.items() if isinstance(item, nn.Module)}
        if not modules:
            raise UsageError(
                f"lastuse.apply needs an nn.Module or a pipeline of them, not a {type(pipeline).__name__}; "
                "use lastuse.compile"
            )
        self.pipeline, self.components = pipeline, nn.ModuleDict(modules)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.pipeline(*args, **kwargs)


def _planned_for(fast: Compiled, args: Any, kwargs: Any) -> Compiled:
    if args is not None or kwargs is not None:
        fast._lastuse_forward.prepare(*example_call(args, kwargs))
    return fast


def unwrapped(model: Any) -> Any:
    """The model inside a `Compiled`, or any other object as it is."""
    return model._lastuse_model if isinstance(model, Compiled) else model


def as_callable(model: Any) -> Callable[..., Any]:
    """Turn what the user has given as a model into something to call, or raise `UsageError`."""
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if not callable(model) or isinstance(model, type):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise UsageError(f"the model must be an nn.Module, a function or an ExportedProgram, not {what}")
    found: Callable[..., Any] = unwrapped(model)
    return found


def _is_method(value: Any, model: Any) -> bool:
    """Any method of a module may run it. So may one that was set on the instance as a `partial`."""
    bound = inspect.ismethod(value) or isinstance(value, functools.partial)
    return bound and isinstance(model, nn.Module)


class Compiled(nn.Module):
    """A module that stands in for a model. It has the model's tensors, submodules and attributes."""

    _lastuse_model: Any
    _lastuse_forward: PlannedCall
    _lastuse_forwards: Forwards  # serve the calls that a module's own methods make

    def __init__(self, model: Any, settings: Settings, in_place: bool = False) -> None:
        super().__init__()
        if settings.train and is_exported(model):
            raise UsageError("an ExportedProgram has lost any custom backward; train the original module")
        group, own = Group(settings), vars(self)
        forward = PlannedCall(model, group, settings.keep)
        own.update(_lastuse_model=model, _lastuse_forward=forward, forward=forward)
        if isinstance(model, nn.Module):
            own.update({name: vars(model)[name] for name in _SHARED}, _lastuse_forwards=forward.forwards)
            del own["training"]
            if in_place:
                own["_lastuse_forward"] = self._lastuse_forwards.root
        else:
            own.update(
                {name: getattr(model, name) for name in ("__name__", "__doc__") if hasattr(model, name)}
            )
            own["__wrapped__"] = model
        self._lastuse_forward.dispatcher  # noqa: B018 - checks the paths in `keep`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._lastuse_forward.group.applied:
            return self._lastuse_model(*args, **kwargs)
        return self._call_impl(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """A compiled function in a class body is a method."""
        is_method = instance is not None and isinstance(self._lastuse_model, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_lastuse", "__")):
            raise AttributeError(name)
        value = getattr(self._lastuse_model, name)
        return self._lastuse_forwards.around(value) if _is_method(value, self._lastuse_model) else value

    def __setattr__(self, name: str, value: Any) -> None:
        model = vars(self).get("_lastuse_model")
        if isinstance(model, nn.Module) and name not in vars(self):
            setattr(model, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._lastuse_model, self._lastuse_forward.group.settings)

    def __repr__(self) -> str:
        return f"lastuse.compile({self._lastuse_model!r})"

    def _delegate(self, method: str, *args: Any, **kwargs: Any) -> Any:
        owner = self._lastuse_model if isinstance(self._lastuse_model, nn.Module) else super()
        return getattr(owner, method)(*args, **kwargs)

    def train(self, mode: bool = True) -> Compiled:
        """Set the model's mode."""
        self._delegate("train", mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Compiled:
        self._delegate(MODULE_CONVERT, *args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own state, under its own names."""
        return self._delegate("state_dict", *args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load state into the model."""
        return self._delegate("load_state_dict", *args, **kwargs)

    @property
    def _lastuse_last(self) -> Dispatcher:
        """The dispatcher of the last call that had no gradients, as far as that is known."""
        last = self._lastuse_forward.group.last
        if isinstance(last, SharedBudget):
            raise UsageError(f"a call that runs as Python cannot be saved: {'; '.join(last.eager_parts)}")
        is_usable = last is not None and not last.captures.target.differentiable
        return last if last and is_usable else self._lastuse_forward.dispatcher

    @property
    def plan(self) -> Plan | None:
        """The plan last made or used."""
        group = self._lastuse_forward.group
        return group.plan if group.last else self._lastuse_forward.dispatcher.plan

    @property
    def stats(self) -> arenas.Stats:
        """The counts of allocations in this thread's last call."""
        return self._lastuse_forward.group.recorder.stats

    @property
    def kept(self) -> dict[str, Any]:
        """The last results of the submodules named in `keep`."""
        return self._lastuse_forward.group.kept

    def release(self) -> None:
        """Give idle arenas back to the system."""
        arenas.release()

    def reset(self) -> None:
        """Forget all plans, and give idle arenas back."""
        vars(self)["forward"].forget()

    def remove(self) -> None:
        """Undo `lastuse.apply`."""
        if self._lastuse_forward.group.applied:
            self._lastuse_forwards.remove()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Make one call, and time each of its operations."""
        from lastuse.jit.profile import profile_call

        return profile_call(self._lastuse_forward.dispatcher, args, kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the last plan, its program and the weights to one file, which `lastuse.load` reads."""
        from lastuse.saved.save import save

        save(self._lastuse_last, path)
