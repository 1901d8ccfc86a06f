"""`lastuse.load`, and the compiled model that runs a saved program."""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from lastuse.capture.capture import Target
from lastuse.capture.guards import ArgumentGuard, Measure
from lastuse.capture.trees import Flattened
from lastuse.compiled.module import Compiled
from lastuse.errors import FormatError, ProgramError, UnsupportedCall, UsageError
from lastuse.ir.sizes import Sizes
from lastuse.jit.as_json.plans import decode_values, machine
from lastuse.jit.cache import CacheEntry, CallKey, CaptureCache
from lastuse.jit.call import BoundCall
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.executable import Executable
from lastuse.jit.plans import PlanKey, PlanSet
from lastuse.jit.settings import Settings
from lastuse.jit.variants import INFERENCE, inference
from lastuse.memory.limits import IN_FORCE
from lastuse.ops.resolve import name_of
from lastuse.saved import container
from lastuse.saved.calls import SavedCall
from lastuse.saved.captures import Revived
from lastuse.saved.relocation import on_device
from lastuse.saved.state import Restored, restore
from lastuse.support.units import parse_memory

# What a description raises as it is read, if its checksum is right but its contents are not.
_MALFORMED = (
    LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError, RuntimeError,
    zlib.error,
)  # fmt: skip


def load(
    path: str | os.PathLike[str], *, memory: int | str | None = None, device: torch.device | str | None = None
) -> Compiled:
    """Load the compiled model that `save` wrote, without any of its Python code. See `docs/saving.md`."""
    memory = parse_memory(memory)
    is_limited = memory is not None or bool(IN_FORCE)
    try:
        with torch.inference_mode(False):
            description, storages = container.read(path, stays_open=is_limited)
            description = on_device(description, device)
            options = description["options"] = description["options"] | {"memory": memory}
            model = restore(description["tensors"], storages, options["keep"], mapped=is_limited)
            return Loaded(model.train(bool(description["training"])), description)
    except (FormatError, ProgramError) as error:
        raise FormatError(f"cannot load {path}: {error}") from None
    except UsageError:
        raise
    except _MALFORMED as error:
        raise FormatError(f"cannot load {path}: it is malformed ({type(error).__name__}: {error})") from error


class Loaded(Compiled):
    """A compiled model that came from a file."""

    def __init__(self, model: Restored, description: dict[str, Any]) -> None:
        try:
            options = Settings.read(**description["options"], whole=True)
        except UsageError as error:
            raise FormatError(str(error)) from None
        super().__init__(model, options)
        forward, dispatcher = self._lastuse_forward, _SavedDispatcher(model, description, options)
        dispatcher.recorder = forward.group.recorder
        vars(forward).update(dispatcher=dispatcher, has_python=False)
        vars(self)["_lastuse_description"] = description

    def __reduce__(self) -> tuple[Any, ...]:
        return Loaded, (self._lastuse_model, self._lastuse_description)


class _SavedCaptures(CaptureCache):
    """A cache of one capture, which is decoded again where an ordinary cache would capture again."""

    def __init__(self, model: Restored, description: dict[str, Any], engine: str) -> None:
        self.call = SavedCall.decode(description["call"])
        super().__init__(Target(model, (model,), names=self.call.names), dynamic=False, is_bounded=False)
        self._model, self._description, self._engine = model, description, engine
        self._latest: CacheEntry | None = None

    def clear(self) -> None:
        super().clear()
        self._latest = None

    def current(self) -> CacheEntry:
        """The entry for the weights and for torch's settings as they are now."""
        latest, key = self._latest, CallKey.of(self.call.spec, ())
        if latest is None or latest.key != key or latest.capture.state.change():
            latest = self._latest = self._revive(key)
        return latest

    def _revive(self, key: CallKey) -> CacheEntry:
        wanted, planned = self._description["default_dtype"], self._description["planned"]
        if name_of(torch.get_default_dtype()) != wanted:
            raise UsageError(f"the model was saved with torch's default dtype {wanted}; set that to run it")
        revived = Revived(self._model, self._description)
        guard = ArgumentGuard(revived.capture, self.call.examples)
        entry = CacheEntry(key, revived.capture, guard, revived.masks)
        if planned["machine"] == machine() and self._description["options"].get("memory") is None:
            executable = Executable(revived.plan(), self._engine, bool(planned["for_ones"]))
            plans = entry.plans[PlanKey(INFERENCE, executable.for_ones)] = PlanSet(revived.capture)
            plans.keep(executable)
        return entry

    def _add(
        self, key: CallKey, arguments: Flattened, found: tuple[Measure, ...]
    ) -> tuple[CacheEntry, Sizes]:
        if not self.call.is_like(arguments):
            raise _Mismatch(self.call.mismatch(arguments, "give it arguments like the saved ones"))
        entry = replace(self.current(), key=key)
        if (sizes := entry.guard.sizes(arguments.leaves, found)) is None:
            varying = bool(entry.capture.symbols.example)
            advice = (
                "its program does not hold for these sizes" if varying else "compile it with dynamic=True"
            )
            raise _Mismatch(self.call.mismatch(arguments, advice))
        return self._used(entry), sizes


class _Mismatch(UnsupportedCall):
    """The error that the arguments, unless adapted, are not those that the program takes."""


class _SavedDispatcher(Dispatcher):
    """The dispatcher of a loaded model, which adapts a call to the saved one where it can."""

    captures: _SavedCaptures

    def __init__(self, model: Restored, description: dict[str, Any], options: Settings) -> None:
        super().__init__(Target(model, (model,)), options)
        self.captures = _SavedCaptures(model, description, options.engine)
        self.prepare_bound(self._example_call(description["planned"]), inference)

    def _example_call(self, planned: dict[str, Any]) -> BoundCall:
        """The call that the saved plan was for. A mask without data counts as all ones."""
        entry, examples = self.captures.current(), self.captures.call.examples
        inputs = [*(examples[leaf] for leaf in entry.capture.passed), *entry.capture.state.tensors]
        if not planned["for_ones"]:
            for position in entry.masks or ():
                inputs[position] = torch.zeros_like(inputs[position], device="cpu")
        return BoundCall(entry, decode_values(planned["sizes"]), inputs, [])

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundCall:
        arranged = self.captures.call.arranged(args, kwargs)
        try:
            return super().bind(*arranged)
        except _Mismatch as error:
            refusal, entry = UsageError(*error.args), self.captures.current()
        capture = entry.capture
        changes_containers = any(effect.argument is not None for effect in capture.effects)
        # A copy of the arguments would hide from the caller what the call changes in them.
        if not changes_containers and all(
            position >= len(capture.passed) for position in entry.guard.written
        ):
            with suppress(_Mismatch):
                return super().bind(*self.captures.call.adapted(Flattened(arranged, ints=True)))
        raise refusal
