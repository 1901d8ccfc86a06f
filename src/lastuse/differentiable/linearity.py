"""Prove that backward is linear in the gradient that it starts from.

Autograd's own formulas always are, but a hook or a custom function may clip a gradient or add to it. The
proof goes by lists of operators, and fails at any that is on none.
"""

from __future__ import annotations

from lastuse.analysis.aliases import Aliases, facts_of
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.types import is_tensor
from lastuse.ops.resolve import arguments, base_name


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ZEROS = _names("zeros zeros_like new_zeros zero lastuse.zeros")
_FILLS = _names("scalar_tensor full full_like new_full")
_IN_FIRST = _names(
    """neg sum mean clone _to_copy cumsum flip roll tril triu repeat index index_select gather div
    repeat_interleave pixel_shuffle pixel_unshuffle col2im im2col"""
)
_IN_EITHER = _names("mul mm bmm mv dot _grouped_mm")
_IN_ALL = _names(
    """add sub cat stack where masked_fill constant_pad_nd copy slice_scatter select_scatter index_put
    _index_put_impl index_add index_copy index_fill scatter scatter_add masked_scatter"""
)
_TERMS = ("self", "other", "value", "src", "s", "fill_value")  # the arguments that may be plain numbers


def is_linear(backward: Block, aliases: Aliases, operators: Operators) -> bool:
    """Whether scaling the block's parameters scales its results alike. `aliases` knows its variables."""
    linear = set(backward.params)

    def follows(var: Var) -> bool:
        return var in linear or not linear.isdisjoint(aliases.roots(var))

    for op in backward.ops:
        facts = facts_of(op, operators)
        if op.is_kernel and _makes_zeros(op):
            linear.update(op.results, aliases.roots_of(facts.writes))
        elif any(map(follows, op.uses)):
            floats = [follows(var) for var in op.operands if _is_floating(var)]
            keeps = op.is_kernel and ((facts.is_view and not facts.escapes) or _keeps_linear(op, floats))
            if not (keeps and all(_is_floating(var) for var in op.results if is_tensor(var.type))):
                return False
            linear.update(op.results, aliases.roots_of(facts.writes))
    return all(map(follows, backward.returned))


def _makes_zeros(op: Op) -> bool:
    name = base_name(op.name).removesuffix("_")
    return name in _ZEROS or (name in _FILLS and _has_only_zero_terms(op))


def _keeps_linear(op: Op, floats: list[bool]) -> bool:
    """`floats` says of each floating-point operand whether it is linear."""
    name = base_name(op.name).removesuffix("_")
    if name in _IN_EITHER:
        return sum(floats) == 1
    if name in _IN_ALL:
        return all(floats) and _has_only_zero_terms(op) and arguments(op).get("reduce") is None
    is_derivative = op.name.startswith("aten.") and "backward" in name
    in_first = (name in _IN_FIRST or is_derivative) and arguments(op).get("rounding_mode") is None
    return in_first and floats[:1] == [True] and sum(floats) == 1 and _is_floating(op.operands[0])


def _has_only_zero_terms(op: Op) -> bool:
    terms = (value for name, value in arguments(op).items() if name in _TERMS)
    return all(_is_floating(term) if isinstance(term, Var) else term == 0 for term in terms)


def _is_floating(var: Var) -> bool:
    return is_tensor(var.type) and var.tensor.is_floating
