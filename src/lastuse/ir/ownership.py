"""The ownership rules: which values are reference-counted, and which operands an operation consumes.

Once releases are placed, each owned variable is consumed exactly once on every path: by a `drop`, by
the results of its block, or in a place marked `!` below. All other places only borrow.

    match(x, pattern, ...) { ... } ...     the block of the first pattern that fits
    call(@f, x!, ...)                      a global function, which may borrow some parameters
    apply(f!, x!, ...)                     a closure, whose function takes it as its first parameter
    extern(@f, x, ...)                     a Python function
    construct(Cons, x!, ..., reuse=t!)     a cell, built in the token `t` if that holds one
    tuple(x!, ...)
    closure(@f, x!, ...)                   `@f` with the environment `x, ...`
    member(@g, f)                          `@g` with the environment of the closure `f`
    field(x, n), project(x, n)             a part of a cell or an environment; of a tuple
    ref(x!), ref_read(r), ref_write(r, x!), weak(r), upgrade(w)
    expect(x, dtype, sizes, ...)           checks tensors against their annotations
    move(x!), dup(x)                       the same reference under a new name; one more reference
    recycle(x!)                            drops a cell, but keeps it as a token if it was unique
    overwrite(kernel, x!, y, ...)          the kernel's result, written over `x` if that is unique
    poll(x)                                tells the cycle collector of new tensors
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import IntEnum

from lastuse.ir.nodes import Block, Function, Op, Program, Var, variables
from lastuse.ir.types import (
    BOOL,
    FLOAT,
    HOST,
    INT,
    NUMBER,
    SEQUENCE,
    TOKEN,
    NamedType,
    SizeType,
    TupleType,
    Type,
    TypeVariable,
    is_tensor,
)

BRANCHES = ("if", "match")
CALLS = ("call", "apply")
RELEASES = ("drop", "dup", "recycle", "overwrite")
_CONSUME_ALL = frozenset(("apply", "construct", "tuple", "closure", "ref", "move", "recycle", "drop"))
_FLAT = frozenset(("for", "while", "if", "drop", "dup"))
_SCALARS = frozenset(type_.name for type_ in (INT, FLOAT, BOOL, NUMBER)) | {"Weak"}


class Counting(IntEnum):
    """The work that it takes to release a value."""

    NOTHING = 0  # a number or a weak reference
    FORGET = 1  # tensors and hosts, which keep counts of their own: the variable only has to let go
    OBJECT = 2  # a cell, a closure or a ref
    INSPECT = 3  # may be or hold objects: the value itself tells


def counting(type_: Type) -> Counting:
    """Return how values of a type are released."""
    if is_tensor(type_) or type_ == HOST:
        return Counting.FORGET
    if isinstance(type_, TupleType):
        most = max(map(counting, type_.items), default=Counting.NOTHING)
        return Counting.INSPECT if most is Counting.OBJECT else most
    if isinstance(type_, TypeVariable) or type_ == TOKEN:
        return Counting.INSPECT
    if isinstance(type_, NamedType) and type_.name == SEQUENCE:
        return counting(type_.args[0])
    if isinstance(type_, SizeType) or (isinstance(type_, NamedType) and type_.name in _SCALARS):
        return Counting.NOTHING
    return Counting.OBJECT


def consumes(op: Op, functions: Mapping[str, Function]) -> list[bool]:
    """Return, for each of `op.operands`, whether the operation takes over the reference."""
    if op.name == "call":
        callee = functions[op.args[0].name]
        pairs = zip(op.args[1:], callee.body.params, strict=True)
        return [param not in callee.borrowed for arg, param in pairs for _ in variables([arg])]
    if op.name in ("ref_write", "overwrite"):
        return [position == 1 for position, arg in enumerate(op.args) for _ in variables([arg])]
    return [op.name in _CONSUME_ALL] * len(op.operands)


def is_owned(var: Var, function: Function) -> bool:
    """Return whether the variable holds a reference that its function must release."""
    return var not in function.borrowed and counting(var.type) is not Counting.NOTHING


def given_up(op: Op, function: Function, functions: Mapping[str, Function]) -> list[Var]:
    """Return the variables that hold nothing once `op` has read them."""
    if op.is_kernel:
        return []
    pairs = zip(op.operands, consumes(op, functions), strict=True)
    return list(dict.fromkeys(var for var, taken in pairs if taken and is_owned(var, function)))


def handed_on(block: Block, function: Function) -> list[Var]:
    """Return the variables that hold nothing once the block has given its results."""
    return [var for var in dict.fromkeys(block.returned) if is_owned(var, function)]


def tail_operations(block: Block) -> Iterator[Op]:
    """Yield the calls and branches whose results are the block's own, with nothing left to do after them."""
    last = block.ops[-1] if block.ops else None
    if last is not None and last.name in (*BRANCHES, *CALLS) and last.results == block.results:
        yield last
        for arm in last.blocks:
            yield from tail_operations(arm)


def is_flat(program: Program) -> bool:
    """Return whether the program is one function of kernels, loops and conditions, which makes no objects."""
    ops = program.main.body.walk()
    return len(program.functions) == 1 and all(op.is_kernel or op.name in _FLAT for op in ops)


def is_released(program: Program) -> bool:
    """Return whether the program already has its drops and dups."""
    return any(op.name in RELEASES for function in program.functions.values() for op in function.body.walk())
