"""Checks that a function is well formed: what every pass may assume and must keep."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from lastuse.errors import ProgramError
from lastuse.ir.nodes import Argument, Block, Function, Op, Var
from lastuse.ir.printer import op_text
from lastuse.ir.sizes import is_symbol, is_symbolic, symbols_of
from lastuse.ir.types import SizeType, TensorType


def check(function: Function) -> None:
    """Raise `ProgramError` unless each variable and size is defined once, and before it is used."""
    _check_block(function.body, set(), set(), set())


def size_bindings(params: Iterable[Var]) -> dict[str, tuple[Var, int | None]]:
    """For each symbol, the parameter that gives it its value, and which of its dimensions if a tensor."""
    found: dict[str, tuple[Var, int | None]] = {}
    for var in params:
        if isinstance(var.type, SizeType) and is_symbol(var.type.size):
            found.setdefault(var.type.size.name, (var, None))
        elif isinstance(var.type, TensorType):
            for dim, size in enumerate(var.type.shape):
                if is_symbol(size):
                    found.setdefault(size.name, (var, dim))
    return found


def _check_block(block: Block, visible: set[Var], symbols: set[str], defined: set[Var]) -> None:
    symbols = symbols | set(size_bindings(block.params))
    local: list[Var] = []

    def define(new: Iterable[Var], op: Op | None) -> None:
        for var in new:
            if var in defined:
                raise _fault(f"%{var.name} is defined twice", op)
            defined.add(var)
            visible.add(var)
            local.append(var)

    define(block.params, None)
    for op in block.ops:
        _check_arguments((*op.args, *op.kwargs.values()), visible, symbols, op)
        _check_structure(op)
        for inner in op.blocks:
            _check_block(inner, visible, symbols, defined)
        define(op.results, op)
    _check_arguments(block.results, visible, symbols, None)
    visible.difference_update(local)


def _leaves(arguments: Iterable[Argument]) -> Iterator[Argument]:
    for argument in arguments:
        yield from _leaves(argument) if isinstance(argument, tuple) else (argument,)


def _check_arguments(
    arguments: Iterable[Argument], visible: set[Var], symbols: set[str], op: Op | None
) -> None:
    for leaf in _leaves(arguments):
        if isinstance(leaf, Var) and leaf not in visible:
            raise _fault(f"%{leaf.name} is used where it is not defined", op)
        if is_symbolic(leaf) and not symbols_of(leaf) <= symbols:
            raise _fault(f"nothing gives the size {leaf} a value", op)


def _check_structure(op: Op) -> None:
    params = [len(block.params) for block in op.blocks]
    if op.is_kernel and (op.blocks or (len(op.results) > 1 and not op.unpack)):
        raise _fault("a kernel has no blocks, and one result unless it is unpacked", op)
    if op.name == "for" and (len(op.args) != 2 or params != [2] or op.results or op.blocks[0].results):
        raise _fault("a loop takes an extent, a step and one block with two parameters and no result", op)
    if op.name == "if" and (len(op.args) != 1 or params != [0, 0]):
        raise _fault("a branch takes a condition and two blocks", op)
    if op.name == "if" and any(len(block.results) != len(op.results) for block in op.blocks):
        raise _fault("each arm must give one value for each result", op)


def _fault(message: str, op: Op | None) -> ProgramError:
    return ProgramError(message if op is None else f"{message}\n  {op_text(op)}\n  from {op.source}")
