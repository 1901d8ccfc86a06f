"""The attention operators that passes recognise, and the positions of their arguments.

A GPU has three fused kernels, each with results and demands of its own. Two operations stand for them all:

    attention(query, key, value, attn_mask, dropout_p, is_causal, scale, kernel)
        -> result, logsumexp, and with dropout the two tensors of the generator's state
    attention_backward(grad, query, key, value, attn_mask, out, logsumexp, dropout_p, is_causal, scale,
                       kernel, state, of_mask)
        -> the gradients of query, key and value, and with `of_mask` that of the mask, one for each score

They take any strides and a mask that broadcasts, and `logsumexp` has one number for each query.

With dropout both use the random generator, so they are neither tiled nor moved. After `passes/dropout.py` has
taken the draw out, both have no state and end in two more arguments: `starts`, from `draw_states`, and the
untiled call's number of `heads`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from lastuse.ir.devices import AttentionCall
from lastuse.ir.nodes import Argument, Op, Var

PLAIN = "aten.scaled_dot_product_attention.default"
FUSED, FUSED_BACKWARD = "lastuse.attention", "lastuse.attention_backward"
ON_CPU = "aten._scaled_dot_product_flash_attention_for_cpu.default"
ON_CPU_BACKWARD = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"


class Places(NamedTuple):
    """The positions of an attention operator's arguments. The key and the value follow the query."""

    query: int
    mask: int | None  # None if it goes by keyword
    dropout: int
    causal: int
    kernel: int | None = None


PLACES = {
    PLAIN: Places(0, 3, 4, 5),
    ON_CPU: Places(0, None, 3, 4),
    ON_CPU_BACKWARD: Places(1, None, 6, 7),
    FUSED: Places(0, 3, 4, 5, kernel=7),
    FUSED_BACKWARD: Places(1, 4, 7, 8, kernel=10),
}
_ARGUMENTS = {FUSED: 8, FUSED_BACKWARD: 13}  # without `starts` and `heads`


def query_key_value(op: Op) -> tuple[Var, ...]:
    """Return the query, the key and the value of an attention call."""
    first = PLACES[op.name].query
    return op.args[first : first + 3]


def with_key_value(op: Op, key: Var, value: Var) -> Op:
    """Return the attention call with another key and value."""
    first = PLACES[op.name].query
    return op.with_arg(first + 1, key).with_arg(first + 2, value)


def is_drawing(op: Op) -> bool:
    """Return whether a `FUSED` or `FUSED_BACKWARD` call still draws its own dropout mask."""
    return described(op).has_dropout and len(op.args) == _ARGUMENTS[op.name]


def mask_of(op: Op) -> Var | None:
    """Return an attention call's mask, whether it is passed by position or by keyword."""
    place = PLACES[op.name].mask
    mask: Var | None = op.kwargs.get("attn_mask") if place is None else op.args[place]
    return mask


def with_mask(op: Op, mask: Argument) -> Op:
    """Return the attention call with another mask, or with none."""
    place = PLACES[op.name].mask
    return replace(op, kwargs={**op.kwargs, "attn_mask": mask}) if place is None else op.with_arg(place, mask)


def described(op: Op) -> AttentionCall:
    """Describe an attention call on four-dimensional tensors, so that a device can choose its kernel."""
    query, key, value = (var.tensor for var in query_key_value(op))
    return AttentionCall(
        query.dtype,
        query.shape[-1],
        value.shape[-1],
        shares_heads=query.shape[1] != key.shape[1],
        is_masked=mask_of(op) is not None,
        is_causal=bool(op.args[PLACES[op.name].causal]),
        has_dropout=bool(op.args[PLACES[op.name].dropout]),
    )
