"""The engine that generates Python: one line a kernel, and `del` for each drop."""

from __future__ import annotations

from typing import Any

from lastuse.engines import Runner
from lastuse.ir.checker import size_bindings
from lastuse.ir.nodes import Argument, Block, Name, Op, Program, Var
from lastuse.ir.sizes import is_symbolic, size_text
from lastuse.ops.resolve import constant, kernel


def build(program: Program) -> Runner:
    writer = _Writer(program.main.body)
    exec(compile("\n".join(writer.lines), "<lastuse program>", "exec"), writer.namespace)
    runner: Runner = writer.namespace.pop("_run")
    return runner


class _Writer:
    """Constants go through the namespace, so no text from the model reaches the source."""

    def __init__(self, body: Block) -> None:
        self.namespace: dict[str, Any] = {}
        self.lines = ["def _run(_inputs, _cursor):"]
        self._names: dict[Var, str] = {}
        self._numbers = {op: number for number, op in enumerate(body.walk())}
        self.lines += [f" [{self._list(body.params)}] = _inputs", " _inputs.clear()"]
        self._block(body, " ")
        self.lines.append(f" return ({self._list(body.results)})")

    def _block(self, block: Block, indent: str) -> None:
        for name, (var, dim) in size_bindings(block.params).items():
            self.lines.append(f"{indent}{name} = {self._text(var)}{'' if dim is None else f'.size({dim})'}")
        for op in block.ops:
            self._op(op, indent)

    def _op(self, op: Op, indent: str) -> None:
        if op.name == "drop":
            self.lines.append(f"{indent}del {self._list(op.args)}")
        elif op.name == "for":
            extent, step = map(self._text, op.args)
            index, count = map(self._text, op.blocks[0].params)
            self.lines.append(f"{indent}for {index} in range(0, {extent}, {step}):")
            self.lines.append(f"{indent} {count} = min({step}, {extent} - {index})")
            self._block(op.blocks[0], indent + " ")
        elif op.name == "if":
            for head, arm in zip((f"if {self._text(op.args[0])}:", "else:"), op.blocks, strict=True):
                self.lines.append(indent + head)
                self._block(arm, indent + " ")
                self.lines.append(f"{indent} [{self._list(op.results)}] = [{self._list(arm.results)}]")
                moved = [var for var in dict.fromkeys(arm.returned) if var not in arm.free]
                self.lines += [f"{indent} del {self._list(tuple(moved))}"] if moved else []
        else:
            keywords = "".join(f"{key}={self._text(value)}, " for key, value in op.kwargs.items())
            call = f"{self._constant(kernel(op.name))}({self._list(op.args)}{keywords})"
            if op.results:
                call = f"{self._list(op.results) if op.unpack else self._text(op.result)} = {call}"
            self.lines.append(f"{indent}_cursor[0] = {self._numbers[op]}; {call}")

    def _list(self, arguments: tuple[Argument, ...]) -> str:
        return "".join(f"{self._text(argument)}, " for argument in arguments)

    def _text(self, argument: Argument) -> str:
        if isinstance(argument, Var):
            return self._names.setdefault(argument, f"_v{len(self._names)}")
        if isinstance(argument, tuple):
            return f"({self._list(argument)})"
        if is_symbolic(argument):
            return f"({size_text(argument)})"
        if argument is None or type(argument) in (bool, int):
            return repr(argument)
        return self._constant(constant(argument) if isinstance(argument, Name) else argument)

    def _constant(self, value: Any) -> str:
        name = f"_c{len(self.namespace)}"
        self.namespace[name] = value
        return name
