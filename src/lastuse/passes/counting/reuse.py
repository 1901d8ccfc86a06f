"""Reuse the memory of a dying cell for the next constructor.

Assumes that releases are placed. The `drop` of a value that is known to be a cell becomes a `recycle`
if a constructor follows on some path, and that constructor is given the token. An arm that has no use
for a token drops it on entry. This is the drop-guided reuse of Lorenzen and Leijen, without matching
sizes, since a cell here fits any number of fields. No field lives longer than it did before.

For example,

    type List { Nil, Cons(Int, List) }
    def @main(%list: List) {
      let %tail: List = field(%list, 1);
      drop(%list);
      let %new: List = construct(Cons, 0, %tail);
      %new
    }

becomes

      let %tail: List = field(%list, 1);
      let %token: _Token = recycle(%list);
      let %new: List = construct(Cons, 0, %tail, reuse=%token);
      %new
"""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from lastuse.ir.nodes import Block, Function, Op, Pattern, Var
from lastuse.ir.ownership import BRANCHES
from lastuse.ir.types import TOKEN, NamedType


def reuse(function: Function) -> Function:
    """Pair each dropped cell with a later constructor, which is then built in its place."""
    return function.with_body(_Reuser().block(function.body, [], {}))


class _Reuser:
    """The pairing of dying cells with the constructors that can reuse them."""

    def __init__(self) -> None:
        self._demands: dict[Op, int] = {}

    def block(self, block: Block, tokens: list[Var], cells: dict[Var, int]) -> Block:
        """`cells` numbers the values known to have fields, outer ones first: those must be dropped first."""
        cells, tokens = dict(cells), list(tokens)
        *later, total = accumulate(map(self._demand, reversed(block.ops)), initial=0)
        ops = [Op("drop", tuple(tokens[total:]))] if len(tokens) > total else []
        del tokens[total:]
        for op in block.ops:
            wanted = later.pop()
            if op.name == "field" and isinstance(op.args[0].type, NamedType):
                cells.setdefault(op.args[0], len(cells))
            if op.name == "drop":
                ops += _recycling(op, cells, tokens, wanted)
            elif op.name in BRANCHES:
                ops.append(self._branch(op, tokens[wanted:], cells))
                del tokens[wanted:]
            else:
                ops.append(replace(op, kwargs={"reuse": tokens.pop()}) if tokens and _allocates(op) else op)
        return block.with_ops(ops)

    def _branch(self, op: Op, tokens: list[Var], cells: dict[Var, int]) -> Op:
        arms = []
        for position, arm in enumerate(op.blocks):
            opened = op.name == "match" and _has_fields(op.args[position + 1])
            arms.append(self.block(arm, tokens, {op.args[0]: len(cells), **cells} if opened else cells))
        return replace(op, blocks=tuple(arms))

    def _demand(self, op: Op) -> int:
        """The most cells that `op` builds on any path."""
        if op.name not in BRANCHES:
            return int(_allocates(op))
        if op not in self._demands:
            self._demands[op] = max(sum(map(self._demand, arm.ops)) for arm in op.blocks)
        return self._demands[op]


def _recycling(drop: Op, cells: dict[Var, int], tokens: list[Var], wanted: int) -> list[Op]:
    """What replaces `drop`. Adds to `tokens` until there are as many as are `wanted`."""
    chosen = sorted((var for var in drop.args if var in cells), key=cells.__getitem__)[: wanted - len(tokens)]
    others = tuple(var for var in drop.args if var not in chosen)
    recycles = [Op("recycle", (var,), results=(Var("token", TOKEN),), source=drop.source) for var in chosen]
    tokens += [op.result for op in recycles]
    return [*([replace(drop, args=others)] if others else []), *recycles]


def _allocates(op: Op) -> bool:
    return op.name == "construct" and len(op.args) > 1


def _has_fields(pattern: Pattern) -> bool:
    return bool(pattern.name and pattern.items)
