"""The checker of reference counts: each owned variable is consumed once on every path, and not used after."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from lastuse.errors import ProgramError
from lastuse.ir.nodes import Block, Function, Op, Program, Var
from lastuse.ir.ownership import BRANCHES, Counting, consumes, counting, is_owned


def check_counts(program: Program) -> None:
    """Raise `ProgramError` if a function leaks a reference, or uses one that it has given up."""
    for function in program.functions.values():
        _Checker(program, function).block(function.body, set())


@dataclass
class _Checker:
    """The check of one function's reference counts."""

    program: Program
    function: Function

    def block(self, block: Block, held: set[Var]) -> set[Var]:
        """Check a block, and return what is left of `held`, the outer variables that own a reference."""
        outer, held = held, held | self._owned(block.params)
        for op in block.ops:
            self._use(op.operands, consumes(op, self.program.functions), held, op)
            left = [self.block(inner, held) for inner in op.blocks]
            if op.name in BRANCHES:
                held = left[0]
            if any(other != held for other in left):
                raise self._fault("its blocks must leave the same variables alive", op)
            if self._borrows_in_vain(op):
                raise self._fault("only a part of a borrowed value can be borrowed", op)
            held.update(self._owned(op.results))
        self._use(block.returned, [True] * len(block.returned), held, None)
        for var in held - outer:
            raise self._fault(f"%{var.name} is never dropped", None)
        return held

    def _use(self, operands: tuple[Var, ...], taken: list[bool], held: set[Var], op: Op | None) -> None:
        for var in self._owned(operands) - held:
            raise self._fault(f"%{var.name} is used after it was given up", op)
        for var, consumed in zip(operands, taken, strict=True):
            if consumed and var not in held and counting(var.type) >= Counting.OBJECT:
                raise self._fault(f"%{var.name} is given up without being owned", op)
            if consumed:
                held.discard(var)

    def _borrows_in_vain(self, op: Op) -> bool:
        borrowed = self.function.borrowed
        is_part = op.name in ("field", "project") and op.args[0] in borrowed
        return not is_part and not borrowed.isdisjoint(op.results)

    def _owned(self, values: Iterable[Var]) -> set[Var]:
        return {var for var in values if is_owned(var, self.function)}

    def _fault(self, message: str, op: Op | None) -> ProgramError:
        place = f"@{self.function.name}" if op is None else f"{op.source}: {op.name}"
        return ProgramError(f"{place}: {message}")
