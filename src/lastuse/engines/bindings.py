"""Torch's own Python functions, which start an operator sooner than `torch.ops` does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lastuse.ir.nodes import Op, Var
from lastuse.ir.types import is_tensor

# Overloads that the function of the same name selects, given any arguments that fit the overload's schema.
_SELECTED = """
add.Tensor sub.Tensor mul.Tensor div.Tensor neg.default abs.default exp.default log.default sqrt.default
rsqrt.default relu.default sigmoid.default tanh.default sin.default cos.default maximum.default
minimum.default mm.default bmm.default addmm.default matmul.default mv.default dot.default addcmul.default
cat.default stack.default chunk.default t.default transpose.int select.int narrow.default unsqueeze.default
reshape.default embedding.default index_select.default softmax.int log_softmax.int
"""
_BINDINGS: dict[str, Callable[..., Any]] = {
    **{f"aten.{name}": getattr(torch, name.partition(".")[0]) for name in _SELECTED.split()},
    "aten.linear.default": torch.nn.functional.linear,
}


def direct_binding(op: Op) -> Callable[..., Any] | None:
    """Where a schema has `self`, these functions have `input`, and want a tensor for it."""
    first = op.args[0] if op.args else None
    starts_well = isinstance(first, tuple) or (isinstance(first, Var) and is_tensor(first.type))
    return _BINDINGS.get(op.name) if starts_well and "self" not in op.kwargs else None
