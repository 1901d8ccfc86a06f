"""Split AOTAutograd's joint graph so that backward computes forward again from its inputs."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.operator_schemas import normalize_function

from lastuse.internals import HigherOrderOperator, OpOverload, aot_autograd

aten = torch.ops.aten


def save_only_inputs(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **_: Any) -> Any:
    """Split a joint graph so that forward saves only its inputs.

    It also saves what cannot be computed twice: random draws, foreign operators, and inputs that change.
    """
    _copy_changed_inputs(joint)
    saved = [
        node for node in _forward_nodes(joint) if aot_autograd().is_input(node) or _is_unrepeatable(node)
    ]
    tensors = [node for node in saved if isinstance(node.meta.get("val"), torch.Tensor)]
    sizes = [node for node in saved if isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat)]
    return aot_autograd().split(joint, tensors, sizes, num_fwd_outputs=num_fwd_outputs)


def _forward_nodes(joint: GraphModule) -> list[Node]:
    """Those that depend on no gradient, and that the user's backward did not make."""
    found: dict[Node, None] = {}
    for node in joint.graph.nodes:
        if node.op == "placeholder":
            is_forward = aot_autograd().is_input(node)
        else:
            is_early = node.op != "output" and "backward" not in node.meta.get("partitioner_tag", "")
            is_forward = is_early and all(item in found for item in node.all_input_nodes)
        if is_forward:
            found[node] = None
    return list(found)


def _copy_changed_inputs(joint: GraphModule) -> None:
    """What reads an input that the graph overwrites, such as a running mean, reads a copy instead."""
    graph = joint.graph
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if aot_autograd().is_input(changed := write.args[0]):
            with graph.inserting_before(start):
                copy = graph.call_function(aten.clone.default, (changed,))
            copy.meta["val"] = changed.meta["val"].clone()
            for user in [user for user in changed.users if user not in (copy, write) and user.op != "output"]:
                user.replace_input_with(changed, copy)


def _is_unrepeatable(node: Node) -> bool:
    first = node.args[0] if node.args else None
    if node.target is operator.getitem and isinstance(first, Node):
        return _is_unrepeatable(first)
    if node.target is aten.clone.default and isinstance(first, Node):
        return bool(aot_autograd().is_input(first))  # the input may be overwritten once the copy is made
    if not isinstance(node.target, OpOverload):
        return isinstance(node.target, HigherOrderOperator)
    return node.target.namespace not in ("aten", "prims") or _draws(node, node.target)


def _draws(node: Node, target: OpOverload) -> bool:
    """Attention counts as random, but draws nothing without dropout."""
    if torch.Tag.nondeterministic_seeded not in target.tags:
        return False
    named = normalize_function(target, node.args, dict(node.kwargs), normalize_to_only_use_kwargs=True)
    return named is None or named.kwargs.get("dropout_p") != 0
