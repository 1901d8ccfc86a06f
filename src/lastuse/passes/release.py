"""Place a `drop` directly after the last use of every value, and a `dup` wherever one is shared.

Assumes a function without either. Promises that each owned value is consumed exactly once on every
path: it moves into its last use if that takes ownership, and is otherwise dropped after it, at once if
nothing reads it, and on entering an arm that does not need it. A value from outside a loop lives until
the loop ends. Storage is freed when the last of its views is dropped.

These are the rules of Perceus, with one departure: `dup` names the new reference, so that ownership is
a property of a variable. Kernels only borrow, so straight-line code gets delete lists and nothing else.

For example,

    def @main(%x: Tensor[(8,), float32]) {
      let %a: Tensor[(8,), float32] = aten.sin.default(%x);
      let %b: Tensor[(8,), float32] = aten.cos.default(%a);
      %b
    }

becomes

      let %a: Tensor[(8,), float32] = aten.sin.default(%x);
      drop(%x);
      let %b: Tensor[(8,), float32] = aten.cos.default(%a);
      drop(%a);
      %b
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lastuse.ir.nodes import Block, Function, Op, Source, Var, map_blocks, map_variables
from lastuse.ir.ownership import BRANCHES, Counting, consumes, counting, is_owned


def release(function: Function, functions: Mapping[str, Function] | None = None) -> Function:
    """Insert a function's drops and dups. `functions` are those that it calls."""
    return function.with_body(_Releaser(function, functions or {}).block(function.body, ()))


@dataclass
class _Releaser:
    """The placing of drops and dups in one function."""

    function: Function
    functions: Mapping[str, Function]

    def block(self, block: Block, given: Sequence[Var]) -> Block:
        """`given` are the values from around the block that it must consume."""
        entering = [*given, *self._owned(block.params)]
        owned = {*entering, *self._owned(var for op in block.ops for var in op.results)}
        source = block.ops[-1].source if block.ops else Source()
        dups, returned = self._share(block.returned, [True] * len(block.returned), owned, source)
        supply = iter(returned)
        results = map_variables(block.results, lambda _: next(supply))
        live = set(block.returned)
        backwards = dups[::-1]
        for op in reversed(block.ops):
            dying = [var for var in op.uses if var in owned and var not in live]
            unread = [var for var in op.results if var in owned and var not in live]
            live.update(op.uses)
            backwards += reversed(self._op(op, dying, unread))
        backwards += _drop([var for var in entering if var not in live], Source())
        return Block(block.params, tuple(reversed(backwards)), results)

    def _op(self, op: Op, dying: list[Var], unread: list[Var]) -> list[Op]:
        if op.name in BRANCHES:
            return [map_blocks(op, lambda arm: self.block(arm, dying)), *_drop(unread, op.source)]
        if op.is_kernel or op.blocks:
            return [map_blocks(op, lambda body: self.block(body, ())), *_drop([*dying, *unread], op.source)]
        taken = consumes(op, self.functions)
        lent = {var for var, consumed in zip(op.operands, taken, strict=True) if not consumed}
        dups, operands = self._share(op.operands, taken, set(dying) - lent, op.source)
        after = [*(var for var in dying if var in lent), *unread]
        return [*dups, op.with_operands(operands) if dups else op, *_drop(after, op.source)]

    def _share(
        self, operands: Sequence[Var], taken: Sequence[bool], movable: set[Var], source: Source
    ) -> tuple[list[Op], list[Var]]:
        """Give each consuming place a reference of its own. The last one gets the original if it may move."""
        remaining = Counter(var for var, consumed in zip(operands, taken, strict=True) if consumed)
        dups: list[Op] = []
        shared = list(operands)
        for position, var in enumerate(operands):
            remaining[var] -= taken[position]
            if taken[position] and self._needs_dup(var, var in movable, remaining[var] > 0):
                shared[position] = var.with_type(var.type)
                dups.append(Op("dup", (var,), results=(shared[position],), source=source))
        return dups, shared

    def _needs_dup(self, var: Var, movable: bool, repeated: bool) -> bool:
        if counting(var.type) >= Counting.OBJECT:
            return repeated or not movable
        return not movable and is_owned(var, self.function)

    def _owned(self, values: Iterable[Var]) -> list[Var]:
        return [var for var in values if is_owned(var, self.function)]


def _drop(values: list[Var], source: Source) -> list[Op]:
    return [Op("drop", tuple(values), source=source)] if values else []
