"""Thunks, which make a large result from small values when it is read, as logits from a hidden state."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from lastuse.analysis.aliases import Aliases
from lastuse.analysis.profile import bytes_of
from lastuse.engines import build_runner
from lastuse.ir.nodes import Block, Function, Op, Program, Var
from lastuse.ir.runner import Runner
from lastuse.ir.sizes import Sizes, symbol
from lastuse.ir.types import SizeType, TensorType
from lastuse.ops.facts import facts, repeatable
from lastuse.passes.release import release

_LEAST_BYTES = 64 << 10
_SMALL = 4  # a value this many times smaller than the result may be held in its place
_MOST_KERNELS = 8  # that are not views
_MOST_COPIED = 8 << 20


@dataclass(frozen=True, eq=False)
class Thunk:
    """Operations that make `result` from `inputs` and the value of each of the `symbols`.

    The `small` inputs are worth a copy at every call, to keep them from changing.
    """

    result: Var
    ops: tuple[Op, ...]
    inputs: tuple[Var, ...]
    symbols: tuple[str, ...]
    small: frozenset[Var]

    @cached_property
    def runner(self) -> Runner:
        """The operations as a function of the symbols' values and the inputs."""
        params = (*(Var(name, SizeType(symbol(name))) for name in self.symbols), *self.inputs)
        function = Function("main", Block(params, self.ops, (self.result,)), frozenset(params))
        return build_runner(Program({"main": release(function)}), "interp")


def find_thunk(result: Var, forward: Block, aliases: Aliases, sizes: Sizes) -> Thunk | None:
    """Find a thunk for a result. There is none if that is small, or takes much work or memory to make."""
    if not _has_known_size(result) or (size := bytes_of(result, sizes)) < _LEAST_BYTES:
        return None
    ops: list[Op] = []
    wanted, held, held_bytes = {result}, list[Var](), 0
    for op in reversed(forward.ops):
        if wanted.isdisjoint(op.results):
            continue
        made = [var for var in op.results if var in wanted]
        roots = aliases.roots_of(made)
        if not all(map(aliases.is_plain, made)) or not all(map(_has_known_size, (*made, *roots))):
            return None
        root_bytes = sum(bytes_of(root, sizes) for root in roots)
        if _SMALL * root_bytes <= size and not any(root in forward.params for root in roots):
            held += made
            held_bytes += root_bytes
        elif op.is_kernel and repeatable(op) is op:
            ops.append(op)
            wanted.update(op.operands)
        else:
            return None
    given = [var for var in forward.params if var in wanted]
    kernels = sum(not facts(op).is_view for op in ops)
    if _SMALL * held_bytes > size or kernels > _MOST_KERNELS or not all(map(aliases.is_plain, given)):
        return None
    most = min(size // _SMALL, _MOST_COPIED)
    small = frozenset(var for var in (*given, *held) if 0 < bytes_of(var, sizes) <= most)
    return Thunk(result, tuple(reversed(ops)), (*given, *held), tuple(sizes), small)


def _has_known_size(var: Var) -> bool:
    return isinstance(var.type, TensorType) and not var.type.depends_on_data
