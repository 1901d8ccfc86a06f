"""Let functions borrow the parameters that they only look at, which saves a `dup` and a `drop` a field.

Assumes a program without releases. As in "Counting Immutable Beans", a parameter starts out borrowed
and becomes owned once it or a part of it is consumed, could be reused, or is given an owned value by a
tail call. Unlike there, a value that can hold a tensor or a ref is never borrowed: its caller would
keep it until the call returns, which is past its last use. `main` and closures own all they are given.

For example,

    type List { Nil, Cons(Int, List) }
    def @head(%list: List) {
      let %item: Int = field(%list, 0);
      %item
    }

becomes

    def @head(borrowed %list: List) {
      let %item: Int = field(%list, 0);
      %item
    }
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from lastuse.ir.nodes import Function, Program, Var
from lastuse.ir.ownership import Counting, consumes, counting, tail_operations
from lastuse.ir.reach import Reach


def borrow(program: Program) -> Program:
    """Mark as borrowed each parameter that never needs to be owned, iterating to a fixed point."""
    functions = dict(program.functions)
    candidates = _candidates(program)
    for name, params in candidates.items():
        functions[name] = _borrowing(functions[name], params)
    callers = _callers(program)
    pending = dict.fromkeys(functions)
    while pending:
        for name, param in list(_must_own(functions[pending.popitem()[0]], functions)):
            if param in candidates.get(name, ()):
                candidates[name].remove(param)
                functions[name] = _borrowing(functions[name], candidates[name])
                pending.update(dict.fromkeys([name, *callers[name]]))
    return replace(program, functions=functions)


def _candidates(program: Program) -> dict[str, set[Var]]:
    reach = Reach(program.types)
    ops = [op for function in program.functions.values() for op in function.body.walk()]
    entered = {"main", *(op.args[0].name for op in ops if op.name in ("closure", "member"))}
    return {
        name: {
            param
            for param in function.body.params
            if _is_counted(param) and not (reach.holds_refs(param.type) or reach.holds_tensors(param.type))
        }
        for name, function in program.functions.items()
        if name not in entered
    }


def _callers(program: Program) -> dict[str, list[str]]:
    callers: dict[str, list[str]] = {name: [] for name in program.functions}
    for name, function in program.functions.items():
        for op in function.body.walk():
            if op.name == "call":
                callers[op.args[0].name].append(name)
    return callers


def _borrowing(function: Function, params: set[Var]) -> Function:
    origins = _origins(function)
    return replace(function, borrowed=frozenset(var for var in origins if origins[var] in params))


def _origins(function: Function) -> dict[Var, Var]:
    """For each counted parameter and each counted part of one, that parameter."""
    origins = {param: param for param in function.body.params if _is_counted(param)}
    for op in function.body.walk():
        if op.name in ("field", "project") and op.args[0] in origins and _is_counted(op.result):
            origins[op.result] = origins[op.args[0]]
    return origins


def _must_own(function: Function, functions: Mapping[str, Function]) -> Iterator[tuple[str, Var]]:
    origins = _origins(function)
    ops = list(function.body.walk())
    blocks = [function.body, *(block for op in ops for block in op.blocks)]
    needed = [var for block in blocks for var in block.returned]
    for op in ops:
        needed += [var for var, taken in zip(op.operands, consumes(op, functions), strict=True) if taken]
    if any(op.name == "construct" and len(op.args) > 1 for op in ops):
        needed += [op.args[0] for op in ops if op.name in ("match", "field")]
    yield from ((function.name, origins[var]) for var in needed if var in origins)
    for op in tail_operations(function.body):
        if op.name == "call":
            callee = functions[op.args[0].name]
            pairs = zip(op.args[1:], callee.body.params, strict=True)
            yield from ((callee.name, param) for arg, param in pairs if arg not in function.borrowed)


def _is_counted(var: Var) -> bool:
    return counting(var.type) >= Counting.OBJECT
