"""Type inference: Hindley-Milner, in which only functions are generalised. It also resolves names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lastuse.errors import ProgramError
from lastuse.ir.graphs import components
from lastuse.ir.nodes import WILDCARD, Name, Pattern
from lastuse.ir.printer import pattern_text
from lastuse.ir.types import (
    ANY_TENSOR,
    BOOL,
    FLOAT,
    INT,
    UNIT,
    FunctionType,
    NamedType,
    TupleType,
    Type,
    TypeVariable,
)
from lastuse.ir.unify import COMPARABLE, NUMERIC, Mismatch, Scheme
from lastuse.language import syntax
from lastuse.language.constraints import Solver
from lastuse.language.exhaustive import TooComplex, unmatched
from lastuse.language.syntax import Binder, Lambda, Node, Shape

_LITERALS: dict[type, Type] = {bool: BOOL, int: INT, float: FLOAT}
_A = TypeVariable("A")
_REF, _WEAK = NamedType("Ref", (_A,)), NamedType("Weak", (_A,))
_BUILT_INS = {
    "ref": FunctionType((_A,), _REF),
    "ref_read": FunctionType((_REF,), _A),
    "ref_write": FunctionType((_REF, _A), UNIT),
    "weak": FunctionType((_REF,), _WEAK),
    "upgrade": FunctionType((_WEAK,), NamedType("Option", (_REF,))),
    "item": FunctionType((ANY_TENSOR,), FLOAT),
    "item_int": FunctionType((ANY_TENSOR,), INT),
}


@dataclass
class Typing:
    """The type of each value and pattern, and the binder that each variable means."""

    solver: Solver
    types: dict[Node, Type] = field(default_factory=dict)
    binders: dict[Node, Binder] = field(default_factory=dict)

    def of(self, node: Node) -> Type:
        """Return the inferred type of a node, in the form that the IR takes."""
        try:
            return self.solver.unifier.final(self.types[node])
        except Mismatch as error:
            raise self.solver.tokens.error(str(error), node.at) from None


def infer(module: syntax.Module) -> Typing:
    """Infer the types of a module.

    A function with a complete signature is used through it, so it may call itself at other types.
    """
    inferrer, definitions = _Inferrer(module), module.definitions
    signed = {name for name, definition in definitions.items() if _is_signed(definition.function)}
    for name in signed:
        inferrer.globals[name] = Scheme(
            inferrer.signature(definitions[name].function), definitions[name].type_parameters
        )

    def needs(name: str) -> list[str]:
        return [other for other in definitions[name].mentions if other in definitions and other not in signed]

    for group in components(definitions, needs):
        inferrer.definitions(group, signed)
    inferrer.solver.finish()
    return inferrer.typing


def pattern_of(pattern: Binder | Shape) -> Pattern:
    """Convert a written pattern to the IR's."""
    return (
        WILDCARD
        if isinstance(pattern, Binder)
        else Pattern(pattern.name, tuple(map(pattern_of, pattern.items)))
    )


def _is_signed(function: Lambda) -> bool:
    return function.annotation is not None and all(param.annotation is not None for param in function.params)


class _Inferrer:
    """The walk over a module that infers its `Typing`."""

    def __init__(self, module: syntax.Module) -> None:
        self.module, self.solver = module, Solver(module.tokens)
        self.unifier, self.typing = self.solver.unifier, Typing(self.solver)
        self.globals = {name: Scheme(type_) for name, type_ in module.declared.externs.items()}
        self._visible: dict[str, list[Binder]] = {}
        self._bound: list[str] = []
        self._schemes: dict[Binder, Scheme] = {}

    def definitions(self, names: list[str], signed: set[str]) -> None:
        group = {name: self.module.definitions[name] for name in names}
        with self._deeper():
            types = {name: self.signature(definition.function) for name, definition in group.items()}
            self.globals.update({name: Scheme(types[name]) for name in names if name not in signed})
            for name, definition in group.items():
                self._body(definition.function, types[name])
        declared = {name for definition in group.values() for name in definition.type_parameters}
        for name in group.keys() - signed:
            with self.solver.blaming(group[name]):
                self.globals[name] = self.unifier.generalise(types[name], sorted(declared))

    def signature(self, function: Lambda) -> FunctionType:
        params = tuple(param.annotation or self.unifier.fresh() for param in function.params)
        return FunctionType(params, function.annotation or self.unifier.fresh())

    def _body(self, function: Lambda, type_: FunctionType) -> None:
        self.typing.types[function] = type_
        with self._scope():
            self._bind(list(zip(function.params, type_.params, strict=True)))
            self._check(function.body, type_.result)

    @contextmanager
    def _deeper(self) -> Iterator[None]:
        self.unifier.level += 1
        yield
        self.unifier.level -= 1
        self.solver.set_aside()

    @contextmanager
    def _scope(self) -> Iterator[None]:
        height = len(self._bound)
        yield
        while len(self._bound) > height:
            self._visible[self._bound.pop()].pop()

    def _bind(self, patterns: Sequence[tuple[Binder | Shape, Type]]) -> None:
        """Bring into scope the variables of patterns for values of these types."""
        pending, names = list(reversed(patterns)), set()
        while pending:
            pattern, type_ = pending.pop()
            self.typing.types[pattern] = type_
            if isinstance(pattern, Shape):
                pending += reversed(list(zip(pattern.items, self._fields(pattern, type_), strict=True)))
                continue
            if pattern.annotation is not None:
                self.solver.unify(pattern, type_, pattern.annotation)
            if pattern.name in names:
                raise self._error(f"%{pattern.name} is bound twice", pattern)
            if pattern.name is not None:
                names.add(pattern.name)
                self._bound.append(pattern.name)
                self._visible.setdefault(pattern.name, []).append(pattern)
                self._schemes[pattern] = Scheme(type_)

    def _fields(self, pattern: Shape, type_: Type) -> tuple[Type, ...]:
        if pattern.name:
            shape = self._constructor(pattern, pattern.name)
        else:
            items = tuple(self.unifier.fresh() for _ in pattern.items)
            shape = FunctionType(items, TupleType(items))
        if len(shape.params) != len(pattern.items):
            raise self._error(
                f"{pattern.name} has {len(shape.params)} field(s), not {len(pattern.items)}", pattern
            )
        self.solver.unify(pattern, shape.result, type_)
        return shape.params

    def _constructor(self, node: Node, name: str) -> FunctionType:
        declared = self.module.declared.constructors.get(name)
        if declared is None:
            raise self._error(f"there is no constructor {name}", node)
        args = tuple(self.unifier.fresh() for _ in declared.params)
        return FunctionType(declared.fields(name, args), NamedType(declared.name, args))

    def _exhaustive(self, node: Node, patterns: list[Binder | Shape]) -> None:
        try:
            missing = unmatched(list(map(pattern_of, patterns)), self.module.declared.constructors)
        except TooComplex:
            raise self._error("this match has too many cases to check; split it", node) from None
        if missing is not None:
            raise self._error(f"the match is not exhaustive: nothing fits {pattern_text(missing)}", node)

    def _error(self, message: str, node: Node) -> ProgramError:
        return self.module.tokens.error(message, node.at)

    def _check(self, node: Node, wanted: Type) -> None:
        found = self._type(node)
        while isinstance(node, syntax.Sequence):
            node = node.result
        self.solver.unify(node, found, wanted)

    def _type(self, node: Node) -> Type:
        type_ = self.typing.types[node] = getattr(self, f"_{node.kind}")(node)
        return type_

    def _literal(self, node: syntax.Literal) -> Type:
        if isinstance(node.value, Name):
            raise self._error(
                f"{node.value.text} is not defined; a variable is written %{node.value.text}", node
            )
        if type(node.value) not in _LITERALS:
            raise self._error("this can only be an operator's argument", node)
        return _LITERALS[type(node.value)]

    def _list_of(self, node: syntax.ListOf) -> Type:
        raise self._error("a list in brackets can only be an operator's argument", node)

    def _tuple_of(self, node: syntax.TupleOf) -> Type:
        type_ = self.unifier.fresh()
        self.solver.unify(node, TupleType(tuple(map(self._type, node.items))), type_)
        return type_

    def _local(self, node: syntax.Local) -> Type:
        if not self._visible.get(node.name):
            raise self._error(f"%{node.name} is not defined", node)
        binder = self.typing.binders[node] = self._visible[node.name][-1]
        return self._instance(node, self._schemes[binder])

    def _global_name(self, node: syntax.GlobalName) -> Type:
        if node.name not in self.globals:
            raise self._error(f"@{node.name} is not defined", node)
        return self._instance(node, self.globals[node.name])

    def _instance(self, node: Node, scheme: Scheme) -> Type:
        try:
            return self.unifier.instantiate(scheme)
        except Mismatch as error:
            raise self._error(str(error), node) from None

    def _constructor_name(self, node: syntax.ConstructorName) -> Type:
        type_ = self._constructor(node, node.name)
        return type_ if type_.params else type_.result

    def _application(self, node: syntax.Application) -> Type:
        if isinstance(node.callee, syntax.ConstructorName):
            return self._apply(node, self._constructor(node.callee, node.callee.name))
        callee = self.unifier.head(self._type(node.callee))
        if not isinstance(callee, FunctionType):
            found, callee = (
                callee,
                FunctionType(tuple(self.unifier.fresh() for _ in node.args), self.unifier.fresh()),
            )
            self.solver.unify(node.callee, found, callee)
        return self._apply(node, callee)

    def _built_in(self, node: syntax.BuiltIn) -> Type:
        return self._apply(node, self._instance(node, Scheme(_BUILT_INS[node.name], (_A.name,))))

    def _apply(self, node: syntax.Application | syntax.BuiltIn, callee: Any) -> Type:
        if len(node.args) != len(callee.params):
            raise self._error(
                f"this takes {len(callee.params)} argument(s), but is given {len(node.args)}", node
            )
        for arg, param in zip(node.args, callee.params, strict=True):
            self._check(arg, param)
        return callee.result

    def _kernel(self, node: syntax.Kernel) -> Type:
        args = list(map(self._given, node.args))
        return self.solver.kernel(node, args, {key: self._given(value) for key, value in node.kwargs.items()})

    def _given(self, node: Node) -> Any:
        if isinstance(node, syntax.ListOf):
            return list(map(self._given, node.items))
        is_constant = isinstance(node, syntax.Literal) and type(node.value) not in _LITERALS
        return node.value if isinstance(node, syntax.Literal) and is_constant else self._type(node)

    def _projection(self, node: syntax.Projection) -> Type:
        return self.solver.projection(node, self._type(node.value))

    def _negation(self, node: syntax.Negation) -> Type:
        type_ = self.unifier.fresh(NUMERIC)
        self._check(node.value, type_)
        return type_

    def _chain(self, node: syntax.Chain) -> Type:
        left = self._type(node.first)
        for step in node.steps:
            operands = self.unifier.fresh(COMPARABLE if step.sign in ("==", "!=") else NUMERIC)
            self.solver.unify(node.first, left, operands)
            self._check(step.operand, operands)
            if step.sign == "/":
                self.solver.division(step, operands)
            left = self.typing.types[step] = operands if step.sign in "+-*/" else BOOL
        return left

    def _if(self, node: syntax.If) -> Type:
        self._check(node.condition, BOOL)
        type_ = self._type(node.arms[0])
        self._check(node.arms[1], type_)
        return type_

    def _match(self, node: syntax.Match) -> Type:
        value, result = self._type(node.value), self.unifier.fresh()
        for pattern, body in node.arms:
            with self._scope():
                self._bind([(pattern, value)])
                self._check(body, result)
        self._exhaustive(node, [pattern for pattern, _ in node.arms])
        return result

    def _lambda(self, node: Lambda) -> Type:
        type_ = self.signature(node)
        self._body(node, type_)
        return type_

    def _sequence(self, node: syntax.Sequence) -> Type:
        with self._scope():
            for statement in node.statements:
                if isinstance(statement, syntax.LetFunctions):
                    self._functions(statement.members)
                    continue
                self._bind([(statement.pattern, self._type(statement.value))])
                if isinstance(statement.pattern, Shape):
                    self._exhaustive(statement, [statement.pattern])
            return self._type(node.result)

    def _functions(self, members: list[tuple[Binder, Lambda]]) -> None:
        with self._deeper():
            types = [self.signature(function) for _, function in members]
            self._bind([(binder, type_) for (binder, _), type_ in zip(members, types, strict=True)])
            for (_, function), type_ in zip(members, types, strict=True):
                self._body(function, type_)
        for (binder, _), type_ in zip(members, types, strict=True):
            with self.solver.blaming(binder):
                self._schemes[binder] = self.unifier.generalise(type_)
