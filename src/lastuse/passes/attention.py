"""Restore the attention call that the model makes in eager, which needs less memory than the captured one.

While it is being captured, a model cannot look at its mask, so it builds a full one and repeats its keys
and values for every query head. Here a mask that is provably causal becomes the kernel's flag, one that
hides nothing goes, one whose rows are all the same keeps a single row, and repeated heads are shared.

For example,

    def @main(%x: Tensor[(1, 2, 8, 4), float32]) {
      let %ones: Tensor[(8, 8), bool] = aten.ones.default([8, 8], dtype=bool);
      let %mask: Tensor[(8, 8), bool] = aten.tril.default(%ones, 0);
      let %y: Tensor[(1, 2, 8, 4), float32] =
          aten.scaled_dot_product_attention.default(%x, %x, %x, %mask, 0.0, false);
      %y
    }

becomes

      let %y: Tensor[(1, 2, 8, 4), float32] =
          aten.scaled_dot_product_attention.default(%x, %x, %x, none, 0.0, true);
      %y
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

import sympy

from lastuse.analysis.aliases import Aliases, aliases_in
from lastuse.analysis.elements import HALF_LOWEST, Elements, Formula
from lastuse.ir.attention import PLACES, described, mask_of, query_key_value, with_mask
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Size, same, symbols_of
from lastuse.ir.types import TensorType
from lastuse.passes.heads import share_heads, unrepeated

_ROW, _COLUMN = (
    sympy.Dummy("row", integer=True, nonnegative=True),
    sympy.Dummy("column", integer=True, nonnegative=True),
)


def restore_attention(block: Block, operators: Operators, ones: Iterable[Var] = ()) -> Block:
    """Simplify each attention's mask and share its heads. `ones` are inputs known to be all ones."""
    if not any(op.name in PLACES for op in block.ops):
        return block
    elements = Elements(block, aliases_in(block, operators), ones)
    ops: list[Op] = []
    for op in block.ops:
        if op.name in PLACES:
            op = _rechosen(_unmasked(op, elements, Builder(op.source, ops)), op, operators)
        ops.append(op)
    return share_heads(block.with_ops(ops), operators)


def padding_masks(block: Block, operators: Operators) -> list[Var]:
    """Find the inputs that make some attention provably causal if they are all ones."""
    masked = [op for op in block.ops if op.name in PLACES and mask_of(op) is not None]
    if not masked:
        return []
    aliases = aliases_in(block, operators)
    general = Elements(block, aliases)
    unproved = [op for op in masked if _kind(op, general) == "other"]
    inputs = [var for var in general.unknowns if var in block.params and not var.tensor.is_floating]
    assuming = Elements(block, aliases, inputs)
    return inputs if any(_kind(op, assuming) == "causal" for op in unproved) else []


def capture_artefacts(captured: Block, restored: Block, operators: Operators) -> set[Var]:
    """Find the values that eager never makes: removed masks, and heads repeated for their sake."""
    aliases = Aliases(captured, operators)
    producers = {var: op for op in captured.ops for var in op.results}
    survivors = {var: op for op in restored.ops for var in op.results}
    found = producers.keys() - survivors.keys()
    for op in (op for op in captured.ops if op.name in PLACES and op.results[0] in survivors):
        unmasked = mask_of(op) is not None and mask_of(survivors[op.results[0]]) is None
        for var in query_key_value(op)[1:]:
            source = unrepeated(var, producers, aliases) or var
            while var is not source:
                (found.add if unmasked else found.discard)(var)
                var = producers[var].args[0]
    return found


def _unmasked(op: Op, elements: Elements, builder: Builder) -> Op:
    mask, flag = mask_of(op), PLACES[op.name].causal
    kind = "other" if mask is None or op.args[flag] else _kind(op, elements)
    if kind in ("open", "causal"):
        return with_mask(op, None).with_arg(flag, kind == "causal")
    if kind == "columns" and mask is not None and mask.tensor.shape[-2] != 1:
        type_ = mask.tensor
        row = TensorType(type_.dtype, (*type_.shape[:-2], 1, type_.shape[-1]), type_.strides, type_.device)
        return with_mask(op, builder.call("aten.narrow.default", row, mask, type_.rank - 2, 0, 1))
    return op


def _rechosen(op: Op, captured: Op, operators: Operators) -> Op:
    """Switch to the flash kernel if only the mask ruled it out.

    It serves any lengths, so plans stay general.
    """
    place = PLACES[op.name].kernel
    if place is None or mask_of(op) is not None or mask_of(captured) is None:
        return op
    kernel_for = operators.device(op.operands[0].tensor.device).attention_kernel
    was_free = kernel_for(described(captured)) == op.args[place]  # the model did not ask for this kernel
    return op.with_arg(place, "flash") if was_free and kernel_for(described(op)) == "flash" else op


def _kind(op: Op, elements: Elements) -> str:
    """Classify a mask as `open`, `causal`, `columns` (it does not depend on the query) or `other`."""
    mask, first = mask_of(op), PLACES[op.name].query
    if mask is None or mask.tensor.rank < 2 or mask.tensor.depends_on_data:
        return "other"
    rows, columns = (op.args[first + place].tensor.shape[-2] for place in (0, 1))
    leading = sympy.symbols(f"lead:{mask.tensor.rank - 2}", integer=True, nonnegative=True)
    formula = elements.at(mask, (*leading, _ROW, _COLUMN))
    allowed = formula if mask.tensor.dtype == "bool" else _allowed(formula)
    if allowed is not None:
        open_terms = [term for term in sympy.And.make_args(allowed) if not _always(term, rows, columns)]
        if not open_terms:
            return "open"
        if same(rows, columns) and all(_slack(term) == _ROW - _COLUMN for term in open_terms):
            return "causal"
    return "other" if formula.has(_ROW) else "columns"


def _allowed(bias: Formula) -> Formula | None:
    """Return where an additive mask is zero, if it is as good as minus infinity elsewhere."""
    allowed, reached = sympy.false, sympy.true
    for value, condition in bias.args if isinstance(bias, sympy.Piecewise) else [(bias, sympy.true)]:
        if not value.is_Number or not (value.is_zero or value <= HALF_LOWEST):
            return None
        allowed = allowed | (reached & condition) if value.is_zero else allowed
        reached &= ~condition
    return allowed


def _slack(term: Formula) -> Formula | None:
    """An integer expression that is not negative exactly where an inequality holds."""
    if not isinstance(term, sympy.Ge | sympy.Gt | sympy.Le | sympy.Lt):
        return None
    slack = sympy.expand(term.gts - term.lts - int(isinstance(term, sympy.Gt | sympy.Lt)))
    return slack if slack.is_integer else None


def _always(term: Formula, rows: Size, columns: Size) -> bool:
    """A linear inequality holds everywhere in the mask if it holds at the corners."""
    slack = _slack(term)
    if slack is None or any(slack.diff(index).free_symbols for index in (_ROW, _COLUMN)):
        return term is sympy.true
    corners = product((0, rows - 1), (0, columns - 1))
    values = [sympy.expand(slack.subs({_ROW: row, _COLUMN: column})) for row, column in corners]
    return all(
        value.is_nonnegative and symbols_of(value) <= symbols_of(sympy.Add(rows, columns)) for value in values
    )
