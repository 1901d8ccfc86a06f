"""The edges between a call's results in autograd's graph, as from a loss to the logits returned with it.

Each result of a call that has several gets a node of its own, which leads to the call's node and to the nodes
of the results that it is made from. Ordinarily it only hands its gradient to the call, whose plan does the
rest. If the caller is *watching* one of those results, the gradient that is due there comes from a rerun.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastuse.differentiable.gradients import skip_without_gradient, unwrapped_hook
from lastuse.errors import UsageError
from lastuse.internals import has_node_hooks, nodes_asked_for, open_gradient_hooks


class _Result(NamedTuple):
    """What a result's node knows of it."""

    position: int
    tensor: weakref.ref[Tensor]
    hooks: dict[int, Callable[..., Any]]


def link(position: int, value: Tensor, tracked: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """Give a result its own node. `value` is outside autograd, and `tracked` comes from the call's node."""
    result: Tensor = _ResultNode.apply([value], tracked, *sources)
    node: Any = result.grad_fn
    node.result = _Result(position, weakref.ref(result), open_gradient_hooks(result))
    return result


class _ResultNode(torch.autograd.Function):
    """The node of one result."""

    @staticmethod
    def forward(ctx: Any, value: list[Tensor], tracked: Tensor, *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        call, *sources = (node for node, _ in ctx.next_functions)
        watched = _watched(sources) if gradient is not None else []
        found = {}
        if watched:
            if call.pending is None:
                raise second_backward_error()
            rerun = call.pending.rerun()
            for result in watched:
                rerun.watch(result.position, result.hooks)
            found = rerun.to_results(ctx.result.position, gradient, [item.position for item in watched])
            found = guarded(found, call.pending.intermediates)
        for result in watched:
            if found.get(result.position) is None:
                skip_without_gradient(result.hooks)
        return None, gradient, *(found.get(node.result.position) for node in sources)


def second_backward_error() -> RuntimeError:
    """Make eager's error for a backward through a graph that has been freed."""
    return RuntimeError(
        "Trying to backward through the graph a second time, after a planned call has freed what it "
        "saved. Specify retain_graph=True if you need to backward through the graph a second time."
    )


def _watched(nodes: Sequence[Any]) -> list[_Result]:
    """The results, among those of the nodes, whose gradient the caller will see in this backward."""
    asked = nodes_asked_for() if nodes else []
    return [node.result for node in nodes if node in asked or has_node_hooks(node) or _is_hooked(node.result)]


def _is_hooked(result: _Result) -> bool:
    """The hooks by which FSDP learns that backward has come do not look at the gradient."""
    functions = (getattr(hook, "func", hook) for hook in map(unwrapped_hook, result.hooks.values()))
    modules = (getattr(function, "__module__", None) or "" for function in functions)
    is_retained = getattr(result.tensor(), "retains_grad", False)
    return is_retained or not all(name.startswith("torch.distributed.") for name in modules)


def guarded(
    gradients: dict[int, Tensor | None], intermediates: Sequence[weakref.ref[Tensor]]
) -> dict[int, Tensor | None]:
    """Wrap gradients from a rerun, so that they refuse a second backward that would miss a watched result.

    Their own graph is the rerun's, which goes past the results that the caller holds.
    """
    held = [item for item in (ref() for ref in intermediates) if item is not None]
    held = [item for item in held if isinstance(getattr(item.grad_fn, "result", None), _Result)]
    return {
        at: _Guard.apply(item, *held) if held and item is not None and item.requires_grad else item
        for at, item in gradients.items()
    }


class _Guard(torch.autograd.Function):
    """An identity whose backward raises if any of the other tensors is watched."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *intermediates: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        nodes = [node for node, _ in ctx.next_functions[1:]]
        if _watched(nodes):
            raise UsageError(
                "a planned call cannot give a second derivative by a result that it also uses itself, such "
                "as a hidden state; remove that result's hook or retain_grad(), or make the call on the "
                "model without lastuse"
            )
        return gradient, *[None] * len(nodes)
