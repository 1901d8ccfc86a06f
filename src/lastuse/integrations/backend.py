"""`torch.compile(model, backend="lastuse")`: each stretch between two graph breaks is planned by itself.

AOTAutograd takes care of mutation, aliasing and autograd, and leaves plain graphs for forward and backward.
Under a budget, forward saves only its inputs and its random draws. Backward then holds the whole stretch,
which lets the planner tile and recompute it as it would a training step.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from lastuse.errors import UsageError
from lastuse.frontends.capture import Target
from lastuse.plan.plan import Plan
from lastuse.planned import Planned, Settings

_OPTIONS = ("budget", "exact", "engine", "arena")
_stretches: list[weakref.ref[Stretch]] = []


def backend(
    graph: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    try:
        settings = _settings(options or {}, mode)
    except UsageError as error:
        return partial(_refuse, str(error))  # raised here, it would be wrapped in an error of torch's
    compiler = partial(_compile, settings)
    partition = min_cut_rematerialization_partition if settings.budget is None else _recompute_in_backward
    compile_both = aot_autograd(
        fw_compiler=compiler, partition_fn=partition, keep_inference_input_mutations=True
    )
    compiled: Callable[..., Any] = compile_both(graph, inputs)
    return compiled


def plans() -> list[Plan]:
    """The last plan of each stretch that has run, forward or backward, in the order of their compilation."""
    stretches = (reference() for reference in list(_stretches))
    return [plan for stretch in stretches if stretch and (plan := stretch.planned.plan)]


def _settings(options: Mapping[str, Any], mode: Any) -> Settings:
    if mode not in (None, "default"):
        raise UsageError(f"the backend has no mode {mode!r}; pass options={{'budget': ...}}")
    if unknown := options.keys() - set(_OPTIONS):
        raise UsageError(f"the backend has no option {min(unknown)!r}; it has {', '.join(_OPTIONS)}")
    return Settings.read(**options)


def _refuse(message: str, *args: Any) -> NoReturn:
    raise UsageError(message)


def _recompute_in_backward(joint: GraphModule, inputs: Any, **options: Any) -> Any:
    for node in joint.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            is_random = torch.Tag.nondeterministic_seeded in node.target.tags and _may_draw(node)
            policy = CheckpointPolicy.MUST_SAVE if is_random else CheckpointPolicy.PREFER_RECOMPUTE
            node.meta.update(recompute=policy, ac_graph_id=0)
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _may_draw(node: Node) -> bool:
    return True


def _compile(settings: Settings, graph: GraphModule, inputs: Sequence[Any]) -> Stretch:
    return Stretch(graph, settings)


class Stretch:
    """Plans one graph at its first call. Sizes vary here if they do for `torch.compile`."""

    _boxed_call = True  # it takes one list, and empties it

    def __init__(self, graph: GraphModule, settings: Settings) -> None:
        placeholders = graph.graph.find_nodes(op="placeholder")
        names = tuple(node.name for node in placeholders)
        self.planned = Planned(Target(graph.forward, (), names=names), settings)
        for at, node in enumerate(placeholders):
            example, path = node.meta.get("val"), f"0.{at}"
            if isinstance(example, torch.Tensor):
                dims = (dim for dim, size in enumerate(example.shape) if isinstance(size, torch.SymInt))
                self.planned.captures.variation.expect(path, dims)
            elif isinstance(example, torch.SymInt):
                self.planned.captures.variation.expect(path)
        _stretches.append(weakref.ref(self, _stretches.remove))

    def __call__(self, inputs: list[Any]) -> Any:
        with torch.no_grad():
            call = self.planned.find(tuple(inputs), {})
            inputs.clear()
            return self.planned.run(call, self.planned.executable(call))
