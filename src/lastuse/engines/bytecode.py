"""Register bytecode: the instructions, the assembler and the disassembler.

A frame is a list of registers, copied from a template that already holds the function's constants.
An instruction reads `sources`, empties the registers in `moved`, and writes `target`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from lastuse.engines.linker import Linker
from lastuse.ir.checker import size_bindings
from lastuse.ir.nodes import Argument, Block, Function, Op, Var
from lastuse.ir.ownership import CALLS, Counting, counting, handed_on, is_owned, tail_operations
from lastuse.ir.printer import Printer
from lastuse.ir.sizes import Size, evaluate, is_symbolic, symbols_of


class Opcode(IntEnum):
    """The operation that an instruction performs."""

    KERNEL = 0  # detail: the function, the instruction's number, and the names of trailing keywords
    PRIMITIVE = 1  # detail: a function of the list of values
    FORGET = 2  # only empties registers
    DROP = 3
    MOVE = 4
    UNPACK = 5  # detail: a register for each item
    JUMP = 6  # `target` is an address, here and in the next two
    UNLESS = 7
    UNLESS_FITS = 8  # detail: the tests of a pattern
    CALL = 9  # detail: the code, or None for that of the first value
    TAIL_CALL = 10
    RETURN = 11


class Instruction(NamedTuple):
    """One step of bytecode: an opcode, its target register and its source registers."""

    opcode: int
    target: int
    sources: tuple[int, ...]
    moved: tuple[int, ...]
    detail: Any


@dataclass
class Bytecode:
    """An assembled function.

    The first registers are the parameters. `owned` are those that hold a count whenever they are set.
    """

    instructions: list[Instruction]
    template: list[Any]
    owned: list[int]
    ops: list[Op | None]


def assemble(function: Function, linker: Linker) -> Bytecode:
    """Translate a function into bytecode."""
    return _Assembler(function, linker).bytecode()


def disassemble(linker: Linker) -> str:
    """Print the bytecode of each function of the linker's program."""
    lines = []
    for name, function in linker.program.functions.items():
        assembler = _Assembler(function, linker)
        bytecode = assembler.bytecode()
        lines.append(f"@{name}: {len(function.body.params)} parameters, {len(bytecode.template)} registers")
        for address, (instruction, op) in enumerate(zip(bytecode.instructions, bytecode.ops, strict=True)):
            lines.append(f"{address:5}  {_instruction_text(instruction, op, assembler.spellings)}")
    return "\n".join(lines)


def _instruction_text(instruction: Instruction, op: Op | None, spellings: dict[int, str]) -> str:
    opcode, target, sources, moved, detail = instruction
    operands = [spellings.get(index, f"r{index}{'!' * (index in moved)}") for index in sources or moved]
    subject = ""
    if op is not None and opcode in (Opcode.KERNEL, Opcode.PRIMITIVE, Opcode.CALL, Opcode.TAIL_CALL):
        named = op.name in ("call", "extern", "construct", "overwrite")
        subject = f"{op.name} {Printer().argument(op.args[0])}" if named else op.name
        subject = getattr(detail, "spelling", subject)
    elif opcode == Opcode.UNLESS_FITS:
        subject = " ".join(kind.name for _, kind in detail)
    if opcode in (Opcode.JUMP, Opcode.UNLESS, Opcode.UNLESS_FITS):
        outcome = f"goto {target}"
    else:
        written = detail if opcode == Opcode.UNPACK else [target] * (target >= 0)
        outcome = "-> " + ", ".join(f"r{index}" for index in written) if written else ""
    return (
        f"{Opcode(opcode).name.lower():12}{'  '.join(filter(None, [subject, ', '.join(operands), outcome]))}"
    )


@dataclass
class _Helper:
    """A step that the assembler adds."""

    spelling: str
    function: Any

    def __call__(self, values: list[Any]) -> Any:
        return self.function(values)


_PACK = _Helper("pack", tuple)
_COUNT = _Helper("count", lambda values: min(values[2], values[1] - values[0]))
_ADVANCE = _Helper("add", lambda values: values[0] + values[1])
_BELOW = _Helper("below", lambda values: values[0] < values[1])
_DIMENSION = _Helper("size", lambda values: values[0].size(values[1]))


class _Assembler:
    """The translator of one IR function into bytecode."""

    def __init__(self, function: Function, linker: Linker) -> None:
        self.function, self.linker = function, linker
        self.spellings: dict[int, str] = {}
        self._code = Bytecode([], [], [], [])
        self._registers: dict[Any, int] = {}
        self._numbers = {op: number for number, op in enumerate(function.body.walk())}
        self._tails = set(tail_operations(function.body))
        self._packed: list[int] = []
        self._op_now: Op | None = None

    def bytecode(self) -> Bytecode:
        self._sources(self.function.body.params)
        self._tail(self.function.body)
        for key, index in self._registers.items():
            if (
                isinstance(key, Var)
                and is_owned(key, self.function)
                and counting(key.type) >= Counting.OBJECT
            ):
                self._code.owned.append(index)
        return self._code

    def _emit(
        self,
        opcode: Opcode,
        target: int = -1,
        arguments: Iterable[Argument] = (),
        moved: Iterable[Var] = (),
        detail: Any = None,
    ) -> int:
        outer, self._packed = self._packed, []
        sources = self._sources(arguments)
        emptied = (*self._sources(moved), *self._packed)
        self._packed = outer
        self._code.instructions.append(Instruction(int(opcode), target, sources, emptied, detail))
        self._code.ops.append(self._op_now)
        return len(self._code.instructions) - 1

    def _land(self, jumps: Iterable[int]) -> None:
        """Make the jumps at these addresses lead to the next instruction."""
        instructions = self._code.instructions
        for address in jumps:
            instructions[address] = instructions[address]._replace(target=len(instructions))

    def _register(self, key: Any, initial: Any = None) -> int:
        if key not in self._registers:
            self._registers[key] = len(self._code.template)
            self._code.template.append(initial)
        return self._registers[key]

    def _sources(self, arguments: Iterable[Argument]) -> tuple[int, ...]:
        return tuple([self._source(argument) for argument in arguments])

    def _source(self, argument: Argument) -> int:
        if isinstance(argument, Var | _Temporary):
            return self._register(argument)
        if is_symbolic(argument):
            return self._size(argument)
        if isinstance(argument, tuple) and not _is_constant(argument):
            packed = self._register(object())
            self._emit(Opcode.PRIMITIVE, packed, argument, detail=_PACK)
            self._packed.append(packed)
            return packed
        spelling = Printer().argument(argument)
        index = self._register(spelling, self._constant(argument))
        self.spellings[index] = spelling
        return index

    def _constant(self, argument: Argument) -> Any:
        return (
            tuple(map(self._constant, argument))
            if isinstance(argument, tuple)
            else self.linker.constant(argument)
        )

    def _size(self, size: Size) -> int:
        names = sorted(symbols_of(size))
        helper = _Helper(str(size), lambda values: evaluate(size, dict(zip(names, values, strict=True))))
        target = self._register(object())
        self._emit(Opcode.PRIMITIVE, target, map(_Temporary, names), detail=helper)
        return target

    def _ops(self, block: Block) -> None:
        for name, (var, dim) in size_bindings(block.params).items():
            if dim is None:
                self._emit(Opcode.MOVE, self._register(_Temporary(name)), [var])
            else:
                self._emit(Opcode.PRIMITIVE, self._register(_Temporary(name)), [var, dim], detail=_DIMENSION)
        for op in block.ops:
            self._op_now = op
            self._op(op)

    def _tail(self, block: Block) -> None:
        self._ops(block)
        if not block.ops or block.ops[-1] not in self._tails:
            result = block.results[0] if len(block.results) == 1 else block.results
            self._emit(Opcode.RETURN, -1, [result], handed_on(block, self.function))

    def _op(self, op: Op) -> None:
        moved = self.linker.given_up(op, self.function)
        if op.is_kernel:
            self._kernel(op)
        elif op.blocks:
            {"for": self._for, "while": self._while}.get(op.name, self._branch)(op)
        elif op.name == "drop":
            counted = [var for var in moved if counting(var.type) >= Counting.OBJECT]
            self._emit(Opcode.DROP if counted else Opcode.FORGET, -1, counted, moved)
        elif op.name in CALLS:
            code, args = (
                (self.linker.constant(op.args[0]), op.args[1:]) if op.name == "call" else (None, op.args)
            )
            if op in self._tails:
                self._emit(Opcode.TAIL_CALL, -1, args, moved, code)
            else:
                self._emit(Opcode.CALL, self._register(op.result), args, moved, code)
        else:
            primitive, args = self.linker.primitive(op, self.function)
            self._emit(
                Opcode.PRIMITIVE, self._register(op.result) if op.results else -1, args, moved, primitive
            )

    def _kernel(self, op: Op) -> None:
        result = (
            Var("results", op.results[0].type) if op.results and op.unpack else next(iter(op.results), None)
        )
        detail = (self.linker.kernel(op), self._numbers[op], tuple(op.kwargs))
        target = -1 if result is None else self._register(result)
        self._emit(Opcode.KERNEL, target, (*op.args, *op.kwargs.values()), detail=detail)
        if result is not None and op.unpack:
            self._emit(Opcode.UNPACK, -1, [result], [result], self._sources(op.results))

    def _for(self, op: Op) -> None:
        index, count = op.blocks[0].params
        more = _Temporary(op)
        self._emit(Opcode.MOVE, self._register(index), [0])
        start = len(self._code.instructions)
        self._emit(Opcode.PRIMITIVE, self._register(more), [index, op.args[0]], detail=_BELOW)
        done = self._emit(Opcode.UNLESS, -1, [more])
        self._emit(Opcode.PRIMITIVE, self._register(count), [index, *op.args], detail=_COUNT)
        self._ops(op.blocks[0])
        self._emit(Opcode.PRIMITIVE, self._register(index), [index, op.args[1]], detail=_ADVANCE)
        self._emit(Opcode.JUMP, start)
        self._land([done])

    def _while(self, op: Op) -> None:
        test, body = op.blocks
        start = len(self._code.instructions)
        self._ops(test)
        done = self._emit(Opcode.UNLESS, -1, test.results, handed_on(test, self.function))
        self._ops(body)
        self._emit(Opcode.JUMP, start)
        self._land([done])

    def _branch(self, op: Op) -> None:
        arms = self.linker.arms(op) if op.name == "match" else [((), arm) for arm in op.blocks]
        ends = []
        for tests, arm in arms:
            self._op_now = op
            is_last = arm is op.blocks[-1]
            opcode = Opcode.UNLESS if op.name == "if" else Opcode.UNLESS_FITS
            misses = [] if is_last else [self._emit(opcode, -1, op.args[:1], detail=tests)]
            if op in self._tails:
                self._tail(arm)
            else:
                self._arm(op, arm)
                if not is_last:
                    ends.append(self._emit(Opcode.JUMP))
            self._land(misses)
        self._land(ends)

    def _arm(self, op: Op, arm: Block) -> None:
        self._ops(arm)
        moved = handed_on(arm, self.function)
        if len(op.results) == 1:
            self._emit(Opcode.MOVE, self._register(op.result), arm.results, moved)
        elif op.results:
            self._emit(Opcode.UNPACK, -1, [arm.results], moved, self._sources(op.results))


@dataclass(frozen=True)
class _Temporary:
    """The name of a register that is no variable's: a symbol's, or a loop's own."""

    key: object


def _is_constant(argument: Argument) -> bool:
    if isinstance(argument, tuple):
        return all(map(_is_constant, argument))
    return not isinstance(argument, Var) and not is_symbolic(argument)
