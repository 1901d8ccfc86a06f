"""The nodes of the IR: functions in A-normal form, whose operations may hold nested blocks.

    program  := function*
    function := name, block, borrowed parameters
    block    := parameters, operation*, results
    operation:= results = name(arguments) block*

An operation whose name has a dot is a kernel, such as `aten.add.Tensor`. The others are structural:

    for(extent, step) { index, count -> ... }   index = 0, step, ... and count = min(step, extent - index)
    while() { ... condition } { ... }           the second block, for as long as the first gives true
    if(condition) { ... } { ... }               the chosen block's results
    drop(value, ...)                            gives up one reference to each value

`ownership` lists the operations that calls, closures, data structures and references add.

A nested block sees the variables around it. Nodes are never changed, and compare by identity.
A search makes variables and operations by the hundred thousand, so those are not frozen, which is slow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, TypeAlias

from lastuse.errors import ProgramError
from lastuse.ir.types import DataType, FunctionType, TensorType, Type


@dataclass(frozen=True, slots=True)
class Source:
    """The line of the user's code that an operation came from, and the path of the submodule that ran it."""

    file: str = ""
    line: int = 0
    module: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "unknown line"


@dataclass(eq=False, slots=True)
class Var:
    """A variable, which is defined exactly once. Its name is a hint for readers and need not be unique."""

    name: str
    type: Type
    recomputed: bool = False  # it is made a second time, instead of being held

    def with_type(self, type_: Type) -> Var:
        """Return a new variable of the same name, for the same value or for a part of it."""
        return Var(self.name, type_, self.recomputed)

    @property
    def tensor(self) -> TensorType:
        """The variable's type, which must be a `TensorType`."""
        assert isinstance(self.type, TensorType), self
        return self.type


@dataclass(frozen=True)
class Name:
    """One of torch's named constants: a dtype, a layout or a memory format."""

    text: str


@dataclass(frozen=True)
class Global:
    """A reference to a function or an extern of the program."""

    name: str


@dataclass(frozen=True)
class Pattern:
    """A constructor with a pattern for each field. The name of a tuple is empty, and `_` fits anything."""

    name: str
    items: tuple[Pattern, ...] = ()


WILDCARD = Pattern("_")

# A Var, a Name, a Global, a Pattern, a size, None, a bool, a number, a string, or a tuple of these.
Argument: TypeAlias = Any


_NO_KEYWORDS: Mapping[str, Argument] = MappingProxyType({})


@dataclass(eq=False, slots=True)
class Op:
    """One operation: a kernel call or a structural one.

    `unpack` says that a kernel returns a sequence, with one item for each result.
    """

    name: str
    args: tuple[Argument, ...] = ()
    kwargs: Mapping[str, Argument] = field(default_factory=dict)
    results: tuple[Var, ...] = ()
    source: Source = Source()
    blocks: tuple[Block, ...] = ()
    unpack: bool = False

    is_kernel: bool = field(init=False, repr=False)
    # The variables among the arguments, in order, with repeats.
    operands: tuple[Var, ...] = field(init=False, repr=False)
    # The operands and the variables that the blocks take from around them, each once.
    uses: tuple[Var, ...] = field(init=False, repr=False)
    # Answers that are kept here once they have been asked for: its `Kind` and its `Facts`.
    kind: Any = field(default=None, init=False, repr=False)
    facts: Any = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.is_kernel = "." in self.name
        found = variables(self.args)
        if self.kwargs:
            found += variables(self.kwargs.values())
        else:
            self.kwargs = _NO_KEYWORDS
        self.operands = self.uses = tuple(found)
        for block in self.blocks:
            found += block.free
        if self.blocks or (len(found) > 1 and len(set(found)) < len(found)):
            self.uses = tuple(dict.fromkeys(found))

    @property
    def result(self) -> Var:
        """The result of an operation that has exactly one."""
        (only,) = self.results
        return only

    @property
    def depends_on_data(self) -> bool:
        """Whether a size of one of its operands or results depends on data."""
        return any(getattr(var.type, "depends_on_data", False) for var in self.operands + self.results)

    def with_arg(self, position: int, value: Argument) -> Op:
        """Return the operation with one positional argument replaced."""
        return replace(self, args=(*self.args[:position], value, *self.args[position + 1 :]))

    def with_operands(self, operands: Iterable[Argument], results: tuple[Var, ...] | None = None) -> Op:
        """Return the same call with each of `self.operands` replaced in turn."""
        supply = iter(operands)
        args, kwargs = _supplied(self.args, supply), self.kwargs
        if kwargs:
            kwargs = dict(zip(kwargs, _supplied(tuple(kwargs.values()), supply), strict=True))
        results = self.results if results is None else results
        return Op(self.name, args, kwargs, results, self.source, self.blocks, self.unpack)

    def substitute(self, mapping: Mapping[Var, Var]) -> Op:
        """Return the same operation, reading `mapping[var]` wherever it read `var`."""
        if mapping.keys().isdisjoint(self.uses):
            return self
        changed = self.with_operands(map(mapping.get, self.operands, self.operands))
        if self.blocks:
            return replace(changed, blocks=tuple(block.substitute(mapping) for block in self.blocks))
        return changed


@dataclass(frozen=True, eq=False)
class Block:
    """A sequence of operations, with its parameters and results."""

    params: tuple[Var, ...]
    ops: tuple[Op, ...]
    results: tuple[Argument, ...] = ()

    @cached_property
    def returned(self) -> tuple[Var, ...]:
        """The variables among the block's results."""
        return tuple(variables(self.results))

    @cached_property
    def free(self) -> tuple[Var, ...]:
        """The free variables: those that the block reads from enclosing blocks."""
        bound = {*self.params, *(var for op in self.ops for var in op.results)}
        used = [*(var for op in self.ops for var in op.uses), *self.returned]
        return tuple(var for var in dict.fromkeys(used) if var not in bound)

    def with_ops(self, ops: Iterable[Op]) -> Block:
        """Return the block with other operations.

        If they are unchanged it returns the same object, so that cached analyses of it stay valid.
        """
        ops = tuple(ops)
        return self if ops == self.ops else Block(self.params, ops, self.results)

    def substitute(self, mapping: Mapping[Var, Var]) -> Block:
        """Return the block with each use of a variable in `mapping` replaced."""
        results = map_variables(self.results, lambda var: mapping.get(var, var))
        return Block(self.params, tuple(op.substitute(mapping) for op in self.ops), results)

    def walk(self) -> Iterator[Op]:
        """Yield every operation in printed order. A position in this order is an instruction's number."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(frozen=True, eq=False)
class Function:
    """A named block. It owns every variable except its `borrowed` parameters and their fields."""

    name: str
    body: Block
    borrowed: frozenset[Var] = frozenset()

    def with_body(self, body: Block) -> Function:
        """Return the function with another body."""
        return replace(self, body=body)


@dataclass(frozen=True, eq=False)
class Program:
    """A set of functions, with the data types and externs that they use.

    `externs` has the declared type of each extern, and `supplied` the Python object behind it.
    """

    functions: Mapping[str, Function]
    types: Mapping[str, DataType] = field(default_factory=dict)
    externs: Mapping[str, FunctionType] = field(default_factory=dict)
    supplied: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    def __str__(self) -> str:
        from lastuse.ir.printer import program_text

        return program_text(self)

    def __repr__(self) -> str:
        return f"<Program of {', '.join(f'@{name}' for name in self.functions)}>"

    def map_functions(self, change: Callable[[Function], Function]) -> Program:
        """Return the program with `change` applied to each function."""
        return replace(self, functions={name: change(old) for name, old in self.functions.items()})

    @property
    def main(self) -> Function:
        """The entry point. Raises `ProgramError` if there is none."""
        if "main" not in self.functions:
            raise ProgramError("the program has no @main to run; add `def @main() { ... }`")
        return self.functions["main"]


def variables(arguments: Iterable[Argument]) -> list[Var]:
    """List the variables among some arguments, looking inside tuples."""
    found = []
    for argument in arguments:
        if type(argument) is Var:
            found.append(argument)
        elif type(argument) is tuple:
            found += variables(argument)
    return found


def map_variables(argument: Argument, function: Callable[[Var], Argument]) -> Argument:
    """Apply `function` to each variable in an argument, looking inside tuples."""
    if type(argument) is Var:
        return function(argument)
    if type(argument) is tuple:
        return tuple([map_variables(item, function) for item in argument])
    return argument


def _supplied(arguments: tuple[Argument, ...], supply: Iterator[Argument]) -> tuple[Argument, ...]:
    """Replace each variable by the next item of `supply`."""
    return tuple(
        [
            next(supply) if type(item) is Var else _supplied(item, supply) if type(item) is tuple else item
            for item in arguments
        ]
    )


def map_blocks(op: Op, function: Callable[[Block], Block]) -> Op:
    """Return the operation with `function` applied to each of its nested blocks."""
    return replace(op, blocks=tuple(map(function, op.blocks))) if op.blocks else op
