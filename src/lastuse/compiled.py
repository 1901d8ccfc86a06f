"""`lastuse.compile` and `lastuse.apply`."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lastuse.errors import UsageError
from lastuse.frontends.capture import Target, is_capturing
from lastuse.frontends.holders import Transparent
from lastuse.ir.nodes import Program
from lastuse.plan.plan import Plan
from lastuse.planned import Planned, Settings, example_call
from lastuse.runtime import arena as arenas

if TYPE_CHECKING:
    from lastuse.report.profile import Profile

_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_GENERATING = ("generate", "encode")  # methods of a model that call the model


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
) -> Any:
    """A module that stands in for `model` and runs it inside `budget`. See `docs/api.md`.

    `model` is a module, a function, an `ExportedProgram` or a parsed program. With example `args` or
    `kwargs` it is planned now, and otherwise at its first call. Without `model` this is a decorator.
    """
    options = {"budget": budget, "dynamic": dynamic, "exact": exact, "freeze": freeze}
    options |= {"engine": engine, "arena": arena, "keep": keep}
    settings = Settings.read(**options)
    if model is None:
        return functools.partial(compile, args=args, kwargs=kwargs, **options)
    if isinstance(model, Program):
        from lastuse.programs import compile_program

        return compile_program(model, args, **options)
    return _planned_for(Compiled(as_callable(model), settings), args, kwargs)


def apply(model: nn.Module, args: Any = None, kwargs: Any = None, **options: Any) -> Compiled:
    """As `compile`, but in place: `model(...)` and `model.generate(...)` run planned until `remove()`."""
    if not isinstance(model := unwrapped(model), nn.Module):
        raise UsageError(
            f"lastuse.apply needs an nn.Module, not a {type(model).__name__}; use lastuse.compile"
        )
    fast = _planned_for(Compiled(model, Settings.read(**options), in_place=True), args, kwargs)
    fast._lastuse_forward.install()
    return fast


def _planned_for(fast: Compiled, args: Any, kwargs: Any) -> Compiled:
    if args is not None or kwargs is not None:
        planned = fast._lastuse_forward.planned
        with torch.no_grad():
            planned.executable(planned.find(*example_call(args, kwargs)))
    return fast


def unwrapped(model: Any) -> Any:
    return model._lastuse_model if isinstance(model, Compiled) else model


def as_callable(model: Any) -> Callable[..., Any]:
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if not callable(model) or isinstance(model, type):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise UsageError(f"the model must be an nn.Module, a function or an ExportedProgram, not {what}")
    found: Callable[..., Any] = unwrapped(model)
    return found


def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        found = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        ).parameters
    except (TypeError, ValueError):
        return ()
    return tuple(name for name, item in found.items() if item.kind <= item.POSITIONAL_OR_KEYWORD)


class PlannedForward(Transparent):
    """Calls a model planned. `in_place`, it stands for the model's `forward`, and its hooks run outside."""

    def __init__(self, model: Any, settings: Settings, in_place: bool) -> None:
        self.model, self.settings, self.in_place = model, settings, in_place
        self.kept: dict[str, Any] = {}
        self.original = getattr(model, "__dict__", {}).get("forward")
        if isinstance(self.original, PlannedForward):
            self.original = self.original.original
        is_module = isinstance(model, nn.Module)
        self.__wrapped__ = (
            (self.original or types.MethodType(type(model).forward, model)) if is_module else model
        )
        self._eager = self.__wrapped__ if in_place else model
        self._users, self._lock = 0, threading.Lock()

    @functools.cached_property
    def planned(self) -> Planned:
        submodules = {path: _submodule(self.model, path) for path in self.settings.keep}
        call = functools.partial(_call_keeping, self._eager, submodules) if submodules else self._eager
        return Planned(Target(call, (self.model,), names=parameter_names(self.__wrapped__)), self.settings)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return self._eager(*args, **kwargs)
        return self.finish(self.planned(args, kwargs))

    def finish(self, result: Any) -> Any:
        if self.settings.keep:
            result, self.kept = result
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without plans."""
        return PlannedForward, (self.model, self.settings, self.in_place), {"original": self.original}

    def install(self) -> None:
        vars(self.model)["forward"] = self

    def remove(self) -> None:
        if vars(self.model).get("forward") is self:
            del vars(self.model)["forward"]
            if self.original is not None:
                vars(self.model)["forward"] = self.original

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For as long as any thread is inside."""
        with self._lock:
            self._users += 1
            self.install()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self.remove()


def _submodule(model: Any, path: str) -> nn.Module:
    try:
        module: nn.Module = model.get_submodule(path)
    except AttributeError:
        raise UsageError(f"keep names {path!r}, which is not a submodule of the model") from None
    return module


def _call_keeping(
    call: Callable[..., Any], modules: dict[str, nn.Module], /, *args: Any, **kwargs: Any
) -> Any:
    kept: dict[str, Any] = {}
    hooks = [
        module.register_forward_hook(lambda module, inputs, result, path=path: kept.update({path: result}))
        for path, module in modules.items()
    ]
    try:
        return call(*args, **kwargs), kept
    finally:
        for hook in hooks:
            hook.remove()


class Compiled(nn.Module):
    """Has the model's parameters, buffers, submodules and attributes, not copies of them."""

    _lastuse_model: Any
    _lastuse_forward: PlannedForward
    _lastuse_inner: PlannedForward  # serves the model's own calls of itself

    def __init__(self, model: Any, settings: Settings, in_place: bool = False) -> None:
        super().__init__()
        forward = PlannedForward(model, settings, in_place)
        forward.planned  # noqa: B018 - checks the paths in `keep`
        own = vars(self)
        own.update(_lastuse_model=model, _lastuse_forward=forward, _lastuse_last=[forward], forward=forward)
        if isinstance(model, nn.Module):
            own.update({name: vars(model)[name] for name in _SHARED})
            own["_lastuse_inner"] = forward if in_place else PlannedForward(model, settings, True)
            del own["training"]
        else:
            own.update(
                {name: getattr(model, name) for name in ("__name__", "__doc__") if hasattr(model, name)}
            )
            own["__wrapped__"] = model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._lastuse_last[0] = self._lastuse_forward
        if (
            self._lastuse_forward.in_place
            and vars(self._lastuse_model).get("forward") is self._lastuse_forward
        ):
            return self._lastuse_model(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """A compiled function in a class body is a method."""
        is_method = instance is not None and isinstance(self._lastuse_model, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_lastuse", "__")):
            raise AttributeError(name)
        value = getattr(self._lastuse_model, name)
        return self._with_planned_forward(value) if name in _GENERATING and inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        model = vars(self).get("_lastuse_model")
        if isinstance(model, nn.Module) and name not in vars(self):
            setattr(model, name, value)
        else:
            super().__setattr__(name, value)

    def _with_planned_forward(self, method: Callable[..., Any]) -> Callable[..., Any]:
        inner = self._lastuse_inner
        if vars(inner.model).get("forward") is inner and not inner._users:
            return method

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._lastuse_last[0] = inner
            with inner.installed():
                return method(*args, **kwargs)

        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._lastuse_model, self._lastuse_forward.settings)

    def __repr__(self) -> str:
        return f"lastuse.compile({self._lastuse_model!r})"

    def _delegate(self, method: str, *args: Any, **kwargs: Any) -> Any:
        owner = self._lastuse_model if isinstance(self._lastuse_model, nn.Module) else super()
        return getattr(owner, method)(*args, **kwargs)

    def train(self, mode: bool = True) -> Compiled:
        self._delegate("train", mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Compiled:
        self._delegate("_apply", *args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._delegate("state_dict", *args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._delegate("load_state_dict", *args, **kwargs)

    @property
    def plan(self) -> Plan | None:
        """The plan last made or used."""
        forward: PlannedForward = self._lastuse_last[0]
        return forward.planned.plan

    @property
    def stats(self) -> arenas.Stats:
        """Of this thread's last call."""
        forward: PlannedForward = self._lastuse_last[0]
        return forward.planned.recorder.stats

    @property
    def kept(self) -> dict[str, Any]:
        """The last results of the submodules named in `keep`."""
        forward: PlannedForward = self._lastuse_last[0]
        return forward.kept

    def release(self) -> None:
        """Give idle arenas back to the system."""
        arenas.release()

    def reset(self) -> None:
        """Forget all plans, and release."""
        for forward in {self._lastuse_forward, vars(self).get("_lastuse_inner", self._lastuse_forward)}:
            forward.planned.reset()
            forward.kept = {}

    def remove(self) -> None:
        """Undo `lastuse.apply`."""
        self._lastuse_forward.remove()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Make one call, and time each of its operations."""
        from lastuse.report.profile import profile_call

        return profile_call(self._lastuse_forward.planned, args, kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the last plan, its program and the weights to one file, which `lastuse.load` reads."""
        from lastuse.storage.save import save

        save(self._lastuse_last[0].planned, path)
