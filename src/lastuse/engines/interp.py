"""The reference engine, which interprets the IR directly."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lastuse.engines.linker import Linker, fits
from lastuse.ir.checker import size_bindings
from lastuse.ir.nodes import Argument, Block, Function, Op, Var
from lastuse.ir.ownership import BRANCHES, CALLS, Counting, counting, handed_on, tail_operations
from lastuse.ir.runner import Cursor
from lastuse.ir.sizes import evaluate, is_symbolic
from lastuse.refcount import heap
from lastuse.refcount.calls import DEPTH_STEP, deepen, note_failure
from lastuse.refcount.objects import TailCall, call

MAX_DEPTH = 1 << 17


def load(linker: Linker) -> None:
    """Make the interpreter the entry point of each function."""
    for name, function in linker.program.functions.items():
        linker.codes[name].entry = _Linked(function, linker).enter


class _Linked:
    """A function, with all that can be looked up before it runs."""

    def __init__(self, function: Function, linker: Linker) -> None:
        ops = list(function.body.walk())
        self.function, self.linker = function, linker
        self.numbers = {op: number for number, op in enumerate(ops)}
        self.tails = set(tail_operations(function.body))
        self.given_up = {op: linker.given_up(op, function) for op in ops}
        self.kernels = {op: linker.kernel(op) for op in ops if op.is_kernel}
        self.tests = {op: linker.arms(op) for op in ops if op.name == "match"}
        others = [op for op in ops if not (op.is_kernel or op.blocks or op.name in (*CALLS, "drop"))]
        self.primitives = {op: linker.primitive(op, function) for op in others}
        blocks = [function.body, *(block for op in ops for block in op.blocks)]
        self.handed_on = {block: handed_on(block, function) for block in blocks}
        self.sizes = {block: size_bindings(block.params) for block in blocks}

    def enter(self, args: list[Any], cursor: Cursor, depth: int) -> Any:
        frame = _Frame(self, cursor, depth)
        try:
            frame.bind(self.function.body, args)
            args.clear()
            results = frame.run(self.function.body)
        except BaseException as error:
            note_failure(error, frame.current, depth)
            frame.abandon()
            raise
        return results[0] if len(results) == 1 else results


class _Frame:
    """The state of one call in progress: its place in the function, and its variables."""

    def __init__(self, linked: _Linked, cursor: Cursor, depth: int) -> None:
        self.linked, self.cursor, self.depth = linked, cursor, depth
        self.values: dict[Var, Any] = {}
        self.sizes: dict[str, int] = {}
        self.current: Op | None = None

    def bind(self, block: Block, values: list[Any]) -> None:
        self.values.update(zip(block.params, values, strict=True))
        for name, (var, dim) in self.linked.sizes[block].items():
            self.sizes[name] = self.values[var] if dim is None else self.values[var].size(dim)

    def abandon(self) -> None:
        borrowed = self.linked.function.borrowed
        heap.drop_all([value for var, value in self.values.items() if var not in borrowed])
        self.values.clear()

    def run(self, block: Block) -> tuple[Any, ...]:
        for op in block.ops:
            self.current = op
            if op.name in BRANCHES:
                self._define(op, self.run(self._arm(op)))
            elif op.name in CALLS:
                self._define(op, [self._call(op)])
            else:
                self._execute(op)
        return tuple(self._take(block.results, self.linked.handed_on[block]))

    def _arm(self, op: Op) -> Block:
        value = self._value(op.args[0])
        if op.name == "if":
            return op.blocks[0 if value else 1]
        return next(arm for tests, arm in self.linked.tests[op] if fits(value, tests))

    def _call(self, op: Op) -> Any:
        """A tail call's result is the `TailCall` itself, which each enclosing block passes on."""
        if not self.depth % DEPTH_STEP:
            deepen(self.depth, MAX_DEPTH, self.linked.linker.nesting + 4)
        args = self._take(op.args, self.linked.given_up[op])
        code = args.pop(0) if op.name == "call" else args[0].code
        return (
            TailCall(code, args) if op in self.linked.tails else call(code, args, self.cursor, self.depth + 1)
        )

    def _execute(self, op: Op) -> None:
        if op.is_kernel:
            self.cursor[0] = self.linked.numbers[op]
            result = self.linked.kernels[op](
                *map(self._value, op.args), **{key: self._value(value) for key, value in op.kwargs.items()}
            )
            self._define(op, result if op.unpack else [result])
        elif op.name == "drop":
            for var in self.linked.given_up[op]:
                value = self.values.pop(var)
                if counting(var.type) >= Counting.OBJECT:
                    heap.drop(value)
        elif op.name == "for":
            extent, step = map(self._value, op.args)
            for index in range(0, extent, step):
                self.bind(op.blocks[0], [index, min(step, extent - index)])
                self.run(op.blocks[0])
        elif op.name == "while":
            while self.run(op.blocks[0])[0]:
                self.run(op.blocks[1])
        else:
            primitive, arguments = self.linked.primitives[op]
            self._define(op, [primitive(self._take(arguments, self.linked.given_up[op]))])

    def _define(self, op: Op, values: Iterable[Any]) -> None:
        if op.results:
            self.values.update(zip(op.results, values, strict=True))

    def _take(self, arguments: Iterable[Argument], moved: Iterable[Var]) -> list[Any]:
        values = [self._value(argument) for argument in arguments]
        for var in moved:
            del self.values[var]
        return values

    def _value(self, argument: Argument) -> Any:
        if type(argument) is Var:
            return self.values[argument]
        if type(argument) is tuple:
            return tuple([self._value(item) for item in argument])
        return (
            evaluate(argument, self.sizes) if is_symbolic(argument) else self.linked.linker.constant(argument)
        )
