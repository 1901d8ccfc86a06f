"""Give attention its keys and values as its fused kernel needs them: with heads shared, or repeated.

A model that is being captured repeats them for every query head. Where the device's kernel can share heads,
the copies go, and in training so does the sum of their gradients. Where only the quadratic method can, a
call that shares them gets the copies instead.

For example,

    def @main(%q: Tensor[(1, 8, 16, 4), float32], %k: Tensor[(1, 2, 16, 4), float32]) {
      let %copies: Tensor[(1, 8, 16, 4), float32] = aten.repeat_interleave.self_int(%k, 4, 1);
      let %y: Tensor[(1, 8, 16, 4), float32] =
          aten.scaled_dot_product_attention.default(%q, %copies, %copies, none, 0.0, true);
      %y
    }

becomes

      let %y: Tensor[(1, 8, 16, 4), float32] =
          aten.scaled_dot_product_attention.default(%q, %k, %k, none, 0.0, true, enable_gqa=true);
      %y
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from lastuse.analysis.aliases import Aliases, aliases_in
from lastuse.ir import attention
from lastuse.ir.attention import PLACES, PLAIN, described, query_key_value, with_key_value
from lastuse.ir.builder import Builder, resized
from lastuse.ir.devices import Feature
from lastuse.ir.nodes import Block, Name, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import exact_quotient
from lastuse.ir.types import TensorType, tensor
from lastuse.passes.precision import converted
from lastuse.passes.views import RESHAPE

_CAST, _EXPAND = "aten._to_copy.default", "aten.expand.default"


def share_heads(block: Block, operators: Operators) -> Block:
    """Pass attention its keys and values before they are repeated, where the kernel can share heads.

    Assumes canonical views, and leaves the unused copies to dead-code removal.
    """
    return _Sharer(block, operators).run() if any(op.name in PLACES for op in block.ops) else block


class _Sharer:
    """One rewrite of a block."""

    def __init__(self, block: Block, operators: Operators) -> None:
        self._block, self._operators, self._aliases = block, operators, aliases_in(block, operators)
        self._producers = {var: op for op in block.ops for var in op.results}
        self._readers: dict[Var, list[Op]] = defaultdict(list)
        for op in block.ops:
            for var in op.uses:
                self._readers[var].append(op)
        self._casts: dict[tuple[Var, str], Var] = {}
        self._summed: dict[Op, Var | None] = {}  # a step of a sum over repeats; the last has what it comes to

    def run(self) -> Block:
        ops: list[Op] = []
        for op in self._block.ops:
            builder = Builder(op.source, ops)
            if op.name in PLACES:
                ops.append(self._shared(op, builder))
            elif op not in self._summed:
                ops.append(op)
            elif (gradient := self._summed[op]) is not None:
                wide = converted(builder, gradient, op.result.tensor.dtype)
                builder.define(op.result, RESHAPE, wide, op.result.tensor.shape)
        return self._block.with_ops(ops)

    def _shared(self, op: Op, builder: Builder) -> Op:
        query, *repeated = query_key_value(op)
        key, value = (unrepeated(var, self._producers, self._aliases) for var in repeated)
        if key is None or value is None or key.tensor.shape != value.tensor.shape:
            return op
        if query.tensor.shape[:2] != repeated[0].tensor.shape[:2] or not self._can_share(op):
            return op
        if op.name in (attention.FUSED_BACKWARD, attention.ON_CPU_BACKWARD):
            sums = [self._sum_over_repeats(var, key.tensor) for var in op.results[1:3]]
            if None in sums:
                return op
            gradients = [
                var.with_type(resized(var.tensor, 1, key.tensor.shape[1])) for var in op.results[1:3]
            ]
            for steps, gradient in zip(sums, gradients, strict=True):
                if steps:
                    self._summed.update({**dict.fromkeys(steps), steps[-1]: gradient})
            op = replace(op, results=(op.results[0], *gradients, *op.results[3:]))
        op = with_key_value(op, *(self._cast(var, query.tensor.dtype, builder) for var in (key, value)))
        return replace(op, kwargs={**op.kwargs, "enable_gqa": True}) if op.name == PLAIN else op

    def _can_share(self, op: Op) -> bool:
        call, place = described(op)._replace(shares_heads=True), PLACES[op.name].kernel
        device = self._operators.device(op.operands[0].tensor.device)
        if call.has_dropout or (call.is_masked and not device.has(Feature.MASKED_SHARED_HEADS)):
            return False
        kernel = device.attention_kernel(call)
        return kernel is not None and (place is None or kernel == op.args[place])

    def _cast(self, var: Var, dtype: str, builder: Builder) -> Var:
        """Forward and backward share one cast."""
        if (var, dtype) not in self._casts:
            self._casts[var, dtype] = converted(builder, var, dtype)
        return self._casts[var, dtype]

    def _sum_over_repeats(self, gradient: Var, shared: TensorType) -> list[Op] | None:
        """The operations that sum a gradient over each head's repeats. None if it has another use."""
        steps: list[Op] = []
        var = gradient
        while var not in self._block.returned and self._aliases.is_plain(var):
            readers = self._readers[var]
            if not readers and not steps:
                return []
            if len(readers) != 1:
                break
            steps.append(step := readers[0])
            if step.name == "aten.sum.dim_IntList":
                shape = var.tensor.shape
                is_split = len(shape) == 5 and (*shape[:2], *shape[3:]) == shared.shape
                is_sum = is_split and step.args[1] in ((2,), (-3,)) and self._aliases.is_plain(step.result)
                return steps if is_sum else None
            if step.name not in (RESHAPE, "aten.clone.default") and not (_is_cast(step) and len(steps) == 1):
                break
            var = step.result
        return None


def _is_cast(op: Op) -> bool:
    return op.name == _CAST and op.args[0].tensor.device == op.result.tensor.device


def unrepeated(var: Var, producers: dict[Var, Op], aliases: Aliases) -> Var | None:
    """Find the tensor whose heads `var` repeats, each several times in a row.

    The copies may have been cast.
    """
    steps: list[Op] = []
    source = var
    while (step := producers.get(source)) and step.name.startswith("aten.") and aliases.is_plain(source):
        name = step.name.split(".")[1]
        if name in ("reshape", "expand", "repeat_interleave"):
            steps.append(step)
        elif name not in ("clone", "contiguous") and not (source is var and _is_cast(step)):
            break
        source = step.args[0]
        if isinstance(source, Var) and aliases.is_plain(source) and _repeats_heads(steps, var):
            return source
        if len(steps) >= 3 or not isinstance(source, Var):
            break
    return None


def _repeats_heads(steps: list[Op], repeated: Var) -> bool:
    names = [step.name for step in steps]
    if repeated.tensor.rank != 4 or not steps or steps[-1].args[0].tensor.rank != 4:
        return False
    if names == ["aten.repeat_interleave.self_int"]:
        return steps[0].args[2] in (1, -3)
    batch, heads, *rest = steps[-1].args[0].tensor.shape
    return (
        names == [RESHAPE, _EXPAND, RESHAPE]
        and steps[2].result.tensor.shape == (batch, heads, 1, *rest)
        and steps[1].result.tensor.shape == (batch, heads, (times := steps[1].result.tensor.shape[2]), *rest)
        and repeated.tensor.shape == (batch, heads * times, *rest)
    )


def repeat_heads(block: Block, operators: Operators) -> Block:
    """Repeat shared heads where only that lets the device use a fused kernel.

    The fused kernel rounds differently from the quadratic method that it replaces.
    """
    ops: list[Op] = []
    for op in block.ops:
        if op.name == PLAIN and op.kwargs.get("enable_gqa") and _needs_repeats(op, operators):
            query, *shared = query_key_value(op)
            builder = Builder(op.source, ops)
            op = with_key_value(op, *(_repeated(var, query.tensor, builder) for var in shared))
            op = replace(op, kwargs={**op.kwargs, "enable_gqa": False})
        ops.append(op)
    return block.with_ops(ops)


def _needs_repeats(op: Op, operators: Operators) -> bool:
    query, *shared = (var.tensor for var in query_key_value(op))
    if any(item.rank != 4 for item in (query, *shared)):
        return False
    if not all(exact_quotient(query.shape[1], item.shape[1]) for item in shared):
        return False
    call, kernel_for = described(op), operators.device(query.device).attention_kernel
    return kernel_for(call) is None and kernel_for(call._replace(shares_heads=False)) is not None


def _repeated(var: Var, query: TensorType, builder: Builder) -> Var:
    type_ = var.tensor
    (batch, heads, *rest), (outer, step, *inner) = type_.shape, type_.strides
    shape, strides = (batch, heads, exact_quotient(query.shape[1], heads), *rest), (outer, step, 0, *inner)
    single = replace(type_, shape=(batch, heads, 1, *rest), strides=strides)
    var = builder.call(RESHAPE, single, var, single.shape)
    var = builder.call(_EXPAND, replace(single, shape=shape), var, shape)
    copies = tensor(type_.dtype, shape, type_.device)
    var = builder.call("aten.clone.default", copies, var, memory_format=Name("contiguous_format"))
    result = tensor(type_.dtype, (batch, query.shape[1], *rest), type_.device)
    return builder.call(RESHAPE, result, var, result.shape)
