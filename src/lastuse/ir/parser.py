"""The parser of printed programs, which is the exact inverse of the printer.

A printed program names every type and overload, so nothing is inferred and torch is not needed. The
text may come from anywhere: none of it is evaluated, and what is read is checked to be well formed.
Programs that people write are read by `language.text`.
"""

from __future__ import annotations

import re

from lastuse.errors import ProgramError
from lastuse.ir.checker import check_program
from lastuse.ir.nodes import WILDCARD, Argument, Block, Function, Global, Name, Op, Pattern, Program, Var
from lastuse.ir.printer import HEADER
from lastuse.ir.tokens import Tokens, has_sigil, is_word
from lastuse.ir.type_parser import TypeParser, is_constant
from lastuse.support.recursion import room_for_nesting

MAX_CHARACTERS = 64 << 20
_PRINTED = re.compile(
    rf"\A\ufeff?(?:\s|//.*+)*+{HEADER}\b|^(?:def @\w+\((?:(?!//).)*\bborrowed %| +drop\(%.*\);)", re.MULTILINE
)


def parse_function(text: str, file: str = "<program>") -> Function:
    """Parse the output of `function_text`, for a function that calls no other."""
    functions = list(parse_program(text, file).functions.values())
    if len(functions) != 1:
        raise ProgramError(f"{file}: expected one function, but found {len(functions)}")
    return functions[0]


def is_printed(text: str) -> bool:
    """Return whether the text starts with the printer's header, or is a function with its borrows or
    drops.
    """
    return _PRINTED.search(text) is not None


def parse_program(text: str, file: str = "<program>") -> Program:
    """Parse the output of `program_text`. Any other text raises `ProgramError`."""
    tokens = Tokens(text, file, MAX_CHARACTERS)
    types = TypeParser(tokens)
    functions: dict[str, Function] = {}
    tokens.accept(HEADER)
    with room_for_nesting():
        for _, name in types.definitions():
            functions[name] = _FunctionParser(tokens, types).function(name)
        program = Program(functions, types.types, types.externs)
        check_program(program)
    return program


class _FunctionParser:
    """The parser of one printed function."""

    def __init__(self, tokens: Tokens, types: TypeParser) -> None:
        self.tokens, self.types = tokens, types
        self.variables: dict[str, Var] = {}
        self.borrowed: set[Var] = set()

    def function(self, name: str) -> Function:
        self.tokens.expect("(")
        params = self.tokens.items(self._binding, ")")
        self.tokens.expect("{")
        body = self._block(params)
        return Function(name, body, frozenset(self.borrowed))

    def _binding(self) -> Var:
        borrowed = self.tokens.accept("borrowed")
        name = self.tokens.name("%")
        self.tokens.expect(":")
        var = Var(name, self.types.type())
        if borrowed:
            self.borrowed.add(var)
        return var

    def _define(self, new: list[Var]) -> tuple[Var, ...]:
        self.variables.update((var.name, var) for var in new)
        return tuple(new)

    def _block(self, params: list[Var]) -> Block:
        tokens, ops = self.tokens, []
        self._define(params)
        while tokens.peek() == "let" or (tokens.peek(1) == "(" and tokens.peek() != "complex"):
            ops.append(self._op())
        results = tokens.items(self._argument, ")") if tokens.accept("(") else [self._argument()]
        tokens.expect("}")
        return Block(tuple(params), tuple(ops), tuple(results))

    def _op(self) -> Op:
        tokens, source = self.tokens, self.tokens.source(self.tokens.position)
        results, grouped = [], False
        if tokens.accept("let"):
            grouped = tokens.accept("(")
            results = tokens.items(self._binding, ")") if grouped else [self._binding()]
            tokens.expect("=")
        if not is_word(tokens.peek().replace(".", "_")):
            raise tokens.unexpected("an operation")
        name = tokens.take()
        args, kwargs = self._arguments(name)
        blocks = []
        while tokens.accept("{"):
            with tokens:
                blocks.append(self._block(tokens.items(self._binding, "|") if tokens.accept("|") else []))
        tokens.expect(";")
        return Op(name, args, kwargs, self._define(results), source, tuple(blocks), grouped and "." in name)

    def _arguments(self, name: str) -> tuple[tuple[Argument, ...], dict[str, Argument]]:
        tokens = self.tokens
        args: list[Argument] = []
        kwargs: dict[str, Argument] = {}

        def read() -> None:
            if tokens.peek(1) == "=":
                key = tokens.word("a keyword")
                tokens.take()
                kwargs[key] = self._argument()
            elif name == ("match" if args else "construct"):
                args.append(self._pattern())
            else:
                args.append(self._argument())

        tokens.expect("(")
        tokens.items(read, ")")
        return tuple(args), kwargs

    def _argument(self) -> Argument:
        tokens, token = self.tokens, self.tokens.peek()
        if has_sigil(token, "%"):
            if token[1:] not in self.variables:
                raise tokens.error(f"{token} is not defined")
            return self.variables[tokens.take()[1:]]
        if token == "-" or is_constant(token):
            return self.types.constant()
        if tokens.accept("["):
            return tuple(tokens.items(self._argument, "]"))
        if tokens.accept("${"):
            size = self.types.size()
            tokens.expect("}")
            return size
        if tokens.accept("complex"):
            return self._complex()
        return Global(tokens.name("@")) if has_sigil(token, "@") else Name(tokens.word("a value"))

    def _complex(self) -> complex:
        self.tokens.expect("(")
        match self.tokens.items(self.types.constant, ")"):
            case [float(real), float(imaginary)]:
                return complex(real, imaginary)
        raise self.tokens.error("a complex number is made of two floats")

    def _pattern(self) -> Pattern:
        tokens = self.tokens
        name = "" if tokens.peek() == "(" else tokens.word("a pattern")
        if name == WILDCARD.name:
            return WILDCARD
        return Pattern(name, tuple(tokens.items(self._pattern, ")")) if tokens.accept("(") else ())
