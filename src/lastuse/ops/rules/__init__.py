"""The tiling rules: which dimensions of each operator pass through, and which are reduced, and by what.

A rule is a generator of the ways to cut one call. This one says that a linear layer can be cut by rows, by
output columns, or along the summed dimension:

    @rule("linear")
    def linear(call: KernelCall) -> Iterator[Axis]:
        yield call.axis(0, input=0)
        yield call.axis(1, weight=0, bias=0)
        if call["bias"] is None:
            yield call.axis(SUM, input=1, weight=1)

The real one, in `products.py`, does the same for an input of any rank.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import torch

from lastuse.internals import schema_of
from lastuse.ir.nodes import Op
from lastuse.ir.operators import SUM, Axis
from lastuse.ir.types import TensorType
from lastuse.ops.equation import WHOLE, Equation, labels
from lastuse.ops.overwrite import variant
from lastuse.ops.registry import declared
from lastuse.ops.resolve import argument_names, base_name, overload
from lastuse.ops.rules import elementwise, indexing, layers, linalg, native, own, products, shapes, windows
from lastuse.ops.rules.table import RULES, KernelCall, Rule

__all__ = [
    "axes",
    "elementwise",
    "indexing",
    "is_known",
    "layers",
    "linalg",
    "native",
    "own",
    "products",
    "shapes",
    "windows",
]

# These have rules, but may return their operand.
_SOMETIMES_COPY = frozenset({"einsum", "positive", "conj_physical"})


@cache
def rule_for(name: str) -> Rule | None:
    """Find an operator's rule: by overload, by base name, or by torch's `pointwise` tag."""
    found = overload(name)
    if found is not None and schema_of(found).is_mutable:
        return None
    listed = RULES.get(name.removeprefix("aten.")) or RULES.get(base_name(name))
    listed = listed or RULES.get(base_name(name).removesuffix("_copy"))  # a view's copy is cut as the view is
    pointwise = found is not None and found.namespace == "aten" and torch.Tag.pointwise in found.tags
    return listed or (elementwise.pointwise if pointwise else None)


def is_known(name: str) -> bool:
    """Return whether the operator is known to return new tensors, unless its schema says otherwise."""
    return rule_for(name) is not None and base_name(name) not in _SOMETIMES_COPY


def lacks_rule(op: Op) -> bool:
    """Return whether nothing says how to tile the operator, or the plain form of one that works in place."""
    found = overload(op.name)
    if found is None or found.is_view or "_unsafe_view" in op.name or declared(found).tiling is not None:
        return False
    plain = variant(op.name) if schema_of(found).is_mutable else op.name
    return base_name(op.name) not in RULES and (plain is None or rule_for(plain) is None)


def axes(op: Op) -> list[Axis]:
    """List the ways to tile a call, by the user's declaration or else by its rule."""
    types = [var.type for var in (*op.operands, *op.results)]
    if any(isinstance(item, TensorType) and 0 in item.shape for item in types):
        return []
    found = overload(op.name)
    equation = None if found is None else declared(found).tiling
    if equation is not None:
        return list(_declared_axes(KernelCall(op), equation))
    chosen, call = rule_for(op.name), KernelCall(op)
    if chosen is None:
        return []
    listed = list(chosen(call))
    return [] if call.unknown_names and not call.unknown_names <= _known_arguments(chosen) else listed


@cache
def _known_arguments(chosen: Rule) -> set[str]:
    """Collect the argument names of all a rule's operators, to notice one that torch has renamed."""
    names: list[str] = []
    for key in (key for key, item in RULES.items() if item is chosen):
        base = key.partition(".")[0]
        if base == "lastuse":
            names.append(key)
        elif hasattr(torch.ops.aten, base):
            names += [f"aten.{base}.{item}" for item in getattr(torch.ops.aten, base).overloads()]
    return {argument for name in names for argument in argument_names(name)}


def _declared_axes(call: KernelCall, equation: Equation) -> Iterator[Axis]:
    found = overload(call.op.name)
    assert found is not None
    names = [item.name for item in schema_of(found).arguments if "Tensor" in str(item.type)]
    given = {name: term for name, term in zip(names, equation.inputs, strict=True) if call[name] is not None}
    types = [getattr(item, "type", None) for item in (*map(call.given.get, given), *call.op.results)]
    tensors = [item for item in types if isinstance(item, TensorType)]
    terms = [*given.values(), *equation.results]
    if len(tensors) != len(terms):
        return
    read = [labels(term, item.rank) for term, item in zip(terms, tensors, strict=True)]
    dims = [term for term in read if term is not None]
    if len(dims) != len(terms):
        return
    for label in dict.fromkeys(label for term in dims for label in term if label != WHOLE):
        if all(term.count(label) <= 1 for term in dims):
            cut = [
                term.index(label) if label in term and item.shape[term.index(label)] != 1 else None
                for term, item in zip(dims, tensors, strict=True)
            ]
            results = cut[len(given) :]
            # A label that reaches some results and not others is neither passed through nor summed.
            if len({dim is None for dim in results}) == 1 and any(dim is not None for dim in cut):
                outcomes = [SUM if dim is None else dim for dim in results]
                yield call.axis(outcomes, **dict(zip(given, cut, strict=False)))
