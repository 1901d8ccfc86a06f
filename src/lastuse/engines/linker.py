"""The linker, which resolves each name and operation of a program to what runs it, for all engines."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeAlias

from lastuse.engines.bindings import program_kernel
from lastuse.errors import ProgramError
from lastuse.ir.in_place import IN_PLACE
from lastuse.ir.nodes import Argument, Block, Function, Global, Name, Op, Pattern, Program, Var
from lastuse.ir.ownership import given_up
from lastuse.ops.resolve import constant, kernel
from lastuse.passes.counting.overwrite import plain_call
from lastuse.refcount import heap
from lastuse.refcount.boundary import Boundary
from lastuse.refcount.cycles import COLLECTOR
from lastuse.refcount.meter import TensorMeter
from lastuse.refcount.objects import Code, Constructor, Weak, constructor
from lastuse.refcount.tensors import check_annotation, overwriter, tensors_in

# Takes a list of values, to which it may be left the only reference.
Primitive: TypeAlias = Callable[[list[Any]], Any]

# The way to a part of a value: for each step, whether it is into a cell (or else a tuple), and the position.
Path: TypeAlias = tuple[tuple[bool, int], ...]

# The constructors that parts of a value must have to fit a pattern, from the outside in.
Tests: TypeAlias = tuple[tuple[Path, Constructor], ...]


def fits(value: Any, tests: Tests) -> bool:
    """Return whether a value matches the pattern that these tests stand for."""
    for path, kind in tests:
        part = value
        for into_cell, position in path:
            part = part.fields[position] if into_cell else part[position]
        if part.constructor is not kind:
            return False
    return True


def _nesting(block: Block) -> int:
    return 1 + max((_nesting(inner) for op in block.ops for inner in op.blocks), default=0)


def _expect(values: list[Any]) -> None:
    named: dict[str, int] = {}
    for start in range(0, len(values), 3):
        check_annotation(values[start], values[start + 1], values[start + 2], named)


def _write_suspect(values: list[Any]) -> tuple[()]:
    heap.SUSPECTS[values[0]] = None
    return heap.write(values[0], values.pop())


def _write_and_collect(values: list[Any]) -> tuple[()]:
    _write_suspect(values)
    COLLECTOR.note_write()
    return ()


_PRIMITIVES: dict[str, Primitive] = {
    "tuple": tuple,
    "move": lambda values: values[0],
    "dup": lambda values: heap.dup(values[0]),
    "recycle": lambda values: heap.recycle(values[0]),
    "closure": lambda values: heap.close(values[0], tuple(values[1:])),
    "member": lambda values: heap.member(values[0], values[1]),
    "field": lambda values: heap.dup(values[0].fields[values[1]]),
    "project": lambda values: heap.dup(values[0][values[1]]),
    "ref_read": lambda values: heap.dup(values[0].fields[0]),
    "ref_write": lambda values: heap.write(values[0], values[1]),
    "weak": lambda values: Weak(values[0]),
    "upgrade": lambda values: heap.upgrade(values[0]),
    "expect": _expect,
    "poll": lambda values: COLLECTOR.note_bytes(sum(tensor.nbytes for tensor in tensors_in(values))),
}
_BORROWING: dict[str, Primitive] = {
    "field": lambda values: values[0].fields[values[1]],
    "project": lambda values: values[0][values[1]],
}


@dataclass
class Linker:
    """The map from a program's names and operations to what runs them.

    A `meter` counts the tensors that kernels make. Without `collects`, cycles are left alone.
    """

    program: Program
    meter: TensorMeter | None = None
    collects: bool = True
    is_flat: bool = False  # it is run as a model: outside the heap, and by the operators themselves
    codes: dict[str, Code] = field(init=False)

    def __post_init__(self) -> None:
        self.codes = {name: Code() for name in self.program.functions}

    @cached_property
    def nesting(self) -> int:
        """The depth of the program's most deeply nested block."""
        return max(_nesting(function.body) for function in self.program.functions.values())

    @cached_property
    def boundary(self) -> Boundary:
        """The converter between Python's values and the program's."""
        return Boundary(self.program.types)

    def constant(self, argument: Argument) -> Any:
        """Return the run-time value of a constant argument, such as a function's code or a dtype."""
        if isinstance(argument, Global):
            return self.codes[argument.name]
        if isinstance(argument, Pattern):
            return self.constructor(argument.name)
        return constant(argument) if isinstance(argument, Name) else argument

    def constructor(self, name: str) -> Constructor:
        """Return the run-time constructor with this name."""
        return constructor(self.boundary.owners[name], name)

    def arms(self, match: Op) -> list[tuple[Tests, Block]]:
        """Return each arm of a match with its tests. A match is exhaustive, so the last has none."""
        tests = [tuple(self._tests(pattern, ())) for pattern in match.args[1:-1]]
        return list(zip([*tests, ()], match.blocks, strict=True))

    def _tests(self, pattern: Pattern, path: Path) -> Iterator[tuple[Path, Constructor]]:
        if pattern.name in self.boundary.owners and len(self.boundary.owners[pattern.name].constructors) > 1:
            yield path, self.constructor(pattern.name)
        for position, item in enumerate(pattern.items):
            yield from self._tests(item, (*path, (bool(pattern.name), position)))

    def given_up(self, op: Op, function: Function) -> list[Var]:
        """Return the variables that `op` consumes, which the engine must clear."""
        return given_up(op, function, self.program.functions)

    def kernel(self, op: Op) -> Callable[..., Any]:
        """Return the callable that runs a kernel call."""
        return self._watched(kernel(op.name) if self.is_flat else program_kernel(op))

    def primitive(self, op: Op, function: Function) -> tuple[Primitive, tuple[Argument, ...]]:
        """Return the function and the arguments that run a structural operation.

        Calls, drops and operations with blocks are not covered: each engine runs those itself.
        """
        if op.name == "construct":
            kind = self.constructor(op.args[0].name)
            arguments = (op.kwargs.get("reuse"), *op.args[1:])
            return lambda values: heap.construct(kind, tuple(values[1:]), values[0]), arguments
        if op.name == "extern":
            return self._extern(op.args[0].name), op.args[1:]
        if op.name == "overwrite":
            return self._overwrite(op), op.args[1:]
        if op.name == "ref":
            return lambda values: heap.new_ref(values[0], op.source), op.args
        if op.kwargs.get("cyclic"):
            return _write_and_collect if self.collects else _write_suspect, op.args
        if op.name == "poll" and not self.collects:
            return len, ()
        borrows = op.name in _BORROWING and op.result in function.borrowed
        return (_BORROWING if borrows else _PRIMITIVES)[op.name], op.args

    def _extern(self, name: str) -> Primitive:
        if name not in self.program.supplied:
            raise ProgramError(f"nothing was supplied for the extern @{name}; pass externs={{{name!r}: ...}}")
        function = self._watched(self.program.supplied[name])
        return self.boundary.extern(f"@{name}", function, self.program.externs[name])

    def _overwrite(self, op: Op) -> Primitive:
        name = op.args[0]
        if name not in IN_PLACE or any(isinstance(value, Var | tuple) for value in op.kwargs.values()):
            raise ProgramError(f"{op.source}: {name} cannot be run in place")
        keywords = {key: self.constant(value) for key, value in op.kwargs.items() if key != "swapped"}
        plain, in_place = self.kernel(plain_call(op)), kernel(IN_PLACE[name].kernel)
        if keywords:
            plain, in_place = partial(plain, **keywords), partial(in_place, **keywords)
        keeps_integers = IN_PLACE[name].keeps_integers and not keywords
        return overwriter(plain, in_place, keeps_integers, swapped="swapped" in op.kwargs)

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.meter is None else self.meter.watching(function)
