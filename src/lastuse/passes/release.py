"""Place a `drop` directly after the last use of every value.

Assumes a function without drops. Promises that each owned value is dropped exactly once on every path,
unless it is returned: at once if nothing reads it, and on entering an arm that does not need it. A value
from outside a loop lives until the loop ends. Storage is freed when the last of its views is dropped.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from lastuse.ir.nodes import Block, Function, Op, Source, Var, map_blocks
from lastuse.ir.types import is_tensor


def release(function: Function) -> Function:
    owned = [var for var in function.body.params if var not in function.borrowed]
    return function.with_body(_release_block(function.body, owned))


def _release_block(block: Block, given: Iterable[Var]) -> Block:
    """`given` are the values that the block owns on entry."""
    given = list(given)
    owned = {*given, *(var for op in block.ops for var in op.results)}
    live = set(block.returned)
    backwards: list[Op] = []
    for op in reversed(block.ops):
        dying = [var for var in op.uses if var in owned and var not in live]
        unread = [var for var in op.results if var not in live]
        live.update(op.uses)
        if op.name == "if":
            arms = tuple(_release_block(arm, dying) for arm in op.blocks)
            backwards += [*_drop(unread, op.source), replace(op, blocks=arms)]
        else:
            inner = map_blocks(op, lambda body: _release_block(body, body.params))
            backwards += [*_drop([*dying, *unread], op.source), inner]
    backwards += _drop([var for var in given if var not in live], Source())
    return block.with_ops(reversed(backwards))


def _drop(values: list[Var], source: Source) -> list[Op]:
    counted = tuple(var for var in values if is_tensor(var.type))
    return [Op("drop", counted, source=source)] if counted else []
