"""From a typed program to the IR: A-normal form, with every closure lifted to a global function.

A lifted function takes its closure first and reads from it the variables that it uses. The functions
of one `let ... and ...` share that environment and are not in it: each calls the others directly, with
the closure that it was given, and builds one anew only where it is wanted as a value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from lastuse.ir.nodes import Argument, Block, Function, Global, Op, Pattern, Program, Var, map_blocks
from lastuse.ir.ownership import tail_operations
from lastuse.ir.reach import Reach
from lastuse.ir.sizes import is_symbolic, size_text
from lastuse.ir.types import ANY_TENSOR, FLOAT, INT, NUMBER, FunctionType, TensorType, TupleType, Type, parts
from lastuse.language import syntax
from lastuse.language.infer import Typing, pattern_of
from lastuse.language.syntax import Binder, Lambda, Node, Shape

_SIGNS = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "==": "eq",
    "!=": "ne",
    "<": "lt",
    "<=": "le",
    ">": "gt",
    ">=": "ge",
}


def lower(module: syntax.Module, typing: Typing) -> Program:
    """Translate a typed module into an IR program."""
    lowerer = _Lowerer(module, typing)
    for name, definition in module.definitions.items():
        lowerer.define(name, definition.function)
    return Program(lowerer.functions, module.declared.types, module.declared.externs)


@dataclass(frozen=True)
class _Member:
    """A local function whose code is known. `closure` is that of its group's first member, or of any."""

    code: Global
    closure: Var
    is_alone: bool


class _Lowerer:
    """The translator of a typed module into IR functions."""

    def __init__(self, module: syntax.Module, typing: Typing) -> None:
        self.module, self.typing = module, typing
        self.functions: dict[str, Function] = {}
        self._reach = Reach(module.declared.types)
        self._used = set(typing.binders.values())
        self._values: dict[Binder, Argument] = {}
        self._ops: list[Op] = []
        self._results: dict[Var, tuple[Var, ...]] = {}
        self._hints: dict[Node, str] = {}
        self._numbers = count(1)

    def define(self, name: str, function: Lambda) -> None:
        self.functions[name] = Function(name, self._body(function))

    def _body(self, function: Lambda) -> Block:
        params = tuple(Var(param.name or "unused", self.typing.of(param)) for param in function.params)

        def fill() -> Argument:
            self._values.update(zip(function.params, params, strict=True))
            self._expect(
                function, list(zip(params, [param.annotation for param in function.params], strict=True))
            )
            return self._value(function.body)

        return replace(self._checking_result(function, self._block(fill)), params=params)

    def _checking_result(self, function: Lambda, block: Block) -> Block:
        """A tail call stays one, so its result is checked only against the callee's own annotation."""
        tail = next(tail_operations(block), None)
        if tail is not None:
            return block.with_ops(
                [*block.ops[:-1], map_blocks(tail, partial(self._checking_result, function))]
            )
        outer, self._ops = self._ops, list(block.ops)
        self._expect(function, [(block.results[0], function.annotation)])
        ops, self._ops = self._ops, outer
        return block.with_ops(ops)

    def _block(self, fill: Callable[[], Argument]) -> Block:
        outer, self._ops = self._ops, []
        result = fill()
        ops, self._ops = self._ops, outer
        used = {result, *(var for op in ops for var in op.uses)}
        kept = [op for op in ops if op.name != "tuple" or op.result in used or op.result not in self._results]
        return Block((), tuple(kept), (result,))

    def _emit(
        self, node: Node, name: str, *args: Argument, type_: Type | None = None, **rest: Argument
    ) -> Var:
        """Append an operation whose result has the node's type, unless another is given."""
        hint = self._hints.get(node) or (name.split(".")[1].strip("_") if "." in name else name)
        result = Var(hint, type_ or self.typing.of(node))
        self._ops.append(Op(name, args, results=(result,), source=self.module.tokens.source(node.at), **rest))
        return result

    def _value(self, node: Node) -> Argument:
        return getattr(self, f"_{node.kind}")(node)

    def _literal(self, node: syntax.Literal) -> Argument:
        return node.value

    def _list_of(self, node: syntax.ListOf) -> Argument:
        return tuple(map(self._value, node.items))

    def _tuple_of(self, node: syntax.TupleOf) -> Argument:
        return self._emit(node, "tuple", *map(self._value, node.items)) if node.items else ()

    def _local(self, node: syntax.Local) -> Argument:
        value = self._values[self.typing.binders[node]]
        if not isinstance(value, _Member):
            return value
        return value.closure if value.is_alone else self._emit(node, "member", value.code, value.closure)

    def _global_name(self, node: syntax.GlobalName | syntax.ConstructorName) -> Argument:
        """As a value, a function or a constructor is a closure that calls it."""
        type_ = self.typing.of(node)
        if not isinstance(type_, FunctionType):
            return self._emit(node, *self._head(node))
        params = tuple(Var("argument", param) for param in type_.params)
        body = self._block(lambda: self._emit(node, *self._head(node), *params, type_=type_.result))
        code = self._new_code(node.name)
        self.functions[code.name] = Function(code.name, replace(body, params=(Var("self", type_), *params)))
        return self._emit(node, "closure", code)

    _constructor_name = _global_name

    def _head(self, callee: Node) -> tuple[Argument, ...]:
        """The operation that calls `callee`, and its first arguments."""
        if isinstance(callee, syntax.ConstructorName):
            return "construct", Pattern(callee.name)
        if isinstance(callee, syntax.GlobalName):
            return "call" if callee.name in self.module.definitions else "extern", Global(callee.name)
        known = self._values[self.typing.binders[callee]] if isinstance(callee, syntax.Local) else None
        return (
            ("call", known.code, known.closure)
            if isinstance(known, _Member)
            else ("apply", self._value(callee))
        )

    def _application(self, node: syntax.Application) -> Argument:
        return self._emit(node, *self._head(node.callee), *map(self._value, node.args))

    def _built_in(self, node: syntax.BuiltIn) -> Argument:
        args = list(map(self._value, node.args))
        if node.name not in ("item", "item_int"):
            return self._emit(node, node.name, *args)
        number = self._emit(node, "aten.item.default", *args, type_=NUMBER)
        return self._emit(node, "py.float" if node.name == "item" else "py.int", number)

    def _kernel(self, node: syntax.Kernel) -> Argument:
        choice, type_ = self.typing.solver.chosen[node], self.typing.of(node)
        args = list(map(self._value, node.args))
        result = self._emit(
            node, choice.name, *args, kwargs={k: self._value(v) for k, v in node.kwargs.items()}
        )
        if not isinstance(type_, TupleType):
            return self._emit(node, "py.float", result) if type_ == FLOAT else result
        items = tuple(Var(result.name, item) for item in type_.items)
        self._ops[-1] = replace(self._ops[-1], results=items, unpack=bool(items))
        if not items:
            return ()
        packed = self._emit(node, "tuple", *items)
        self._results[packed] = items
        return packed

    def _part(self, node: Node, name: str, whole: Argument, position: int) -> Var:
        """A kernel's results hold no refs, so they can be named directly and their tuple left out."""
        known = self._results.get(whole)
        return known[position] if known else self._emit(node, name, whole, position)

    def _projection(self, node: syntax.Projection) -> Argument:
        return self._part(node, "project", self._value(node.value), node.position)

    def _negation(self, node: syntax.Negation) -> Argument:
        return self._emit(node, "py.neg", self._value(node.value))

    def _chain(self, node: syntax.Chain) -> Argument:
        value = self._value(node.first)
        for step in node.steps:
            name = _SIGNS.get(step.sign) or ("floordiv" if self.typing.of(step) == INT else "truediv")
            value = self._emit(step, f"py.{name}", value, self._value(step.operand))
        return value

    def _if(self, node: syntax.If) -> Argument:
        condition = self._value(node.condition)
        arms = tuple(self._block(partial(self._value, arm)) for arm in node.arms)
        return self._emit(node, "if", condition, blocks=arms)

    def _match(self, node: syntax.Match) -> Argument:
        value = self._value(node.value)
        if len(node.arms) == 1:
            return self._arm(node.arms[0], self._used_here(node, value))
        arms = tuple(self._block(partial(self._arm, arm, value)) for arm in node.arms)
        return self._emit(
            node, "match", value, *(pattern_of(pattern) for pattern, _ in node.arms), blocks=arms
        )

    def _arm(self, arm: tuple[Binder | Shape, Node], value: Argument) -> Argument:
        self._bind(arm[0], value)
        return self._value(arm[1])

    def _used_here(self, node: Node, value: Argument) -> Argument:
        """Naming a variable is a use of it even where no operation reads it, and a ref can tell."""
        if not isinstance(value, Var) or (self._ops and value in self._ops[-1].results):
            return value
        return (
            self._emit(node, "move", value, type_=value.type) if self._reach.holds_refs(value.type) else value
        )

    def _bind(self, pattern: Binder | Shape, value: Argument) -> None:
        """Read the parts that are used: a cell's before any of theirs, so that it dies first."""
        if isinstance(pattern, Binder):
            self._values[pattern] = value
            self._expect(pattern, [(value, pattern.annotation)])
            return
        self._hints.update((item, item.name.lower()) for item in pattern.items if item.name)
        name = "field" if pattern.name else "project"
        wanted = [(position, item) for position, item in enumerate(pattern.items) if self._is_used(item)]
        for item, part in [(item, self._part(item, name, value, position)) for position, item in wanted]:
            self._bind(item, part)

    def _is_used(self, pattern: Binder | Shape) -> bool:
        if isinstance(pattern, Binder):
            return pattern in self._used or pattern.annotation is not None
        return any(map(self._is_used, pattern.items))

    def _expect(self, node: Node, annotated: Sequence[tuple[Argument, Type | None]]) -> None:
        checks = [part for value, type_ in annotated for part in self._checks(node, value, type_)]
        if checks:
            self._ops.append(Op("expect", tuple(checks), source=self.module.tokens.source(node.at)))

    def _checks(self, node: Node, value: Argument, type_: Type | None) -> Iterator[Argument]:
        if isinstance(type_, TensorType):
            yield from (value, type_.dtype, tuple(size_text(s) if is_symbolic(s) else s for s in type_.shape))
        for position, item in enumerate(parts(type_) if isinstance(type_, TupleType) else ()):
            if isinstance(item, TensorType):
                yield from self._checks(
                    node, self._emit(node, "project", value, position, type_=ANY_TENSOR), item
                )

    def _sequence(self, node: syntax.Sequence) -> Argument:
        for statement in node.statements:
            if isinstance(statement, syntax.LetFunctions):
                self._group(statement.members)
                continue
            if isinstance(statement.pattern, Binder):
                self._hints[statement.value] = statement.pattern.name or ""
            self._bind(statement.pattern, self._used_here(statement, self._value(statement.value)))
        return self._value(node.result)

    def _lambda(self, node: Lambda) -> Argument:
        return self._group([(Binder(node.at, None), node)])

    def _group(self, members: list[tuple[Binder, Lambda]]) -> Var:
        first, function = members[0]
        closure = Var(first.name or "closure", self.typing.of(function))
        codes = [self._new_code(binder.name or "fn") for binder, _ in members]
        for (binder, _), code in zip(members, codes, strict=True):
            self._values[binder] = _Member(code, closure, len(members) == 1)
        bodies = [self._body(function) for _, function in members]
        captured = list(dict.fromkeys(var for body in bodies for var in body.free if var is not closure))
        positions = {var: position for position, var in enumerate(captured)}
        source = self.module.tokens.source(first.at)
        for code, body in zip(codes, bodies, strict=True):
            used = [var for var in body.free if var is not closure]
            reads = [Op("field", (closure, positions[var]), results=(var,), source=source) for var in used]
            lifted = Block((closure, *body.params), (*reads, *body.ops), body.results)
            self.functions[code.name] = Function(code.name, lifted)
        self._ops.append(Op("closure", (codes[0], *captured), results=(closure,), source=source))
        return closure

    def _new_code(self, hint: str) -> Global:
        names = (f"{hint}_{number}" for number in self._numbers)
        taken = self.module.definitions, self.module.declared.externs
        return Global(next(name for name in names if not any(name in table for table in taken)))
