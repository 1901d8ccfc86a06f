"""The engine that generates Python: one line a kernel, `del` for each drop, and a loop for a self-call."""

from __future__ import annotations

import keyword
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lastuse.engines.linker import Linker, Path
from lastuse.engines.python_source import SourceLine, compile_lines
from lastuse.ir.checker import size_bindings
from lastuse.ir.nodes import Argument, Block, Function, Op, Var
from lastuse.ir.ownership import CALLS, Counting, counting, handed_on, is_owned, tail_operations
from lastuse.ir.sizes import is_symbolic, size_text
from lastuse.passes.counting.overwrite import plain_call
from lastuse.refcount import heap
from lastuse.refcount.calls import DEPTH_STEP, MAX_DEPTH, deepen, note_failure
from lastuse.refcount.objects import TailCall
from lastuse.refcount.tensors import MIN_TO_OVERWRITE

_RUNTIME = {
    **{f"_{item.__name__}": item for item in (heap.dup, heap.drop_all, heap.construct, heap.recycle, deepen)},
    **{f"_{item.__name__}": item for item in (TailCall, type, range, locals, BaseException)},
}
_SIGNS = "add + sub - mul * truediv / floordiv // eq == ne != lt < le <= gt > ge >="
_OPERATORS = {f"py.{name}": sign for name, sign in zip(*[iter(_SIGNS.split())] * 2, strict=True)}


def load(linker: Linker) -> None:
    """Generate and compile Python for each function, and make that its entry point."""
    for name, function in linker.program.functions.items():
        writer = _Writer(function, linker)
        exec(compile_lines(writer.lines), writer.namespace)
        linker.codes[name].entry = writer.namespace.pop("_run")


def source_text(linker: Linker) -> str:
    """Return the generated code, for reading."""
    parts = []
    for name, function in linker.program.functions.items():
        lines = _Writer(function, linker).lines
        parts.append("\n".join([f"# @{name}", *("    " * line.indent + line.text for line in lines)]))
    return "\n\n".join(parts)


class _Writer:
    """The generator of a program's Python source.

    Constants go through the namespace, so no text from the model reaches the source.
    """

    def __init__(self, function: Function, linker: Linker) -> None:
        self.function, self.linker = function, linker
        self.namespace: dict[str, Any] = dict(_RUNTIME)
        self.lines: list[SourceLine] = []
        self._names: dict[Var, str] = {}
        self._constants: dict[int, str] = {}
        self._numbers = {op: number for number, op in enumerate(function.body.walk())}
        self._tails = set(tail_operations(function.body))
        self._op_now: Op | None = None
        self._function()

    def _function(self) -> None:
        body = self.function.body
        loops = any(map(self._is_loop, self._tails))
        self._write(0, "def _run(_inputs, _cursor, _depth):")
        self._write(1, "try:")
        self._write(2, f"[{self._list(body.params)}] = _inputs; _inputs.clear()")
        self._op_now = next((op for op in self._numbers if op.name in CALLS and op not in self._tails), None)
        if self._op_now is not None:
            self._write(2, f"if not _depth % {DEPTH_STEP}: _deepen(_depth, {MAX_DEPTH}, 1)")
        if loops:
            self._write(2, "while True:")
        self._tail(body, 2 + loops)
        self._write(1, "except _BaseException as _error:")
        self._write(2, "_unwind(_error, _locals(), _depth); raise")
        owned = [name for var, name in self._names.items() if self._counting(var) >= Counting.OBJECT]
        self.namespace["_unwind"] = _Unwinder(owned, [line.op for line in self.lines])

    def _write(self, indent: int, *statements: str) -> None:
        self.lines.append(SourceLine(indent, "; ".join(filter(None, statements)) or "pass", self._op_now))

    def _ops(self, block: Block, indent: int) -> None:
        for name, (var, dim) in size_bindings(block.params).items():
            self._write(indent, f"{name} = {self._text(var)}{'' if dim is None else f'.size({dim})'}")
        for op in block.ops:
            self._op_now = op
            writer = self._kernel if op.is_kernel else getattr(self, f"_write_{op.name}", self._primitive)
            writer(op, indent)

    def _tail(self, block: Block, indent: int) -> None:
        self._ops(block, indent)
        if not block.ops or block.ops[-1] not in self._tails:
            results = block.results
            self._write(indent, f"return {self._text(results[0] if len(results) == 1 else results)}")

    def _kernel(self, op: Op, indent: int) -> None:
        names = f"[{self._list(op.results)}]" if op.unpack else "".join(map(self._text, op.results))
        target = f"{names} = " if op.results else ""
        if op.name in _OPERATORS and len(op.args) == 2 and not (op.kwargs or self.linker.is_flat):
            self._write(indent, target + f" {_OPERATORS[op.name]} ".join(map(self._text, op.args)))
        else:
            self._write(indent, f"_cursor[0] = {self._numbers[op]}", target + self._kernel_call(op))

    def _kernel_call(self, op: Op) -> str:
        keywords = "".join(f"{_keyword(key, self._text(value))}, " for key, value in op.kwargs.items())
        return f"{self._constant(self.linker.kernel(op))}({self._list(op.args)}{keywords})"

    def _write_drop(self, op: Op, indent: int) -> None:
        """A variable is emptied before the runtime is called, so that an interrupt cannot drop it twice."""
        dropped = self.linker.given_up(op, self.function)
        for var in dropped:
            name = self._text(var)
            general = f"_drop_all(({name}, {name} := None))"
            if counting(var.type) is Counting.OBJECT:
                self._write(indent, f"if {name}.count > 1: {name}.count -= 1; {name} = None")
                self._write(indent, f"else: {general}")
            elif counting(var.type) is Counting.INSPECT:
                self._write(indent, general)
        forgotten = [var for var in dropped if counting(var.type) is Counting.FORGET]
        if forgotten:
            self._write(indent, self._delete(forgotten))

    def _write_recycle(self, op: Op, indent: int) -> None:
        cell = self._text(op.args[0])
        self._write(indent, f"{self._text(op.result)} = _recycle(({cell}, {cell} := None)[0])")

    def _write_for(self, op: Op, indent: int) -> None:
        extent, step = map(self._text, op.args)
        index, count = map(self._text, op.blocks[0].params)
        self._write(indent, f"for {index} in _range(0, {extent}, {step}):")
        self._write(indent + 1, f"{count} = min({step}, {extent} - {index})")
        self._ops(op.blocks[0], indent + 1)

    def _write_while(self, op: Op, indent: int) -> None:
        test, body = op.blocks
        self._write(indent, "while True:")
        self._ops(test, indent + 1)
        stop = f"_stop = not {self._text(test.results[0])}"
        self._write(indent + 1, stop, self._delete(handed_on(test, self.function)))
        self._write(indent + 1, "if _stop: break")
        self._ops(body, indent + 1)

    def _write_if(self, op: Op, indent: int) -> None:
        self._branch(op, [f"if {self._text(op.args[0])}:", "else:"], indent, indent + 1)

    def _write_match(self, op: Op, indent: int) -> None:
        """Emit Python's `match`, whose cases do not nest as a chain of `elif` does."""
        value = self._text(op.args[0])
        guards = [
            " and ".join(
                f"{value}{_path(path)}.constructor is {self._constant(kind)}" for path, kind in tests
            )
            for tests, _ in self.linker.arms(op)
        ]
        self._write(indent, "match None:")
        self._branch(op, [f"case _ if {guard or True}:" for guard in guards], indent + 1, indent + 2)

    def _branch(self, op: Op, heads: Sequence[str], outer: int, inner: int) -> None:
        for head, arm in zip(heads, op.blocks, strict=True):
            self._op_now = op
            self._write(outer, head)
            if op in self._tails:
                self._tail(arm, inner)
            else:
                self._ops(arm, inner)
                moved = self._delete(handed_on(arm, self.function))
                self._write(inner, self._assign(op.results, arm.results), moved)

    def _write_call(self, op: Op, indent: int) -> None:
        moved = self.linker.given_up(op, self.function)
        if self._is_loop(op):
            params = self.function.body.params
            self._write(indent, self._assign(params, op.args[1:]), self._delete(set(moved) - set(params)))
            return
        code = self._text(op.args[0]) + (".code" if op.name == "apply" else "")
        arguments = f"[{self._list(op.args if op.name == 'apply' else op.args[1:])}]"
        if op in self._tails:
            self._write(indent, f"return _TailCall({code}, {arguments})")
            return
        result = self._text(op.result)
        self._write(indent, f"_code = {code}; _inputs = {arguments}", self._delete(moved))
        self._write(indent, f"{result} = _code.entry(_inputs, _cursor, _depth + 1)")
        resume = f"{result} = {result}.code.entry({result}.args, _cursor, _depth + 1)"
        self._write(indent, f"while _type({result}) is _TailCall: {resume}")

    _write_apply = _write_call

    def _is_loop(self, op: Op) -> bool:
        return op in self._tails and op.name == "call" and op.args[0].name == self.function.name

    def _write_overwrite(self, op: Op, indent: int) -> None:
        target = self._text(op.args[1])
        self._write(indent, f"if {target}.numel() < {MIN_TO_OVERWRITE}:")
        self._define(op, self._kernel_call(plain_call(op)), indent + 1)
        self._write(indent, "else:")
        self._primitive(op, indent + 1)

    def _write_construct(self, op: Op, indent: int) -> None:
        if len(op.args) == 1:
            self._share(op.result, f"{self._text(op.args[0])}.only", indent)
        else:
            parts = (op.args[0], op.args[1:], op.kwargs.get("reuse"))
            self._define(op, f"_construct({self._list(parts)})", indent)

    def _write_tuple(self, op: Op, indent: int) -> None:
        self._define(op, self._text(op.args), indent)

    def _write_move(self, op: Op, indent: int) -> None:
        self._define(op, self._text(op.args[0]), indent)

    def _write_dup(self, op: Op, indent: int) -> None:
        self._share(op.result, self._text(op.args[0]), indent)

    def _write_field(self, op: Op, indent: int) -> None:
        self._share(op.result, self._text(op.args[0]) + _path(((op.name == "field", op.args[1]),)), indent)

    _write_project = _write_field

    def _share(self, result: Var, value: str, indent: int) -> None:
        name, kind = self._text(result), self._counting(result)
        value = f"_dup({value})" if kind is Counting.INSPECT else value
        self._write(indent, f"{name} = {value}", f"{name}.count += 1" if kind is Counting.OBJECT else "")

    def _define(self, op: Op, value: str, indent: int) -> None:
        self._write(
            indent,
            f"{self._text(op.result)} = {value}",
            self._delete(self.linker.given_up(op, self.function)),
        )

    def _primitive(self, op: Op, indent: int) -> None:
        primitive, arguments = self.linker.primitive(op, self.function)
        target = f"{self._text(op.result)} = " if op.results else ""
        moved = self._delete(self.linker.given_up(op, self.function))
        call = f"{target}{self._constant(primitive)}(_inputs)"
        self._write(indent, f"_inputs = [{self._list(arguments)}]", moved, call, "del _inputs")

    def _counting(self, var: Var) -> Counting:
        return counting(var.type) if is_owned(var, self.function) else Counting.NOTHING

    def _assign(self, targets: Sequence[Var], values: Sequence[Argument]) -> str:
        return f"{self._list(targets)} = {self._list(values)}" if targets else ""

    def _delete(self, variables: Iterable[Var]) -> str:
        names = sorted(map(self._text, variables))
        return f"del {', '.join(names)}" if names else ""

    def _list(self, arguments: Iterable[Argument]) -> str:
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
        return self._constant(self.linker.constant(argument))

    def _constant(self, value: Any) -> str:
        name = self._constants.setdefault(id(value), f"_c{len(self._constants)}")
        self.namespace[name] = value
        return name


@dataclass
class _Unwinder:
    """The handler that releases a generated function's references when it raises.

    Between any two operations, each of the `owned` variables that is set holds one reference.
    """

    owned: list[str]
    ops_by_line: list[Op | None]

    def __call__(self, error: BaseException, variables: dict[str, Any], depth: int) -> None:
        assert error.__traceback__ is not None
        note_failure(error, self.ops_by_line[error.__traceback__.tb_lineno - 1], depth)
        values = [variables.get(name) for name in self.owned]
        variables.clear()
        heap.drop_all(values)


def _path(path: Path) -> str:
    return "".join(f"{'.fields' if into_cell else ''}[{position}]" for into_cell, position in path)


def _keyword(key: str, value: str) -> str:
    return (
        f"{key}={value}" if key.isidentifier() and not keyword.iskeyword(key) else f"**{{{key!r}: {value}}}"
    )
