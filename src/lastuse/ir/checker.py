"""The well-formedness checker, whose rules every pass may assume and must preserve."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from lastuse.errors import ProgramError
from lastuse.ir.nodes import Argument, Block, Function, Global, Op, Pattern, Program, Var
from lastuse.ir.printer import op_text
from lastuse.ir.sizes import is_symbol, is_symbolic, symbols_of
from lastuse.ir.types import OPTION, SizeType, TensorType

# For each structural operation that has no blocks: its least and most arguments, and its results.
_ARITIES = {
    **dict.fromkeys(("call", "apply", "extern", "construct", "closure"), (1, math.inf, 1)),
    **dict.fromkeys(("ref", "ref_read", "weak", "upgrade", "move", "dup", "recycle"), (1, 1, 1)),
    **dict.fromkeys(("member", "field", "project", "ref_write"), (2, 2, 1)),
    **dict.fromkeys(("drop", "expect", "poll"), (1, math.inf, 0)),
    "tuple": (0, math.inf, 1),
    "overwrite": (2, math.inf, 1),
}
_KEYWORDS = {"construct": {"reuse"}, "ref_write": {"cyclic"}}


def check(function: Function) -> None:
    """Raise `ProgramError` unless each variable and size is defined once, and before it is used."""
    _check_block(function.body, set(), set(), set())


def check_program(program: Program) -> None:
    """`check` each function, and that the functions and constructors that it names exist."""
    declared = [OPTION, *program.types.values()]
    arities = {name: len(fields) for type_ in declared for name, fields in type_.constructors}
    for function in program.functions.values():
        check(function)
        for op in function.body.walk():
            if not op.is_kernel and not _names_exist(op, program, arities):
                raise _fault("no function or constructor of this name takes these arguments", op)


def _names_exist(op: Op, program: Program, arities: dict[str, int]) -> bool:
    head, count = op.args[0] if op.args else None, len(op.args) - 1
    if op.name == "match":
        return all(_is_pattern(pattern, arities) for pattern in op.args[1:])
    if op.name == "construct":
        return isinstance(head, Pattern) and arities.get(head.name) == count
    name = head.name if isinstance(head, Global) else ""
    if op.name == "extern":
        return name in program.externs and len(program.externs[name].params) == count
    if op.name == "call":
        return name in program.functions and len(program.functions[name].body.params) == count
    return op.name not in ("closure", "member") or name in program.functions


def _is_pattern(pattern: Argument, arities: dict[str, int]) -> bool:
    return (
        isinstance(pattern, Pattern)
        and (pattern.name in ("", "_") or arities.get(pattern.name) == len(pattern.items))
        and all(_is_pattern(item, arities) for item in pattern.items)
    )


def size_bindings(params: Iterable[Var]) -> dict[str, tuple[Var, int | None]]:
    """Map each size symbol to the parameter that binds it and, for a tensor, to the dimension."""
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
    if op.name == "match" and (not params or params != [0] * (len(op.args) - 1)):
        raise _fault("a match takes a value, and one pattern for each of its blocks", op)
    if op.name in ("if", "match") and any(len(block.results) != len(op.results) for block in op.blocks):
        raise _fault("each arm must give one value for each result", op)
    if op.name == "while" and (op.args or op.results or params != [0, 0] or not _tests_first(op)):
        raise _fault("a `while` takes a block that gives its condition, and one with no result", op)
    if not op.is_kernel and op.name not in ("for", "while", "if", "match") and not _has_its_arity(op):
        raise _fault("there is no operation of this name with these arguments and results", op)


def _tests_first(op: Op) -> bool:
    return [len(block.results) for block in op.blocks] == [1, 0]


def _has_its_arity(op: Op) -> bool:
    if op.name not in _ARITIES or op.blocks:
        return False
    least, most, results = _ARITIES[op.name]
    if op.name in ("drop", "dup", "recycle") and op.args != op.operands:
        return False
    if op.name in ("field", "project") and not (op.args and type(op.args[-1]) is int):
        return False
    keywords_fit = op.name == "overwrite" or op.kwargs.keys() <= _KEYWORDS.get(op.name, set())
    return least <= len(op.args) <= most and len(op.results) == results and keywords_fit


def _fault(message: str, op: Op | None) -> ProgramError:
    return ProgramError(message if op is None else f"{message}\n  {op_text(op)}\n  from {op.source}")
