"""Let an elementwise kernel write its result over an operand that dies there.

Assumes that releases are placed. In a program with calls and data structures only the running program
knows whether anything else holds the tensor, so `overwrite` tests that, and that the result has the
operand's dtype and shape; otherwise it allocates as the kernel would.

For example,

    def @main(%x: Tensor) {
      let %y: Tensor = aten.relu.default(%x);
      drop(%x);
      %y
    }

becomes

      let %y: Tensor = overwrite("aten.relu.default", %x);
      %y
"""

from __future__ import annotations

from dataclasses import replace

from lastuse.ir.in_place import COMMUTATIVE, IN_PLACE
from lastuse.ir.nodes import Block, Function, Op, Var, map_blocks
from lastuse.ir.types import is_tensor


def overwrite(function: Function) -> Function:
    """Merge each elementwise kernel and the `drop` of its operand into an `overwrite`."""
    return function.with_body(_block(function.body))


def plain_call(op: Op) -> Op:
    """Return the kernel call that an `overwrite` stands for."""
    if "swapped" in op.kwargs:
        return replace(op, name=op.args[0], args=op.args[:0:-1], kwargs={})
    return replace(op, name=op.args[0], args=op.args[1:])


def _block(block: Block) -> Block:
    ops: list[Op] = []
    for op in block.ops:
        if op.name == "drop" and ops and (changed := _overwriting(ops[-1], op.args)):
            ops[-1] = changed
            op = replace(op, args=tuple(var for var in op.args if var is not changed.args[1]))
        if op.name != "drop" or op.args:
            ops.append(map_blocks(op, _block))
    return block.with_ops(ops)


def _overwriting(op: Op, dying: tuple[Var, ...]) -> Op | None:
    if op.name not in IN_PLACE or len(op.results) != 1 or not op.args:
        return None
    if any(isinstance(value, Var | tuple) for value in op.kwargs.values()):
        return None
    commutes = op.name in COMMUTATIVE and not op.kwargs and all(map(_is_tensor, op.args))
    for args in (op.args, op.args[::-1]) if commutes else (op.args,):
        if _is_tensor(args[0]) and args[0] in dying:
            kwargs = op.kwargs if args is op.args else {"swapped": True}
            return replace(op, name="overwrite", args=(op.name, *args), kwargs=kwargs)
    return None


def _is_tensor(argument: object) -> bool:
    return isinstance(argument, Var) and is_tensor(argument.type)
