"""Seeded random well-typed programs, and an evaluator for them that counts nothing."""

import random
from dataclasses import dataclass

from lastuse.ir.nodes import Name, Var
from lastuse.ops.resolve import constant, kernel

PRELUDE = """
type List[A] { Nil, Cons(A, List[A]) }
type Knot { Loose, Knot(Tensor, Ref[Knot]) }
def @map(%f, %xs) { match (%xs) { Nil => Nil, Cons(%x, %rest) => Cons(%f(%x), @map(%f, %rest)) } }
def @fold(%f, %sum, %xs) { match (%xs) { Nil => %sum, Cons(%x, %rest) => @fold(%f, %f(%sum, %x), %rest) } }
def @onto(%xs, %ys) { match (%xs) { Nil => %ys, Cons(%x, %rest) => @onto(%rest, Cons(%x, %ys)) } }
def @total(%xs: List[Int]) { match (%xs) { Nil => 0, Cons(%x, %rest) => %x + @total(%rest) } }
def @twice(%x, %xs) { Cons(%x, Cons(%x, %xs)) }
def @second(%a, %b) { %b }
def @is_some(%x) { match (%x) { Some(_) => true, None => false } }
"""
INT, BOOL, TENSOR, KNOT = ("Int",), ("Bool",), ("Tensor",), ("Knot",)


def text_of(type_):
    kind, *parts = type_
    inside = [text_of(part) for part in parts]
    if kind == "fn":
        return f"fn({inside[0]}) -> {inside[1]}"
    return f"({', '.join(inside)})" if kind == "pair" else kind + (f"[{inside[0]}]" if parts else "")


class Generator:
    """A program has cycles or weak references, never both: `upgrade` into a garbage cycle is unspecified."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.cyclic = seed % 3 == 0
        self.fails = seed % 5 == 0
        self.names = 0
        self.functions = []

    def program(self):
        parts = [PRELUDE]
        for number in range(2):
            params, result = [self.fresh(self.type()) for _ in range(2)], self.type()
            header = ", ".join(f"{name}: {text_of(type_)}" for name, type_ in params)
            parts.append(
                f"def @f{number}({header}) -> {text_of(result)} {{ {self.block(result, params, 3)} }}"
            )
            self.functions.append((f"@f{number}", [type_ for _, type_ in params], result))
        shown = ("pair", ("List", self.random.choice([INT, TENSOR])), ("pair", INT, ("pair", BOOL, TENSOR)))
        return "\n".join([*parts, f"def @main() {{ {self.block(shown, [], 4, statements=7)} }}"])

    def fresh(self, type_):
        self.names += 1
        return f"%v{self.names}", type_

    def type(self, depth=2, functions=True):
        kinds = ["Int", "Tensor", "Bool", *["Knot"] * 2 * self.cyclic]
        if depth:
            kinds += ["List", "List", "Option", "pair", "Ref", "Ref", *["fn"] * functions]
        kind = self.random.choice(kinds)
        count = {"List": 1, "Option": 1, "Ref": 1, "pair": 2, "fn": 2}.get(kind, 0)
        return (kind, *(self.type(depth - 1, functions and kind != "Ref") for _ in range(count)))

    def block(self, type_, scope, depth, statements=2):
        lines = []
        for _ in range(self.random.randint(statements // 2, statements) if depth > 0 else 0):
            lines += ["1 / 0;"] * (self.fails and self.random.random() < 0.1)
            refs = [var for var in scope if var[1][0] == "Ref"]
            if refs and self.random.random() < 0.4:
                ref, (_, content) = self.random.choice(refs)
                if not self.cyclic and self.random.random() < 0.6:
                    scope = [*scope, self.fresh(("Weak", content))]
                    lines.append(f"let {scope[-1][0]} = weak({ref});")
                else:
                    value = (
                        f"Knot(aten.ones([1024]), {ref})"
                        if content == KNOT
                        else self.value(content, scope, depth - 1)
                    )
                    lines.append(f"ref_write({ref}, {value});")
                continue
            name, bound = self.fresh(("Ref", self.type(0)) if self.random.random() < 0.2 else self.type())
            lines.append(f"let {name}: {text_of(bound)} = {self.value(bound, scope, depth - 1)};")
            scope = [*scope, (name, bound)]
        return "\n".join([*lines, self.value(type_, scope, depth - 1)])

    def value(self, type_, scope, depth):
        same = [name for name, other in scope if other == type_]
        if same and self.random.random() < (0.4 if depth > 0 else 0.9):
            return self.random.choice(same)
        weak = [name for name, other in scope if other[0] == "Weak"]
        if weak and type_ in (INT, BOOL) and self.random.random() < 0.7:
            alive = f"@is_some(upgrade({self.random.choice(weak)}))"
            return alive if type_ == BOOL else f"if ({alive}) {{ 100 }} else {{ 200 }}"
        if depth > 0 and scope and self.random.random() < 0.6:
            return self.using(self.random.choice(scope), type_, scope, depth)
        return self.making(type_, scope, depth)

    def using(self, var, type_, scope, depth):
        name, (kind, *parts) = var

        def arm(pattern, *types):
            bound = [self.fresh(item) for item in types]
            body = self.block(type_, [*scope, *bound], depth - 1)
            return pattern.format(*(item for item, _ in bound)) + f" => {body}"

        def match(value, *arms):
            return f"match ({value}) {{ {', '.join(arms)} }}"

        if kind == "List" and self.random.random() < 0.3:
            total, item = self.fresh(type_), self.fresh(parts[0])
            step = f"fn({total[0]}, {item[0]}) {{ {self.value(type_, [*scope, total, item], depth - 1)} }}"
            return f"@fold({step}, {self.value(type_, scope, 0)}, {name})"
        if kind == "List":
            nested = [arm("Cons({}, Cons(_, {}))", parts[0], var[1])] * self.random.randint(0, 1)
            return match(name, *nested, arm("Cons({}, {})", parts[0], var[1]), arm("Nil"))
        if kind == "Option":
            return match(name, arm("None"), arm("Some({})", parts[0]))
        if kind == "Weak":
            return match(f"upgrade({name})", arm("Some({})", ("Ref", parts[0])), arm("_"))
        if kind == "Knot":
            return match(name, arm("Knot({}, {})", TENSOR, ("Ref", KNOT)), arm("Loose"))
        if kind == "pair":
            return f"{name}.1" if parts[1] == type_ else match(name, arm("({}, {})", *parts))
        if kind == "Ref":
            return match(f"ref_read({name})", arm("{}", parts[0]))
        if kind == "fn":
            return match(f"{name}({self.value(parts[0], scope, depth - 1)})", arm("{}", parts[1]))
        if kind == "Bool":
            arms = [self.block(type_, scope, depth - 1) for _ in range(2)]
            return f"if ({name}) {{ {arms[0]} }} else {{ {arms[1]} }}"
        if kind == "Int" and self.functions:
            function, params, result = self.random.choice(self.functions)
            args = ", ".join(self.value(param, scope, depth - 1) for param in params)
            return match(f"{function}({args})", arm("{}", result))
        return self.recursing(name, type_, scope, depth)

    def recursing(self, unused, type_, scope, depth):
        carried, (first, _), (second, _) = self.fresh(type_), self.fresh(None), self.fresh(None)
        step, start = self.value(type_, [*scope, carried], depth - 1), self.value(type_, scope, 0)
        return f"""{{
          let {first} = fn(%n, {carried[0]}) {{
            if (%n == 0) {{ {carried[0]} }} else {{ {second}(%n - 1, {step}) }} }}
          and {second} = fn(%n, %x) {{ @second({unused}, {first})(%n, %x) }};
          {second}(2, {start}) }}"""

    def making(self, type_, scope, depth):
        kind, *parts = type_

        def of(wanted):
            return self.value(wanted, scope, depth - 1)

        def mapped():
            item = self.type(1)
            return f"@map({of(('fn', item, parts[0]))}, {of(('List', item))})"

        def function():
            param = self.fresh(parts[0])
            return f"fn({param[0]}) {{ {self.block(parts[1], [*scope, param], depth - 1)} }}"

        leaves = {
            "Int": lambda: str(self.random.randint(-3, 9)),
            "Bool": lambda: self.random.choice(["true", "false"]),
            "Tensor": lambda: f"aten.full([1024], {self.random.randint(1, 5)}.0)",
            "List": lambda: f"Cons({of(parts[0])}, Nil)" if self.random.random() < 0.8 else "Nil",
            "Option": lambda: f"Some({of(parts[0])})" if self.random.random() < 0.7 else "None",
            "Knot": lambda: "Loose",
            "Ref": lambda: f"ref({of(parts[0])})",
            "pair": lambda: f"({of(parts[0])}, {of(parts[1])})",
            "fn": function,
        }
        branches = {
            "Int": [
                lambda: f"({of(INT)} - {of(INT)})",
                lambda: f"@total({of(('List', INT))})",
                lambda: f"item_int(aten.mean({of(TENSOR)}))",
                lambda: f"({of(INT)} / 2)",
            ],
            "Bool": [lambda: f"({of(INT)} < {of(INT)})"],
            "Tensor": [
                lambda: f"aten.add({of(TENSOR)}, {of(TENSOR)})",
                lambda: f"aten.mul({of(TENSOR)}, 0.5)",
                lambda: f"aten.neg({of(TENSOR)})",
                lambda: f"aten.view({of(TENSOR)}, [-1])",
            ],
            "List": [
                lambda: f"Cons({of(parts[0])}, {of(type_)})",
                lambda: f"@twice({of(parts[0])}, {of(type_)})",
                lambda: f"@onto({of(type_)}, {of(type_)})",
                mapped,
            ],
            "Knot": [lambda: f"Knot({of(TENSOR)}, {of(('Ref', KNOT))})"],
        }
        return self.random.choice(branches[kind])() if depth > 0 and kind in branches else leaves[kind]()


@dataclass(eq=False)
class Box:
    """Any object: `tag` is a constructor, a function's name, `ref` or `weak`."""

    tag: str
    items: list


class Evaluator:
    """Runs a program as parsed. A ref is alive if a variable that is still to be used leads to it."""

    def __init__(self, program):
        self.program = program
        self.waiting = []

    def run(self):
        return self.plain(self.call("main", []))

    def plain(self, value):
        if isinstance(value, Box):
            return {value.tag: [self.plain(item) for item in value.items]}
        if isinstance(value, tuple):
            return [self.plain(item) for item in value]
        return value.tolist() if hasattr(value, "tolist") else value

    def call(self, name, args):
        body = self.program.functions[name].body
        return self.block(body, dict(zip(body.params, args, strict=True)))

    def block(self, block, values):
        for position, op in enumerate(block.ops):
            self.waiting.append((block, position + 1, values))
            values.update(zip(op.results, [self.op(op, values)], strict=False))
            self.waiting.pop()
        return self.read(block.results[0], values)

    def read(self, argument, values):
        if isinstance(argument, tuple):
            return tuple(self.read(item, values) for item in argument)
        if isinstance(argument, Name):
            return constant(argument)
        return values[argument] if isinstance(argument, Var) else argument

    def op(self, op, values):
        args = self.read(op.args, values)
        if op.is_kernel:
            return kernel(op.name)(*args)
        if op.name == "if":
            return self.block(op.blocks[not args[0]], values)
        if op.name == "match":
            arms = zip(args[1:], op.blocks, strict=True)
            return self.block(next(arm for pattern, arm in arms if self.fits(pattern, args[0])), values)
        if op.name == "ref_write":
            args[0].items[0] = args[1]
            return ()
        return {
            "call": lambda: self.call(args[0].name, args[1:]),
            "apply": lambda: self.call(args[0].tag, args),
            "construct": lambda: Box(args[0].name, args[1:]),
            "closure": lambda: Box(args[0].name, args[1:]),
            "member": lambda: Box(args[0].name, args[1].items),
            "tuple": lambda: args,
            "move": lambda: args[0],
            "field": lambda: args[0].items[args[1]],
            "project": lambda: args[0][args[1]],
            "ref": lambda: Box("ref", list(args)),
            "ref_read": lambda: args[0].items[0],
            "weak": lambda: Box("weak", args),
            "upgrade": lambda: (
                Box("Some", args[0].items) if self.lives(args[0].items[0]) else Box("None", [])
            ),
        }[op.name]()

    def fits(self, pattern, value):
        if pattern.name == "_":
            return True
        tag, items = ("", value) if isinstance(value, tuple) else (value.tag, value.items)
        return tag == pattern.name and all(map(self.fits, pattern.items, items))

    def lives(self, ref):
        pending, seen = [], set()
        for block, position, values in self.waiting:
            needed = [*block.returned, *(var for op in block.ops[position:] for var in op.uses)]
            pending += [values[var] for var in needed if var in values]
        while pending:
            value = pending.pop()
            if isinstance(value, tuple):
                pending += value
            elif isinstance(value, Box) and value.tag != "weak" and value not in seen:
                seen.add(value)
                pending += value.items
        return ref in seen
