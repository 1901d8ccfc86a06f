"""Functionalise in-place operations on temporaries, so that later passes can move and tile them.

Assumes that in-place operations have no results, so that later reads name the tensor that was changed. A
whole storage is treated, or a piece that was split from one, and only if no other view of the same elements
is read afterwards. `in_place.py` undoes this wherever it still pays.

For example,

    def @main(%x: Tensor[(8,), float32]) {
      let %y: Tensor[(8,), float32] = aten.sin.default(%x);
      aten.relu_.default(%y);
      %y
    }

becomes

      let %y: Tensor[(8,), float32] = aten.sin.default(%x);
      let %y_1: Tensor[(8,), float32] = aten.relu.default(%y);
      %y_1
"""

from __future__ import annotations

from dataclasses import replace

from lastuse.analysis.liveness import Liveness
from lastuse.ir.builder import dense
from lastuse.ir.nodes import Argument, Block, Op, Var
from lastuse.ir.operators import Operators
from lastuse.passes.dead_code import remove_dead_code
from lastuse.passes.views import simplify_views

_SPLITS = frozenset("split split_with_sizes chunk unbind unsafe_split unsafe_split_with_sizes".split())
_COPY, _SLICE, _NARROW = "aten.copy_.default", "aten.slice.Tensor", "aten.narrow.default"
_MOST_ASSIGNMENTS = 4  # a tensor that is filled in more steps is left as it is


def purify(block: Block, operators: Operators) -> Block:
    """Replace each in-place call on a whole temporary by its out-of-place form."""
    return _Purifier(block, operators, with_pieces=False).run()


def purify_pieces(block: Block, operators: Operators) -> Block:
    """Also functionalise in-place calls on the pieces of a split, and assignments to slices.

    A piece has gaps and its copy has none, so vectorised kernels may round some elements differently.
    """
    writes = {var for op in block.ops if op.is_kernel and not op.results for var in op.operands[:1]}
    if not any(writes.intersection(op.results) for op in block.ops if _is_split(op) or _bounds(op)):
        return block
    purified = _Purifier(block, operators, with_pieces=True).run()
    return simplify_views(remove_dead_code(purified, operators), operators)


def _is_split(op: Op) -> bool:
    return op.name.startswith("aten.") and op.name.split(".")[1] in _SPLITS


def _bounds(op: Op) -> tuple[Argument, ...] | None:
    """The dimension, start, end and step of a slice, unless they depend on data."""
    if op.name not in (_SLICE, _NARROW) or len(op.operands) != 1:
        return None
    dim = op.args[1] % op.result.tensor.rank
    if op.name == _SLICE:
        return (dim, *op.args[2:])
    start, length = op.args[2:]
    return (dim, start, start + length, 1) if isinstance(start, int) and start >= 0 else None


class _Purifier:
    """One walk over a block."""

    def __init__(self, block: Block, operators: Operators, with_pieces: bool) -> None:
        self._block, self._operators, self._with_pieces = block, operators, with_pieces
        self._liveness = Liveness(block, operators)
        self._aliases = self._liveness.aliases
        self._last_use = {var: at for at, op in enumerate(block.ops) for var in op.uses}
        self._last_use.update(dict.fromkeys(block.returned, len(block.ops)))
        self._returned = self._aliases.roots_of(block.returned)
        self._producers: dict[Var, Op] = {}
        self._views: dict[Var, list[Var]] = {}  # of each root, those made so far
        self._pieces: dict[Var, Var] = {}  # of each view, the piece of a split that it lies in

    def run(self) -> Block:
        block = self._block
        if not self._aliases.writers:
            return block
        renamed: dict[Var, Var] = {}
        ops: list[Op] = []
        for position, op in enumerate(block.ops):
            plain = self._plain(op, position) if op.is_kernel and not op.results else None
            if plain and self._is_alone(target := plain.args[0], position):
                fresh = target.with_type(dense(target.tensor) if target in self._pieces else target.type)
                ops.append(replace(plain.substitute(renamed), results=(fresh,)))
                renamed[target] = fresh
            else:
                ops.append(op.substitute(renamed))
                self._note(op, position)
        return Block(block.params, tuple(ops), Block((), (), block.results).substitute(renamed).results)

    def _plain(self, op: Op, position: int) -> Op | None:
        """The call that returns its first operand as `op` leaves it."""
        if op.name != _COPY or not self._with_pieces:
            return self._operators.plain_form(op) if len(self._aliases.facts[position].writes) == 1 else None
        base, slices = op.args[0], list[tuple[Argument, ...]]()
        while base in self._producers and (bounds := _bounds(self._producers[base])):
            base = self._producers[base].args[0]
            slices.insert(0, bounds)
        is_rare = len(self._aliases.writers[self._aliases.roots(base)[0]]) <= _MOST_ASSIGNMENTS
        if slices and is_rare and op.args[1].tensor.device == base.tensor.device:
            return Op("lastuse.assign", (base, op.args[1], tuple(slices)), source=op.source)
        return None

    def _is_alone(self, target: Var, position: int) -> bool:
        """Whether its elements are the block's own, and are read through no other view from here on."""
        is_piece = self._pieces.get(target) is target
        if not is_piece and not self._liveness.may_overwrite(target):
            return False
        apart = set(self._producers[target].results) - {target} if is_piece else set()
        views = self._views.get(self._aliases.roots(target)[0], ())
        others = (var for var in views if var is not target and self._pieces.get(var) not in apart)
        return all(self._last_use.get(var, -1) <= position for var in others)

    def _note(self, op: Op, position: int) -> None:
        facts = self._aliases.facts[position]
        for var in op.results:
            self._producers[var] = op
            for root in self._aliases.roots(var):
                self._views.setdefault(root, []).append(var)
        if self._with_pieces and _is_split(op) and self._liveness.may_overwrite(op.args[0]):
            if self._aliases.roots(op.args[0])[0] not in self._returned:
                self._pieces.update({var: var for var in op.results})
        elif facts.is_view and facts.views[0] in self._pieces:
            self._pieces.update(dict.fromkeys(op.results, self._pieces[facts.views[0]]))
