"""The grammar of written programs, by recursive descent.

module    := (definition | type | extern)*
definition:= "def" @name ["[" Name, ... "]"] function
function  := "(" binder, ... ")" ["->" type] block
block     := "{" sequence "}"
sequence  := (("let" pattern "=" value ("and" binder "=" value)* | value) ";")* value
value     := unary (operator unary)*
unary     := "-" unary | primary ("(" sequence, ... ")" | "." number)*
primary   := literal | %name | @name | Name | "(" sequence, ... ")" | "[" sequence, ... "]" | block
           | "fn" function | "if" "(" sequence ")" block "else" (block | if)
           | "match" "(" sequence ")" "{" (pattern "=>" sequence), ... "}"
           | built-in "(" sequence, ... ")" | namespace.operator "(" ([name "="] sequence), ... ")"
pattern   := binder | [Name] "(" pattern, ... ")" | Name
binder    := (%name | "_") [":" type]
"""

from __future__ import annotations

from contextlib import ExitStack

from lastuse.ir.nodes import Name
from lastuse.ir.tokens import Tokens, has_sigil, is_word
from lastuse.ir.type_parser import TypeParser, is_constant
from lastuse.language import syntax
from lastuse.language.syntax import Binder, Lambda, Node, Shape

_PRECEDENCE = (("==", "!="), ("<", "<=", ">", ">="), ("+", "-"), ("*", "/"))
_KEYWORDS = ("let", "and", "else", "def", "type", "extern")


def parse_module(tokens: Tokens) -> syntax.Module:
    """Parse a whole program."""
    types = TypeParser(tokens)
    definitions: dict[str, syntax.Definition] = {}
    for at, name in types.definitions():
        types.variables = types.type_parameters()
        parser = _Parser(tokens, types)
        definitions[name] = syntax.Definition(at, types.variables, parser.function(at), parser.mentions)
    for name in definitions.keys() & types.externs.keys():
        raise tokens.error(f"@{name} is both defined and an extern", definitions[name].at)
    return syntax.Module(tokens, types, definitions)


class _Parser:
    """A recursive-descent parser from tokens to syntax nodes."""

    def __init__(self, tokens: Tokens, types: TypeParser) -> None:
        self.tokens, self.types = tokens, types
        self.mentions: list[str] = []

    def function(self, at: int) -> Lambda:
        self.tokens.expect("(")
        params = self.tokens.items(self._binder, ")")
        annotation = self.types.type() if self.tokens.accept("->") else None
        return Lambda(at, params, annotation, self._enclosed("{", "}"))

    def _enclosed(self, opening: str, closing: str) -> Node:
        self.tokens.expect(opening)
        with self.tokens:
            inside = self._sequence()
        self.tokens.expect(closing)
        return inside

    def _sequence(self) -> Node:
        tokens, start = self.tokens, self.tokens.position
        statements: list[syntax.Let | syntax.LetFunctions] = []
        while True:
            at = tokens.position
            if tokens.accept("let"):
                statements.append(self._let(at))
                tokens.expect(";")
                continue
            value = self._value()
            if not tokens.accept(";"):
                return syntax.Sequence(start, statements, value) if statements else value
            statements.append(syntax.Let(at, Binder(at, None), value))

    def _let(self, at: int) -> syntax.Let | syntax.LetFunctions:
        bindings: list[tuple[Binder | Shape, Node]] = []
        while not bindings or self.tokens.accept("and"):
            pattern = self._pattern()
            self.tokens.expect("=")
            bindings.append((pattern, self._value()))
        members = []
        for pattern, value in bindings:
            if isinstance(pattern, Binder) and isinstance(value, Lambda):
                members.append((pattern, value))
            elif len(bindings) > 1:
                raise self.tokens.error("`and` joins only functions: `let %f = fn… and %g = fn…`", pattern.at)
        return syntax.LetFunctions(at, members) if members else syntax.Let(at, *bindings[0])

    def _binder(self) -> Binder:
        at = self.tokens.position
        name = None if self.tokens.accept("_") else self.tokens.name("%")
        return Binder(at, name, self.types.type() if self.tokens.accept(":") else None)

    def _pattern(self) -> Binder | Shape:
        tokens, at = self.tokens, self.tokens.position
        if tokens.accept("("):
            return tokens.group(self._pattern, lambda items: Shape(at, "", list(items)))
        if tokens.peek()[:1].isupper():
            name = tokens.take()
            return Shape(at, name, tokens.items(self._pattern, ")") if tokens.accept("(") else [])
        if tokens.peek() != "_" and not has_sigil(tokens.peek(), "%"):
            raise tokens.unexpected("a pattern: a constructor, a tuple, %x or _")
        return self._binder()

    def _value(self, level: int = 0) -> Node:
        if level == len(_PRECEDENCE):
            return self._unary()
        first, steps = self._value(level + 1), []
        while self.tokens.peek() in _PRECEDENCE[level]:
            steps.append(syntax.Step(self.tokens.position, self.tokens.take(), self._value(level + 1)))
        return syntax.Chain(first.at, first, steps) if steps else first

    def _unary(self) -> Node:
        tokens, at = self.tokens, self.tokens.position
        if tokens.peek() == "-" and not (tokens.peek(1)[:1].isdigit() or tokens.peek(1) == "inf"):
            tokens.take()
            with tokens:
                return syntax.Negation(at, self._unary())
        value = self._primary()
        if tokens.peek() not in ("(", "."):
            return value
        with ExitStack() as levels:
            value = self._postfix(value)
            while tokens.peek() in ("(", "."):
                levels.enter_context(tokens)
                value = self._postfix(value)
        return value

    def _postfix(self, value: Node) -> Node:
        tokens, at = self.tokens, self.tokens.position
        if tokens.take() == "(":
            return syntax.Application(value.at, value, tokens.items(self._sequence, ")"))
        if not tokens.peek().isdigit():
            raise tokens.unexpected("a position, as in `%pair.0`")
        return syntax.Projection(at, value, int(tokens.number()))

    def _primary(self) -> Node:
        tokens, at, token = self.tokens, self.tokens.position, self.tokens.peek()
        if has_sigil(token, "%"):
            return syntax.Local(at, tokens.name("%"))
        if has_sigil(token, "@"):
            self.mentions.append(token[1:])
            return syntax.GlobalName(at, tokens.name("@"))
        if token == "-" or is_constant(token):
            return syntax.Literal(at, self.types.constant())
        if token == "{":
            return self._enclosed("{", "}")
        if tokens.accept("("):
            return tokens.group(self._sequence, lambda items: syntax.TupleOf(at, list(items)))
        if tokens.accept("["):
            return syntax.ListOf(at, tokens.items(self._sequence, "]"))
        if token in _KEYWORDS or not is_word(token.replace(".", "_")) or token[0] == ".":
            raise tokens.unexpected("a value")
        return self._named(at, tokens.take())

    def _named(self, at: int, word: str) -> Node:
        tokens = self.tokens
        if word in ("fn", "if", "match"):
            return {"fn": self.function, "if": self._if, "match": self._match}[word](at)
        if "." in word:
            return self._kernel(at, word)
        if word[0].isupper():
            return syntax.ConstructorName(at, word)
        if word in syntax.BUILT_INS:
            tokens.expect("(")
            return syntax.BuiltIn(at, word, tokens.items(self._sequence, ")"))
        if tokens.peek() == "(":
            raise tokens.error(
                f"there is no built-in {word}; a function is @{word}, an operator aten.{word}", at
            )
        return syntax.Literal(at, Name(word))

    def _if(self, at: int) -> Node:
        condition, first = self._enclosed("(", ")"), self._enclosed("{", "}")
        self.tokens.expect("else")
        if not self.tokens.accept("if"):
            return syntax.If(at, condition, (first, self._enclosed("{", "}")))
        with self.tokens:
            return syntax.If(at, condition, (first, self._if(self.tokens.position - 1)))

    def _match(self, at: int) -> Node:
        def arm() -> tuple[Binder | Shape, Node]:
            pattern = self._pattern()
            self.tokens.expect("=>")
            return pattern, self._sequence()

        value = self._enclosed("(", ")")
        self.tokens.expect("{")
        return syntax.Match(at, value, self.tokens.items(arm, "}"))

    def _kernel(self, at: int, name: str) -> Node:
        tokens, call = self.tokens, syntax.Kernel(at, name, [], {})

        def argument() -> None:
            if tokens.peek(1) != "=" and not call.kwargs:
                call.args.append(self._sequence())
                return
            if tokens.peek() in call.kwargs:
                raise tokens.error(f"{tokens.peek()} is given twice")
            key = tokens.word("a keyword, since one came before")
            tokens.expect("=")
            call.kwargs[key] = self._sequence()

        tokens.expect("(")
        tokens.items(argument, ")")
        return call
