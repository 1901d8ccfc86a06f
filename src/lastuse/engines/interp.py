"""The reference engine: walks the IR and does what each operation says."""

from __future__ import annotations

from typing import Any

from lastuse.engines import Cursor, Runner
from lastuse.ir.checker import size_bindings
from lastuse.ir.nodes import Argument, Block, Name, Op, Program, Var
from lastuse.ir.sizes import evaluate, is_symbolic
from lastuse.ops.resolve import constant, kernel


def build(program: Program) -> Runner:
    body = program.main.body
    numbers = {op: number for number, op in enumerate(body.walk())}

    def run(inputs: list[Any], cursor: Cursor) -> tuple[Any, ...]:
        frame = _Frame(numbers, cursor)
        try:
            frame.bind(body, inputs)
            inputs.clear()
            return frame.run(body)
        finally:
            frame.values.clear()

    return run


class _Frame:
    def __init__(self, numbers: dict[Op, int], cursor: Cursor) -> None:
        self.numbers, self.cursor = numbers, cursor
        self.values: dict[Var, Any] = {}
        self.sizes: dict[str, int] = {}

    def bind(self, block: Block, values: list[Any]) -> None:
        self.values.update(zip(block.params, values, strict=True))
        for name, (var, dim) in size_bindings(block.params).items():
            self.sizes[name] = self.values[var] if dim is None else self.values[var].size(dim)

    def run(self, block: Block) -> tuple[Any, ...]:
        for op in block.ops:
            self._execute(op)
        results = tuple(map(self._value, block.results))
        for op in block.ops:
            for var in op.results:
                self.values.pop(var, None)
        return results

    def _execute(self, op: Op) -> None:
        if op.name == "drop":
            for var in op.args:
                del self.values[var]
        elif op.name == "for":
            extent, step = map(self._value, op.args)
            for index in range(0, extent, step):
                self.bind(op.blocks[0], [index, min(step, extent - index)])
                self.run(op.blocks[0])
        elif op.name == "if":
            arm = op.blocks[0 if self._value(op.args[0]) else 1]
            self.values.update(zip(op.results, self.run(arm), strict=True))
        else:
            self.cursor[0] = self.numbers[op]
            result = kernel(op.name)(
                *map(self._value, op.args), **{key: self._value(value) for key, value in op.kwargs.items()}
            )
            if op.results:
                self.values.update(zip(op.results, result if op.unpack else [result], strict=True))

    def _value(self, argument: Argument) -> Any:
        if isinstance(argument, Var):
            return self.values[argument]
        if isinstance(argument, tuple):
            return [self._value(item) for item in argument]
        if isinstance(argument, Name):
            return constant(argument)
        return evaluate(argument, self.sizes) if is_symbolic(argument) else argument
