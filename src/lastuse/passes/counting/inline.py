"""Inline small functions that build cells into the match arms that call them.

Assumes a program without releases. A cell that dies in an arm can only be reused by a constructor in
the same function, and code such as a tree's `balance` keeps its constructors in a helper. Each argument
passes through a `move`, so a ref lives exactly as long as the call made it live.

For example,

    type List { Nil, Cons(Int, List) }
    def @push(%rest: List) {
      let %cell: List = construct(Cons, 0, %rest);
      %cell
    }
    def @main(%list: List) {
      let %tail: List = field(%list, 1);
      let %new: List = call(@push, %tail);
      %new
    }

becomes

      let %tail: List = field(%list, 1);
      let %rest: List = move(%tail);
      let %new: List = construct(Cons, 0, %rest);
      %new
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lastuse.ir.nodes import Argument, Block, Function, Op, Program, Var, map_blocks, map_variables

_ROUNDS = 2
_MAX_CALLEE_OPS = 200
_MAX_ADDED_OPS = 20_000
_MAX_NESTING = 64


def inline(program: Program) -> Program:
    """Inline the small, non-recursive builders of cells that are called after a cell is taken apart."""
    for _ in range(_ROUNDS):
        helpers = {name: function for name, function in program.functions.items() if _is_helper(function)}
        program = program.map_functions(_Inliner(helpers, _MAX_ADDED_OPS).function)
    return program


def _is_helper(function: Function) -> bool:
    ops = list(function.body.walk())
    return (
        len(ops) <= _MAX_CALLEE_OPS
        and len(function.body.results) == 1
        and any(op.name == "construct" and len(op.args) > 1 for op in ops)
        and not any(op.name == "call" and op.args[0].name == function.name for op in ops)
    )


@dataclass
class _Inliner:
    """The inlining of `helpers` into one function, up to an allowance."""

    helpers: Mapping[str, Function]
    allowance: int

    def function(self, function: Function) -> Function:
        return function.with_body(self._block(function.body, False, 0))

    def _block(self, block: Block, has_cell: bool, nesting: int) -> Block:
        """`has_cell` says that a cell has been taken apart on the way here."""
        ops: list[Op] = []
        for op in block.ops:
            has_cell = has_cell or op.name in ("match", "field")
            helper = self.helpers.get(op.args[0].name) if op.name == "call" else None
            if helper is not None and has_cell and self.allowance > 0 and nesting < _MAX_NESTING:
                self.allowance -= sum(1 for _ in helper.body.walk())
                ops += _expand(op, helper.body)
            else:
                ops.append(
                    replace(op, blocks=tuple(self._block(arm, has_cell, nesting + 1) for arm in op.blocks))
                )
        return block.with_ops(ops)


def _expand(call: Op, body: Block) -> list[Op]:
    """Return the inlined body of a call. Its last operation defines the call's result, to keep tail calls."""
    ends_with_result = bool(body.ops) and body.ops[-1].results == body.results
    copy = _copy(body, {body.results[0]: call.result} if ends_with_result else {})
    moves = [
        Op("move", (arg,), results=(param,), source=call.source)
        for arg, param in zip(call.args[1:], copy.params, strict=True)
    ]
    finish = [] if ends_with_result else [Op("move", copy.results, results=call.results, source=call.source)]
    return [*moves, *copy.ops, *finish]


def _copy(block: Block, renamed: dict[Var, Var]) -> Block:
    """The same block with new variables."""

    def rename(argument: Argument) -> Argument:
        return map_variables(argument, lambda var: renamed.setdefault(var, var.with_type(var.type)))

    def copy_op(op: Op) -> Op:
        changed = op.with_operands(rename(op.operands), rename(op.results))
        return map_blocks(changed, lambda inner: _copy(inner, renamed))

    return Block(rename(block.params), tuple(map(copy_op, block.ops)), rename(block.results))
