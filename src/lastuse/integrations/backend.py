"""`torch.compile(model, backend="lastuse")`: the stretches between graph breaks, under one budget.

AOTAutograd takes care of mutation, aliasing and autograd, and leaves plain graphs for forward and backward.
Under a budget, forward saves only its inputs and its random draws. Backward then holds the whole stretch,
which lets the planner tile and recompute it as it would a training step.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from lastuse.capture.capture import Target
from lastuse.errors import UsageError
from lastuse.integrations.partition import save_only_inputs
from lastuse.internals import aot_autograd, compiled_call_code
from lastuse.ir.nodes import Function
from lastuse.ir.types import is_tensor
from lastuse.jit.call import BoundCall
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.settings import Settings
from lastuse.jit.shared_budget import SharedBudget
from lastuse.jit.variants import Inference
from lastuse.plan.plan import Context, Plan

_OPTIONS = ("budget", "exact", "engine", "arena")
_HELD_ELSEWHERE = ("primals", "tangents")  # how AOTAutograd names the inputs, and the gradients of results
_stretches: list[weakref.ref[PlannedGraph]] = []
_latest = threading.local()  # `shared` is the budget of the last call, which its backward goes on with


def backend(
    graph: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """Compile one of `torch.compile`'s graphs. Torch finds this function by its entry point."""
    try:
        settings = _settings(options or {}, mode)
    except UsageError as error:
        return partial(_refuse, str(error))  # raised here, it would be wrapped in an error of torch's
    compile_both = aot_autograd().backend(
        fw_compiler=lambda forward, _: PlannedGraph(forward, settings, frees_inputs=False),
        bw_compiler=lambda backward, _: PlannedGraph(
            backward, settings, frees_inputs=settings.budget is None
        ),
        partition_fn=aot_autograd().default_partition if settings.budget is None else save_only_inputs,
        keep_inference_input_mutations=True,
    )
    compiled: Callable[..., Any] = compile_both(graph, inputs)
    return compiled


def plans() -> list[Plan]:
    """The last plan of each stretch that has run, forward or backward, in the order of their compilation."""
    stretches = (reference() for reference in list(_stretches))
    return [plan for stretch in stretches if stretch and (plan := stretch.dispatcher.plan)]


def _settings(options: Mapping[str, Any], mode: Any) -> Settings:
    if mode not in (None, "default"):
        raise UsageError(f"the backend has no mode {mode!r}; pass options={{'budget': ...}}")
    if unknown := options.keys() - set(_OPTIONS):
        raise UsageError(f"the backend has no option {min(unknown)!r}; it has {', '.join(_OPTIONS)}")
    return Settings.read(**options)


def _refuse(message: str, *args: Any) -> NoReturn:
    raise UsageError(message)


def _shared_budget(settings: Settings) -> SharedBudget:
    """That of the call in progress. A backend hears nothing of calls, so it is kept in the frame of each."""
    shared: SharedBudget | None = getattr(_latest, "shared", None)
    if (frame := _call_frame()) is not None:
        shared = frame.f_locals.get(__name__)
    if shared is None or shared.budget != settings.budget:
        shared = SharedBudget(settings)
    if frame is not None:
        frame.f_locals[__name__] = _latest.shared = shared
    return shared


def _call_frame() -> FrameType | None:
    """That of the outermost compiled function that is running. Backward has none."""
    found, frame, wrapper = None, sys._getframe().f_back, compiled_call_code()
    while frame is not None:
        if frame.f_code is wrapper:
            found = frame
        frame = frame.f_back
    return found


class PlannedGraph:
    """One graph, planned at its first call. Sizes vary here if they do for `torch.compile`."""

    def __init__(self, graph: GraphModule, settings: Settings, frees_inputs: bool) -> None:
        self._boxed_call = True  # tells AOTAutograd that a call takes one list, and empties it
        placeholders = graph.graph.find_nodes(op="placeholder")
        names = tuple(node.name for node in placeholders)
        self.dispatcher = Dispatcher(Target(graph.forward, (), names=names), settings)
        saved = (name for name in names if frees_inputs and not name.startswith(_HELD_ELSEWHERE))
        self._variant = _FreesSaved(saved=frozenset(saved))
        for at, node in enumerate(placeholders):
            example, path = node.meta.get("val"), f"0.{at}"
            if isinstance(example, torch.Tensor):
                dims = (dim for dim, size in enumerate(example.shape) if isinstance(size, torch.SymInt))
                self.dispatcher.captures.variation.expect(path, dims)
            elif isinstance(example, torch.SymInt):
                self.dispatcher.captures.variation.expect(path)
        _stretches.append(weakref.ref(self, _stretches.remove))

    def __call__(self, inputs: list[Any]) -> Any:
        with torch.no_grad():
            call = self.dispatcher.bind(tuple(inputs), {})
            prepared = _shared_budget(self.dispatcher.settings).prepare(self.dispatcher, call, self._variant)
            inputs.clear()
            return prepared.run()


@dataclass(frozen=True, kw_only=True)
class _FreesSaved(Inference):
    """A graph that drops each of the `saved` inputs at its last use, as eager's backward does."""

    saved: frozenset[str]

    def lower(self, call: BoundCall, context: Context) -> tuple[Function, Context]:
        block = call.capture.block
        kept = (var for var in block.params if var.name not in self.saved or not is_tensor(var.type))
        return Function("main", block, frozenset(kept)), context
