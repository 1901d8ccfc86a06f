"""Restrict backward to some of a call's results.

The capture has backward from all of them. As in autograd, a sum leaves out the terms that come from the other
results, any other operation that meets such a term takes it as zeros, and an input that only they reach gets
no gradient.
"""

from __future__ import annotations

from collections.abc import Sequence

from lastuse.analysis.aliases import Aliases, facts_of
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Block, Op, Source, Var
from lastuse.ir.operators import Operators
from lastuse.passes.dead_code import remove_dead_code


def restrict(backward: Block, incoming: Sequence[Var], aliases: Aliases, operators: Operators) -> Block:
    """Rewrite `backward` to take only `incoming`. A gradient that it no longer makes is None."""
    missing = [var for var in backward.params if var not in incoming]
    builder, present, absent = Builder(Source()), set(incoming), set(missing)
    for var in missing:
        builder.allocate(var, zeroed=True)

    def is_in(group: set[Var], var: Var) -> bool:
        return var in group or not group.isdisjoint(aliases.roots(var))

    def is_zero(var: Var) -> bool:
        return is_in(absent, var) and not is_in(present, var)

    renamed: dict[Var, Var] = {}
    for op in backward.ops:
        others = [var for var in op.uses if not is_zero(var)]
        if len(op.uses) == 2 and len(others) == 1 and _is_sum(op, aliases):
            renamed[op.result] = renamed.get(others[0], others[0])
            present.add(op.result)
            continue
        builder.ops.append(op.substitute(renamed))
        changed = (*op.results, *aliases.roots_of(facts_of(op, operators).writes))
        if any(is_in(present, var) for var in others):
            present.update(changed)
        elif len(others) < len(op.uses):
            absent.update(changed)
    gradients = tuple(None if is_zero(var) else renamed.get(var, var) for var in backward.results)
    return remove_dead_code(Block(tuple(incoming), tuple(builder.ops), gradients), operators)


def _is_sum(op: Op, aliases: Aliases) -> bool:
    if op.name != "aten.add.Tensor" or op.kwargs.get("alpha", 1) != 1:
        return False
    total = op.result.tensor
    alike = all((var.tensor.shape, var.tensor.dtype) == (total.shape, total.dtype) for var in op.operands)
    return alike and all(map(aliases.is_plain, (op.result, *op.operands)))
