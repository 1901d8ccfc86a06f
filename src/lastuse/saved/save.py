"""`Compiled.save`. A file has the captured program, from which any machine can plan, and this machine's
plan.
"""

from __future__ import annotations

import os
from dataclasses import astuple
from typing import Any

from lastuse.capture.capture import LOCK, Capture
from lastuse.capture.containers import Container, Names, entries
from lastuse.capture.effects import Effect
from lastuse.capture.state import StateGuard
from lastuse.errors import UsageError
from lastuse.ir.nodes import Function
from lastuse.jit.as_json.plans import encode_plan, machine
from lastuse.jit.as_json.programs import defined, encode_function, refusal
from lastuse.jit.cache import CacheEntry
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.executable import Executable
from lastuse.ops.resolve import name_of
from lastuse.saved import container
from lastuse.saved.calls import encode_call
from lastuse.saved.sizes import encode_symbols
from lastuse.saved.state import Slots, encode_tensors
from lastuse.saved.trees import encode_tree, encode_value
from lastuse.support.user_code import warn

OPTIONS = ("budget", "dynamic", "exact", "freeze", "engine", "arena", "keep")


def save(dispatcher: Dispatcher, path: str | os.PathLike[str]) -> None:
    """Write the dispatcher's last capture, its plan and the model's tensors to a file."""
    with LOCK:
        if dispatcher.last is None:
            raise UsageError(
                "there is no plan to save yet: call the model once, or compile it with arguments"
            )
        entry, executable = dispatcher.last
        capture, target = entry.capture, dispatcher.captures.target
        if not capture.state.is_untouched() and (change := capture.state.change()):
            raise UsageError(f"{change} has changed since the last plan; call the model once more, then save")
        tensors, storages = encode_tensors([*capture.state.tensors, *capture.constants], target.roots[0])
        description = {
            "options": {name: getattr(dispatcher.settings, name) for name in OPTIONS},
            "training": bool(getattr(target.roots[0], "training", False)),
            "default_dtype": name_of(entry.key.settings.default_dtype),
            "call": encode_call(entry, target.names),
            "capture": _encode_capture(capture),
            "tensors": tensors,
            "planned": _encode_planned(entry, executable, dispatcher.settings.freeze),
        }
        container.write(path, description, storages)
    if dispatcher.captures.has_other_structures(entry):
        warn(
            f"{path} can only make calls like the last, and the model has also had other arguments. After "
            "generate, that is the step for one token, which needs a filled cache. To save another call, "
            "make it last; to generate elsewhere, use lastuse.apply on the model there"
        )


def _encode_capture(capture: Capture) -> dict[str, Any]:
    function = Function("main", capture.block, frozenset(capture.block.params))
    if reason := refusal(function):
        raise UsageError(f"cannot save the model: {reason}")
    return {
        "function": encode_function(function),
        "held": [capture.held.get(var, 0) for var in defined(capture.block)],
        "symbols": encode_symbols(capture.symbols),
        "passed": capture.passed,
        "outcome": encode_tree(capture.result_spec),
        "effects": [_encode_effect(effect, capture.state) for effect in capture.effects],
        "handovers": [
            [param, argument, encode_value(key), result]
            for param, argument, key, result in map(astuple, capture.donations)
        ],
    }


def _encode_effect(effect: Effect, state: StateGuard) -> list[Any]:
    """Encode a call's effect on a Python object. Of the model's attributes, only tensors survive loading."""
    if effect.argument is not None:
        return [
            effect.argument,
            list(map(encode_value, effect.keys)),
            list(map(encode_value, effect.removed)),
        ]
    if isinstance(effect.container, Slots):
        return [None, [key and str(effect.container.position(key, state.tensors)) for key in effect.keys], []]
    for key in effect.removed:
        _slot(effect.container, key, state, removed=True)
    return [None, [_slot(effect.container, key, state) for key in effect.keys], []]


def _slot(container: Container, key: Any, state: StateGuard, removed: bool = False) -> str:
    """The position of the tensor that a call replaces, or nothing if the model never reads the attribute."""
    same = [at for at, other in enumerate(state.containers) if _namespace(other) is _namespace(container)]
    for position, places in enumerate(state.places):
        if not removed and any((at, key) in places for at in same):
            return str(position)
    for at in same:
        is_held = key in (getattr(state.containers[at], "names", None) or entries(state.containers[at]))
        if is_held and not state.discards((at, key)):
            name = f"{state.paths[at]}.{key}".strip(".")
            raise UsageError(f"the saved call would change {name}; call the model once more, then save")
    return ""


def _namespace(container: Container) -> Any:
    return container.namespace if isinstance(container, Names) else container


def _encode_planned(entry: CacheEntry, executable: Executable, freeze: bool) -> dict[str, Any]:
    """Encode the plan, unless it is frozen (it has weights in it) or streams (it is for one process)."""
    plan = executable.plan
    storable = not freeze and not executable.streaming and not refusal(plan.function)
    return {
        "sizes": {name: plan.sizes[name] for name in entry.capture.symbols.example},
        "masks": entry.masks,
        "for_ones": executable.for_ones,
        "machine": machine(entry.key.settings) if storable else None,
        "plan": encode_plan(plan) if storable else None,
    }
