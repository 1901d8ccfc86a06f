"""Torch's higher-order operators, as the IR's blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule, Node

from lastuse.ir.nodes import Argument, Block, Op, Var
from lastuse.ir.types import TensorType

if TYPE_CHECKING:
    from lastuse.frontends.fx import Importer


class UsesAutocast(Exception):
    """The graph leaves its casts to autocast, so it must be traced again below that."""


def import_control_flow(importer: Importer, node: Node, args: tuple[Any, ...]) -> Any:
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled":
        return importer.inline(args[1], args[2:])
    if name == "wrap_with_autocast":
        if args[2]:
            raise UsesAutocast
        return importer.inline(args[4], args[5:])
    if name == "cond":
        return _cond(importer, node, *args)
    raise importer.refusal(f"torch's higher-order operator {name} is not supported")


def _cond(
    importer: Importer,
    node: Node,
    test: Argument,
    yes: GraphModule,
    no: GraphModule,
    operands: Sequence[Argument],
) -> Any:
    source = importer.source
    if isinstance(test, Var) and isinstance(test.type, TensorType):
        test = importer.emit("aten.is_nonzero.default", (test,), {}, "test", True)
    arms = (_block(importer, yes, operands), _block(importer, no, operands))
    results = tuple(importer.variable(node.name, value) for value in node.meta["val"])
    importer.ops.append(Op("if", (test,), results=results, source=source, blocks=arms))
    return results


def _block(importer: Importer, graph: GraphModule, operands: Sequence[Argument]) -> Block:
    outer, importer.ops = importer.ops, []
    results = importer.inline(graph, operands)
    inner, importer.ops = importer.ops, outer
    return Block((), tuple(inner), tuple(results))
