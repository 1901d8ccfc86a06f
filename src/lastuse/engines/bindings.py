"""The Python callables with the least overhead for the kernels of a text program, which are often small."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lastuse.internals import schema_of
from lastuse.ir.nodes import Op, Var
from lastuse.ir.types import is_tensor
from lastuse.ops.resolve import kernel, overload
from lastuse.refcount.tensors import tracked

# Overloads that torch's method or function of the same name selects, given any arguments that fit the
# overload's schema. Both take less time to call than `torch.ops` does.
_METHODS = """
add.Tensor sub.Tensor mul.Tensor div.Tensor neg.default abs.default exp.default log.default sqrt.default
rsqrt.default relu.default sigmoid.default tanh.default sin.default cos.default maximum.default
minimum.default mm.default bmm.default addmm.default matmul.default mv.default dot.default addcmul.default
chunk.default t.default transpose.int select.int narrow.default unsqueeze.default index_select.default
softmax.int log_softmax.int
"""
_FUNCTIONS = "cat.default stack.default reshape.default embedding.default tensor.default"
_BINDINGS: dict[str, Callable[..., Any]] = {
    **{f"aten.{name}": getattr(torch.Tensor, name.partition(".")[0]) for name in _METHODS.split()},
    **{f"aten.{name}": getattr(torch, name.partition(".")[0]) for name in _FUNCTIONS.split()},
    "aten.linear.default": torch.nn.functional.linear,
}


def program_kernel(op: Op) -> Callable[..., Any]:
    """Return the quickest callable for a kernel.

    A method or function of torch is used only if the first argument is a tensor or a list, passed by
    position.
    """
    first = op.args[0] if op.args else None
    if op.name in _BINDINGS and (
        isinstance(first, tuple) or (isinstance(first, Var) and is_tensor(first.type))
    ):
        return _BINDINGS[op.name]
    known = overload(op.name)
    return tracked(kernel(op.name)) if known is not None and schema_of(known).is_mutable else kernel(op.name)
