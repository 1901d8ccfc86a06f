"""Cut straight runs of kernels out of a program, so that the planner can treat each as a model.

Assumes a program without releases. A stretch has two or more kernels that give tensors, and becomes a
call of an extern, which borrows its inputs. Reads of fields and arithmetic that stand between the
kernels, and need none of their results, are moved in front of it.

For example,

    def @main(%x: Tensor) {
      let %a: Tensor = aten.sin.default(%x);
      let %b: Tensor = aten.cos.default(%a);
      %b
    }

becomes

      let %stretch_1: (Tensor,) = extern(@stretch_1, %x);
      let %b: Tensor = project(%stretch_1, 0);
      %b
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from lastuse.ir.nodes import Block, Function, Global, Op, Program, Var, map_blocks
from lastuse.ir.types import INT, FunctionType, TensorType, TupleType, is_tensor

_READS = ("field", "project")


@dataclass(frozen=True)
class Stretch:
    """A straight run of kernels, as a function of its own.

    `function` is flat, and its parameters are variables of the function that it was cut from.
    """

    function: Function
    home: str


def cut_stretches(
    program: Program, can_plan: Callable[[Op], bool], everywhere: bool
) -> tuple[Program, dict[str, Stretch]]:
    """Replace each stretch by a call of an extern, and return the stretches by name.

    Unless `everywhere`, only kernels that a tensor with an annotated shape flows into are taken.
    """
    taken = {*program.functions, *program.externs}
    names = (name for number in count(1) if (name := f"stretch_{number}") not in taken)
    cutter = _Cutter(can_plan, everywhere, names)
    program = program.map_functions(cutter.function)
    externs = {name: _signature(stretch.function.body) for name, stretch in cutter.stretches.items()}
    return replace(program, externs={**program.externs, **externs}), cutter.stretches


def _signature(body: Block) -> FunctionType:
    return FunctionType(
        tuple(var.type for var in body.params), TupleType(tuple(var.type for var in body.results))
    )


@dataclass
class _Cutter:
    """The walk that replaces each stretch by a call, and collects them."""

    can_plan: Callable[[Op], bool]
    everywhere: bool
    names: Iterator[str]
    stretches: dict[str, Stretch] = field(default_factory=dict)
    _known: set[Var] = field(default_factory=set)
    _home: str = ""

    def function(self, function: Function) -> Function:
        self._known, self._home = set(), function.name
        return function.with_body(self._block(function.body))

    def _block(self, block: Block) -> Block:
        last_use = {var: position for position, op in enumerate(block.ops) for var in op.uses}
        last_use.update(dict.fromkeys(block.returned, len(block.ops)))
        ops: list[Op] = []
        run: list[Op] = []
        made: set[Var] = set()
        for position, op in enumerate(block.ops):
            if self._belongs(op):
                run.append(op)
                made.update(op.results)
            elif (op.name in _READS or op.name.startswith("py.")) and made.isdisjoint(op.uses):
                ops.append(op)
            else:
                ops += self._cut(run, {var for var in made if last_use.get(var, -1) >= position})
                run, made = [], set()
                if op.name == "expect":
                    self._known.update(op.operands)
                ops.append(map_blocks(op, self._block))
        return block.with_ops([*ops, *self._cut(run, made.intersection(block.returned))])

    def _belongs(self, op: Op) -> bool:
        if not (op.is_kernel and op.results and all(is_tensor(var.type) for var in op.results)):
            return False
        if not (all(map(self._can_pass, op.operands)) and self.can_plan(op)):
            return False
        known = any(var in self._known or isinstance(var.type, TensorType) for var in op.operands)
        if known:
            self._known.update(op.results)
        return known or self.everywhere

    def _can_pass(self, var: Var) -> bool:
        """An `Int` can change shapes, and each new `Float` would need a plan of its own."""
        return is_tensor(var.type) or (self.everywhere and var.type == INT)

    def _cut(self, run: Sequence[Op], needed: set[Var]) -> Sequence[Op]:
        results = tuple(var for op in run for var in op.results if var in needed)
        if len(run) < 2 or not results:
            return run
        name, source = next(self.names), run[0].source
        inputs = Block((), tuple(run)).free
        self.stretches[name] = Stretch(
            Function("main", Block(inputs, tuple(run), results), frozenset(inputs)), self._home
        )
        together = Var(name, TupleType(tuple(var.type for var in results)))
        reads = [
            Op("project", (together, at), results=(var,), source=source) for at, var in enumerate(results)
        ]
        return [Op("extern", (Global(name), *inputs), results=(together,), source=source), *reads]
