"""Replace each tree of elementwise operators, row reductions and the like by one `lastuse.fused`.

A group grows backwards from its result, and takes in a value only if all of that value's readers are in
it. So nothing is computed twice, and no value inside a group reaches memory. The group runs where its
result was made; an operator moves down to there only if that keeps no more bytes alive.

It runs after the budget search, on tiles as well, and before results are written over operands.

For example,

    def @main(%x: Tensor[(4, 8), float32], %bias: Tensor[(8,), float32]) {
      let %sum: Tensor[(4, 8), float32] = aten.add.Tensor(%x, %bias);
      let %y: Tensor[(4, 8), float32] = aten.mul.Tensor(%sum, 0.5);
      %y
    }

becomes

      let %y: Tensor[(4, 8), float32] =
          lastuse.fused([%x, %bias], [4, 8], [0, 1], "load 0 0 1; load 1 _ 0; add 0 1; number 0.5; mul 2 3");
      %y
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush

from lastuse.analysis.liveness import Liveness
from lastuse.analysis.profile import Estimator, bytes_of
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes
from lastuse.ir.types import TensorType, dense_strides, tensor
from lastuse.passes.native.formulas import FUSED, Dims, Term, formula, is_float, load, loads, lower, reduces
from lastuse.passes.views import RESHAPE

_MOST_MEMBERS = 24
_SLACK_BYTES = 16 << 10
_FARTHEST = 64  # operations between a member and its group's result


def fuse(block: Block, operators: Operators, sizes: Sizes) -> Block:
    """Fuse the operations of a block. Nested blocks are left as they are."""
    return _Fuser(block, operators, sizes).run()


@dataclass(eq=False)
class _FusedGroup:
    """A set of operations that becomes one fused kernel.

    `space` is the result's type, or that with a last dimension of size 1 for reductions to run along.
    """

    root: int
    space: TensorType
    terms: dict[Var, Term] = field(default_factory=dict)
    members: set[int] = field(default_factory=set)
    kernels: int = 0  # the members that are not views
    missed_reduction: bool = False  # it could not take one in, which it might in a longer space


class _Fuser:
    """The fusion of one block, which grows a group from each root."""

    def __init__(self, block: Block, operators: Operators, sizes: Sizes) -> None:
        self._block, self._sizes = block, sizes
        self._liveness = Liveness(block, operators)
        self._aliases, self._facts = self._liveness.aliases, self._liveness.aliases.facts
        self._producers = {var: at for at, op in enumerate(block.ops) for var in op.results}
        self._readers: dict[Var, set[int]] = {var: {len(block.ops)} for var in block.returned}
        for position, op in enumerate(block.ops):
            for var in op.uses:
                self._readers.setdefault(var, set()).add(position)

    def run(self) -> Block:
        """Fuse every group but those that would raise the block's peak, so that the budget still holds."""
        groups = {group: self._emit(group) for group in self._groups()}
        if not groups:
            return self._block
        estimator = Estimator(self._liveness.operators)
        ceiling = estimator.profile(self._liveness, self._sizes).peak + _SLACK_BYTES
        while True:
            replaced = {at: ops * (at == group.root) for group, ops in groups.items() for at in group.members}
            placed = [(at, new) for at, op in enumerate(self._block.ops) for new in replaced.get(at, [op])]
            block = self._block.with_ops(op for _, op in placed)
            during = estimator.profile(estimator.liveness(block), self._sizes).during
            high = [at for (at, _), level in zip(placed, during, strict=True) if level > ceiling]
            raising = [
                group for group in groups if any(min(group.members) <= at <= group.root for at in high)
            ]
            if not raising:
                return block
            groups = {group: ops for group, ops in groups.items() if group not in raising}

    def _groups(self) -> Iterator[_FusedGroup]:
        taken: set[int] = set()
        for position in reversed(range(len(self._block.ops))):
            best = None
            for space in [] if position in taken else self._spaces(position):
                group = self._grow(position, space)
                best = group if best is None or group.kernels > best.kernels else best
                if not group.missed_reduction:
                    break
            if best and best.kernels > 1:
                taken |= best.members
                yield best

    def _spaces(self, position: int) -> list[TensorType]:
        op = self._block.ops[position]
        if len(op.results) != 1 or not is_float(op.result) or self._facts[position].is_view:
            return []
        type_ = op.result.tensor
        if not type_.has_strides(dense_strides(type_.shape, type_.order)):
            return []
        longer = tensor(type_.dtype, (*type_.shape, 1), order=(*type_.order, type_.rank))
        return [type_, longer] if type_.rank else [longer]

    def _grow(self, root: int, space: TensorType) -> _FusedGroup:
        group, result = _FusedGroup(root, space), self._block.ops[root].result
        dims = tuple(dim if dim < result.tensor.rank else None for dim in space.order)
        wanted: dict[Var, set[Dims]] = {result: {load(result, dims).dims}}
        waiting = [-root]
        while waiting and len(group.members) < _MOST_MEMBERS:
            position = -heappop(waiting)
            term = self._term(position, group, wanted)
            if term is None:
                group.missed_reduction |= reduces(self._block.ops[position])
                continue
            group.terms[self._block.ops[position].result] = term
            group.members.add(position)
            group.kernels += not self._facts[position].is_view
            for item in loads(term):
                if item.var not in wanted and item.var in self._producers:
                    heappush(waiting, -self._producers[item.var])
                wanted.setdefault(item.var, set()).add(item.dims)
        return group

    def _term(self, position: int, group: _FusedGroup, wanted: dict[Var, set[Dims]]) -> Term | None:
        op = self._block.ops[position]
        if len(op.results) != 1 or len(wanted[op.result]) != 1:
            return None
        (dims,) = wanted[op.result]
        if position != group.root:
            if not (self._readers[op.result] <= group.members and self._may_move(position, group, wanted)):
                return None
            extents = (group.space.shape[dim] for dim in group.space.order[:-1])
            repeated = any(dim is None and size != 1 for dim, size in zip(dims, extents, strict=False))
            if repeated and not self._facts[position].is_view:
                return None
        return lower(op, dims)

    def _may_move(self, position: int, group: _FusedGroup, read: dict[Var, set[Dims]]) -> bool:
        op, aliases = self._block.ops[position], self._aliases
        if self._facts[position].is_view:
            return aliases.is_plain(op.result)
        if group.root - position > _FARTHEST:
            return False
        passed = [
            self._facts[other]
            for other in range(position + 1, group.root)
            if other not in group.members and not self._facts[other].is_view
        ]
        if not all(facts.is_pure for facts in passed):
            return False
        kept = set(aliases.roots_of(op.operands)) - set(aliases.roots_of(read))
        dying = [root for root in kept if self._liveness.dies.get(root, group.root) < group.root]
        return not passed or sum(bytes_of(root, self._sizes) for root in dying) <= bytes_of(
            op.result, self._sizes
        )

    def _emit(self, group: _FusedGroup) -> list[Op]:
        op, space = self._block.ops[group.root], group.space
        operands, text = formula(op.result, group.terms)
        builder = Builder(op.source)
        made = op.result if space is op.result.type else op.result.with_type(space)
        builder.define(made, FUSED, operands, space.shape, space.order, text)
        if made is not op.result:
            builder.define(op.result, RESHAPE, made, op.result.tensor.shape)
        return builder.ops
