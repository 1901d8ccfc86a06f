"""The printer, which gives programs, operations and types their text form."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from lastuse.ir.nodes import Argument, Block, Function, Global, Name, Op, Pattern, Program, Var
from lastuse.ir.sizes import Size, is_symbolic, size_text
from lastuse.ir.types import DataType, FunctionType, NamedType, SizeType, TensorType, TupleType, Type
from lastuse.support.recursion import room_for_nesting

# The first word of a printed program. It tells `lastuse.parse` that no types are left to infer.
HEADER = "lowered"


def program_text(program: Program) -> str:
    """Print a program with its declarations, in the form that `parse_program` reads."""
    declarations = [HEADER, *map(_declaration_text, program.types.values())]
    declarations += [f"extern @{name}{type_text(type_)[2:]}" for name, type_ in program.externs.items()]
    return "\n\n".join(["\n".join(declarations), *map(function_text, program.functions.values())])


def function_text(function: Function) -> str:
    """Print one function."""
    printer = Printer(function.borrowed)
    params = ", ".join(map(printer.binding, function.body.params))
    with room_for_nesting():
        return "\n".join([f"def @{function.name}({params}) {{", *printer.block(function.body, "  "), "}"])


def op_text(op: Op) -> str:
    """Print the first line of an operation, for a message."""
    return next(Printer().op(op, "")).rstrip(";{ ")


def type_text(type_: Type) -> str:
    """Print a type. Contiguous strides and the CPU are left out."""
    if isinstance(type_, TensorType):
        parts = [_group(list(map(_size_text, type_.shape))), type_.dtype]
        if not type_.is_contiguous:
            parts.append(f"strides={_group(list(map(_size_text, type_.strides)))}")
        if type_.device != "cpu":
            parts.append(f"device={json.dumps(type_.device)}")
        return f"Tensor[{', '.join(parts)}]"
    if isinstance(type_, SizeType):
        return f"Size[{_size_text(type_.size)}]"
    if isinstance(type_, NamedType) and type_.args:
        return f"{type_.name}[{', '.join(map(type_text, type_.args))}]"
    if isinstance(type_, TupleType):
        return _group(list(map(type_text, type_.items)))
    if isinstance(type_, FunctionType):
        return f"fn({', '.join(map(type_text, type_.params))}) -> {type_text(type_.result)}"
    return type_.name


def pattern_text(pattern: Pattern) -> str:
    """Print a pattern of a `match` or a `construct`."""
    items = list(map(pattern_text, pattern.items))
    return _applied(pattern.name, items) if pattern.name else _group(items)


def _declaration_text(type_: DataType) -> str:
    params = f"[{', '.join(type_.params)}]" if type_.params else ""
    cases = [_applied(name, list(map(type_text, fields))) for name, fields in type_.constructors]
    return f"type {type_.name}{params} {{ {', '.join(cases)} }}"


def _size_text(size: Size) -> str:
    """In the language `/` rounds integers down, and `//` starts a comment."""
    return size_text(size).replace("//", "/")


def _applied(name: str, items: list[str]) -> str:
    return f"{name}({', '.join(items)})" if items else name


def _group(items: list[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


class Printer:
    """A printer of operations that gives each variable one unique name."""

    def __init__(self, borrowed: frozenset[Var] = frozenset()) -> None:
        self._borrowed = borrowed
        self._names: dict[Var, str] = {}
        self._counts: dict[str, int] = {}

    def name(self, var: Var) -> str:
        """Return the variable's printed name, with a numeric suffix if another has its name."""
        if var not in self._names:
            stem = re.sub(r"[^A-Za-z0-9_]", "_", var.name) or "v"
            name = stem
            while name in self._counts:
                self._counts[stem] += 1
                name = f"{stem}_{self._counts[stem]}"
            self._counts[name] = 0
            self._names[var] = f"%{name}"
        return self._names[var]

    def binding(self, var: Var) -> str:
        """Print the definition of a variable, with its type."""
        return f"{'borrowed ' if var in self._borrowed else ''}{self.name(var)}: {type_text(var.type)}"

    def argument(self, value: Argument) -> str:
        """Print an argument: a variable, a constant, a size or a list of them."""
        if isinstance(value, Var):
            return self.name(value)
        if isinstance(value, tuple):
            return f"[{', '.join(map(self.argument, value))}]"
        if isinstance(value, Name):
            return value.text
        if isinstance(value, Global):
            return f"@{value.name}"
        if isinstance(value, Pattern):
            return pattern_text(value)
        if isinstance(value, complex):
            return f"complex({value.real!r}, {value.imag!r})"
        if is_symbolic(value):
            return f"${{{_size_text(value)}}}"
        if value is None or isinstance(value, bool):
            return str(value).lower()
        return json.dumps(value) if isinstance(value, str) else repr(value)

    def block(self, block: Block, indent: str) -> Iterator[str]:
        """Yield the lines of a block's operations, and then one for its results."""
        for op in block.ops:
            yield from self.op(op, indent)
        results = list(map(self.argument, block.results))
        yield indent + (results[0] if len(results) == 1 else _group(results))

    def op(self, op: Op, indent: str) -> Iterator[str]:
        """Yield the lines of an operation and its nested blocks."""
        arguments = [*map(self.argument, op.args), *(f"{k}={self.argument(v)}" for k, v in op.kwargs.items())]
        bindings = list(map(self.binding, op.results))
        target = _group(bindings) if op.unpack or len(bindings) > 1 else "".join(bindings)
        line = f"{indent}{f'let {target} = ' if bindings else ''}{op.name}({', '.join(arguments)})"
        for block in op.blocks:
            params = f" |{', '.join(map(self.binding, block.params))}|" if block.params else ""
            yield f"{line} {{{params}"
            yield from self.block(block, indent + "  ")
            line = indent + "}"
        yield line + ";"
