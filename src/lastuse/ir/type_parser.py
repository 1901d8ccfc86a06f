"""The parser of types, sizes and declarations, which written and printed programs spell alike."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Collection, Iterator

import sympy

from lastuse.ir.sizes import Size, floor_divide, normal, symbol, unbacked_symbol
from lastuse.ir.tokens import END, Tokens, is_number, is_word
from lastuse.ir.types import (
    BUILT_IN,
    OPTION,
    DataType,
    FunctionType,
    NamedType,
    SizeType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
    dense_strides,
)

_MAX_SIZE_TOKENS = 400
_MAX_RANK = 64
_DTYPE = re.compile(r"bool|(b?float|q?u?int|b?complex|bits)[0-9]\w*")
_UNBACKED = re.compile(r"u(0|[1-9][0-9]{0,8})")  # how the text form spells a size that depends on data
_CONSTANTS = {"true": True, "false": False, "none": None, "inf": math.inf, "nan": math.nan}


def is_constant(token: str) -> bool:
    """Return whether a token is a literal: a number, a string, a boolean or `none`."""
    return token in _CONSTANTS or is_number(token) or token.startswith('"')


class TypeParser:
    """The parser of types, sizes and declarations.

    `variables` are the type variables in scope. None takes every unknown name for one.
    """

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.types: dict[str, DataType] = {}
        self.externs: dict[str, FunctionType] = {}
        self.variables: Collection[str] | None = None
        self.arities = {**_declared_arities(tokens.words), **BUILT_IN}
        self.constructors = dict.fromkeys(dict(OPTION.constructors), OPTION)
        self._tensors: dict[tuple[str, ...], TensorType] = {}
        self._size_start = 0

    def constant(self) -> object:
        """Read a literal, which may be a negative number."""
        tokens = self.tokens
        if tokens.accept("-"):
            return -math.inf if tokens.accept("inf") else -tokens.number()
        if tokens.peek() in _CONSTANTS:
            return _CONSTANTS[tokens.take()]
        return tokens.number() if is_number(tokens.peek()) else tokens.string()

    def type(self) -> Type:
        """Read a type."""
        tokens = self.tokens
        if tokens.peek() == "Tensor" and tokens.peek(1) == "[":
            return self._tensor()
        if tokens.accept("("):
            return tokens.group(self.type, TupleType)
        if tokens.accept("fn"):
            return self._signature()
        at, name = tokens.position, tokens.word("a type")
        if name in (self.variables or ()):
            return TypeVariable(name)
        if name == "Size" and name not in self.arities and tokens.accept("["):
            size = self.size()
            tokens.expect("]")
            return SizeType(size)
        args = tuple(tokens.items(self.type, "]")) if tokens.accept("[") else ()
        if name not in self.arities and self.variables is None and not args:
            return TypeVariable(name)
        if name not in self.arities or (name.startswith("_") and self.variables is not None):
            raise tokens.error(f"there is no type {name}", at)
        if len(args) != self.arities[name]:
            raise tokens.error(f"{name} takes {self.arities[name]} type argument(s), not {len(args)}", at)
        return NamedType(name, args)

    def _signature(self) -> FunctionType:
        self.tokens.expect("(")
        params = tuple(self.tokens.items(self.type, ")"))
        self.tokens.expect("->")
        with self.tokens:
            return FunctionType(params, self.type())

    def _tensor(self) -> TensorType:
        """Read a tensor type. A model repeats a few thousands of times, so each spelling is read once."""
        tokens = self.tokens
        try:
            end = tokens.words.index("]", tokens.position) + 1
        except ValueError:
            end = tokens.position
        spelling = tuple(tokens.words[tokens.position : end])
        if spelling not in self._tensors:
            tokens.position += 2
            self._tensors[spelling] = self._tensor_contents()
        tokens.position = end
        return self._tensors[spelling]

    def _tensor_contents(self) -> TensorType:
        tokens = self.tokens
        shape = self._sizes()
        tokens.expect(",")
        if not _DTYPE.fullmatch(tokens.peek()):
            raise tokens.unexpected("a dtype such as float32")
        dtype, strides, device = tokens.take(), dense_strides(shape), "cpu"
        while tokens.accept(","):
            if tokens.peek() not in ("strides", "device"):
                raise tokens.unexpected("`strides` or `device`")
            key = tokens.take()
            tokens.expect("=")
            strides, device = (self._sizes(), device) if key == "strides" else (strides, tokens.string())
        if len(strides) != len(shape):
            raise tokens.error("a tensor needs one stride for each size")
        tokens.expect("]")
        return TensorType(dtype, shape, strides, device)

    def _sizes(self) -> tuple[Size, ...]:
        self.tokens.expect("(")
        sizes = tuple(self.tokens.items(self.size, ")"))
        if len(sizes) > _MAX_RANK:
            raise self.tokens.error(f"a tensor may have at most {_MAX_RANK} dimensions")
        return sizes

    def size(self) -> Size:
        """Read a size expression."""
        self._size_start = self.tokens.position
        return self._sum()

    def _sum(self) -> Size:
        total = self._product()
        while self.tokens.peek() in ("+", "-"):
            total = total + self._product() if self.tokens.take() == "+" else total - self._product()
        return normal(total)

    def _product(self) -> Size:
        total = self._factor()
        while self.tokens.peek() in ("*", "/", "%"):
            sign, factor = self.tokens.take(), self._factor()
            if sign != "*" and factor == 0:
                raise self.tokens.error("a size is divided by zero")
            if sign == "/":
                total = floor_divide(total, factor)
            else:
                total = total * factor if sign == "*" else total % factor
        return normal(total)

    def _factor(self) -> Size:
        tokens = self.tokens
        if tokens.position - self._size_start > _MAX_SIZE_TOKENS:
            raise tokens.error(f"a size may have at most {_MAX_SIZE_TOKENS} tokens")
        if tokens.peek().isdigit():
            return tokens.number()
        if tokens.accept("-"):
            with tokens:
                return -self._factor()
        if tokens.peek() in ("(", "min", "max"):
            return self._bracketed()
        name = tokens.peek()
        if not (is_word(name) and name.isascii()) or name.startswith("_") or keyword.iskeyword(name):
            raise tokens.unexpected("a size")
        unbacked = _UNBACKED.fullmatch(tokens.take())
        return unbacked_symbol(int(unbacked[1])) if unbacked else symbol(name)

    def _bracketed(self) -> Size:
        at, head = self.tokens.position, self.tokens.take()
        if head != "(":
            self.tokens.expect("(")
        items = self.tokens.items(self._sum, ")")
        if not items or (head == "(" and len(items) > 1):
            raise self.tokens.error("expected a size", at)
        return items[0] if head == "(" else normal((sympy.Min if head == "min" else sympy.Max)(*items))

    def type_parameters(self) -> tuple[str, ...]:
        """Read a list such as `[A, B]`, if one follows."""
        at = self.tokens.position
        names = self.tokens.items(self._capitalised, "]") if self.tokens.accept("[") else []
        if len(set(names)) < len(names) or BUILT_IN.keys() & names:
            raise self.tokens.error("each type parameter needs a new name of its own", at)
        return tuple(names)

    def definitions(self) -> Iterator[tuple[int, str]]:
        """Read the declarations of a whole text. Stops after each `def @name`, for the caller to read on."""
        tokens, names = self.tokens, set()
        while tokens.peek() != END:
            if not tokens.accept("def"):
                self._declaration()
                continue
            at, name = tokens.position, tokens.name("@")
            if name in names:
                raise tokens.error(f"@{name} is defined twice", at)
            names.add(name)
            yield at, name

    def _declaration(self) -> None:
        """Read a `type` or an `extern`."""
        tokens, outer = self.tokens, self.variables
        if tokens.accept("type"):
            self._data_type()
        elif tokens.accept("extern"):
            at, name = tokens.position, tokens.name("@")
            if name in self.externs:
                raise tokens.error(f"@{name} is defined twice", at)
            self.variables = ()
            self.externs[name] = self._signature()
        else:
            raise tokens.unexpected("`def`, `type` or `extern`")
        self.variables = outer
        tokens.accept(";")

    def _data_type(self) -> None:
        tokens = self.tokens
        at, name = tokens.position, self._capitalised()
        if name in self.types or name in BUILT_IN:
            raise tokens.error(
                f"the type {name} is {'built in' if name in BUILT_IN else 'defined twice'}", at
            )
        params = self.variables = self.type_parameters()
        tokens.expect("{")
        cases = tokens.items(self._constructor, "}")
        if not cases:
            raise tokens.error(f"the type {name} needs a constructor", at)
        self.types[name] = DataType(name, params, tuple((case, fields) for _, case, fields in cases))
        for place, case, _ in cases:
            if case in self.constructors:
                raise tokens.error(
                    f"{case} is already a constructor of {self.constructors[case].name}", place
                )
            self.constructors[case] = self.types[name]

    def _constructor(self) -> tuple[int, str, tuple[Type, ...]]:
        at, name = self.tokens.position, self._capitalised()
        return at, name, tuple(self.tokens.items(self.type, ")")) if self.tokens.accept("(") else ()

    def _capitalised(self) -> str:
        if not self.tokens.peek()[:1].isupper():
            raise self.tokens.unexpected("a name that starts with a capital letter")
        return self.tokens.word("a name without dots")


def _declared_arities(words: list[str]) -> dict[str, int]:
    """Types may be used before they are declared, so their names are found first."""
    arities = {}
    for position, word in enumerate(words):
        if word == "type" and is_word(words[position + 1]):
            end = position + 3
            while words[position + 2] == "[" and words[end][:1].isupper():
                end += 2 if words[end + 1] == "," else 1
            arities[words[position + 1]] = (end - position - 2) // 2
    return arities
