"""Rematerialise values: drop them while they are idle, and recompute them when they are next read.

A value is recomputed only from tensors that nothing has changed meanwhile, and only by calls that
`Operators.repeatable` allows. `plan/` decides how much must be freed, and where.

For example,

    def @main(%x: Tensor[(64, 64), float32]) {
      let %a: Tensor[(64, 64), float32] = aten.sin.default(%x);
      let %b: Tensor[(64, 64), float32] = aten.mm.default(%a, %x);
      let %c: Tensor[(64, 64), float32] = aten.mm.default(%b, %b);
      let %d: Tensor[(64, 64), float32] = aten.mul.Tensor(%c, %a);
      %d
    }

becomes, if `%a` is dropped after its first reader,

      let %a: Tensor[(64, 64), float32] = aten.sin.default(%x);
      let %b: Tensor[(64, 64), float32] = aten.mm.default(%a, %x);
      let %c: Tensor[(64, 64), float32] = aten.mm.default(%b, %b);
      let %a_again: Tensor[(64, 64), float32] = aten.sin.default(%x);
      let %d: Tensor[(64, 64), float32] = aten.mul.Tensor(%c, %a_again);
      %d
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise
from math import inf

from lastuse.analysis.liveness import Liveness
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.sizes import Sizes

HORIZON = 8  # a value untouched for this many operations on each side is idle
_LONGEST_CHAIN = 48
_SMALL = 8  # a value this many times smaller than the one to save is simply held


class Recomputer:
    """The rematerialisation of one block: which values to drop, and how to recompute them."""

    def __init__(self, liveness: Liveness, sizes: Sizes) -> None:
        self._liveness, self._sizes, self._ops = liveness, sizes, liveness.block.ops
        self._aliases, self._operators = liveness.aliases, liveness.operators
        self._repeatable = cache(liveness.operators.repeatable)
        self._cost = partial(liveness.operators.seconds, sizes=sizes)
        self._producer = {var: at for at, op in enumerate(self._ops) for var in op.results}
        self._size = {root: self._operators.held_bytes(root, sizes) for root in liveness.born}
        self._touches: dict[Var, list[int]] = defaultdict(list)  # where a root is made or its data is read
        for position, op in enumerate(self._ops):
            if not self._aliases.facts[position].is_view:
                for root in self._aliases.roots_of(op.uses + op.results):
                    self._touches[root].append(position)

    def idle(self, horizon: int) -> list[int]:
        """Return, for each operation, the bytes alive but not touched within `horizon` operations."""
        changes = [0] * (len(self._ops) + 1)
        for root, size in self._size.items():
            touches = [*self._touches[root], *([len(self._ops) + horizon] if self.is_returned(root) else [])]
            for first, second in pairwise(touches):
                if second - first > 2 * horizon + 1:
                    changes[first + horizon + 1] += size
                    changes[second - horizon] -= size
        return list(accumulate(changes))[:-1]

    def is_returned(self, root: Var) -> bool:
        """Return whether a root outlives the block, and so cannot be dropped."""
        return self._liveness.dies[root] == len(self._ops)

    def is_read(self, root: Var, positions: range) -> bool:
        """Return whether an operation at one of these positions reads the root's data or defines it."""
        touches = self._touches[root]
        return bisect_left(touches, positions.start) != bisect_left(touches, positions.stop)

    def last_read(self, root: Var, latest: int) -> int:
        """Return the last position up to `latest` at which the root is read or defined."""
        return self._touches[root][bisect_right(self._touches[root], latest) - 1]

    @cached_property
    def remakeable(self) -> dict[Var, int]:
        """The roots that can be recomputed, each with the position at which an input of it changes."""
        found, aliases = dict[Var, int](), self._aliases
        for position, op in enumerate(self._ops):
            again, facts = op.is_kernel and self._repeatable(op), aliases.facts[position]
            if not again:
                for root in aliases.roots_of(op.results):
                    found.pop(root, None)
            elif not facts.views and not any(
                map(aliases.has_escaped, read := aliases.roots_of(again.operands))
            ):
                writers = (at for root in read for at in aliases.writers.get(root, ()) if at > position)
                made = [var for var in again.results if var in self._size and aliases.is_plain(var)]
                found.update(dict.fromkeys(made, min(writers, default=len(self._ops))))
        return {root: until for root, until in found.items() if not self.is_returned(root)}

    def remake(
        self, stretches: Mapping[int, set[Var]], apart: Mapping[int, set[Var]] | None = None
    ) -> tuple[Block, dict[Var, Var]]:
        """Rewrite the block so that each stretch recomputes its roots once, when it first reads them.

        A stretch runs from one position in `stretches` to the next. The operations in `apart` share a second
        set of copies, of the roots that it gives for each. Also returns the original of each copy in the
        first set.
        """
        ops: list[Op] = []
        copies: dict[Var, Var] = {}
        others: dict[Var, Var] = {}
        originals: dict[Var, Var] = {}
        gone: set[Var] = set()
        expiries = set(self.remakeable.values())
        for position, op in enumerate(self._ops):
            if position in stretches:
                originals.update((new, old) for old, new in copies.items())
                gone = self._lasting(stretches[position], position)
                copies = {
                    old: new for old, new in copies.items() if gone.isdisjoint(self._aliases.roots(old))
                }
                others = dict(copies)
            if apart and position in apart:
                ops.append(self._reading_again(op, self._lasting(apart[position], position), others, ops))
            else:
                ops.append(self._reading_again(op, gone, copies, ops) if gone or copies else op)
            if position in expiries:
                gone = self._lasting(gone, position + 1) | gone.intersection(copies)
        originals.update((new, old) for old, new in copies.items())
        return self._liveness.block.with_ops(ops), originals

    def _lasting(self, roots: set[Var], position: int) -> set[Var]:
        return {root for root in roots if self.remakeable[root] >= position}

    def ops_to_remake(
        self, root: Var, needed_at: int, is_held: Callable[[Var], bool], seconds: float = inf
    ) -> list[int] | None:
        """Find the operations that recompute `root` at `needed_at`, from small values and held ones.

        Returns their positions, or None if that is impossible or would take more than `seconds`.
        """
        chain: set[int] = set()
        stack = [(root, needed_at)]
        while stack:
            var, reader = stack.pop()
            bases = self._aliases.roots(var)
            if var is not root and all(is_held(base) or self._is_small(base, root) for base in bases):
                if any(self._written_between(base, reader, needed_at) for base in bases):
                    return None
                continue
            position = self._producer[var]
            op = self._ops[position]
            again = op.is_kernel and self._aliases.is_plain(var) and self._repeatable(op)
            if not again or var not in again.results:
                return None
            if position not in chain:
                chain.add(position)
                if len(chain) > _LONGEST_CHAIN or (seconds := seconds - self._cost(again)) < 0:
                    return None
                stack += [(operand, position) for operand in again.operands]
        return sorted(chain)

    def _is_small(self, base: Var, root: Var) -> bool:
        return self._liveness.born.get(base, -1) < 0 or self._size[base] * _SMALL <= self._size[root]

    def _written_between(self, root: Var, first: int, last: int) -> bool:
        writers = self._aliases.writers.get(root, [])
        escaped = self._aliases.has_escaped(root)
        return escaped or bisect_left(writers, first) != bisect_right(writers, last)

    def seconds(self, chain: Iterable[int]) -> float:
        """Return the modelled time of repeating the calls at these positions."""
        calls = (self._ops[position] for position in chain)
        return sum(self._cost(self._repeatable(op) or op) for op in calls)

    def regenerate(self, least_bytes: int) -> Block:
        """Recompute, for each reader, the large values that come cheaply from small ones: masks, say."""
        before: dict[int, set[int]] = defaultdict(set)
        for root, size in self._size.items():
            readers = self._touches[root][1:]
            if size >= least_bytes and len(readers) > 1 and self._liveness.born[root] >= 0:
                kernels = [at for at in readers if self._ops[at].is_kernel]
                seconds = 0 if self.is_returned(root) else self.seconds(kernels) / len(readers)
                chain = self.ops_to_remake(root, readers[-1], lambda _: False, seconds)
                if chain:
                    for reader in readers:
                        before[reader].update(chain)
        if not before:
            return self._liveness.block
        ops: list[Op] = []
        for position, op in enumerate(self._ops):
            gone = {var for at in before.get(position, ()) for var in self._ops[at].results}
            ops.append(self._reading_again(op, gone, {}, ops) if gone else op)
        return self._liveness.block.with_ops(ops)

    def evict(
        self, position: int, horizon: int, wanted_bytes: int, group_bytes: int, most_price: float = inf
    ) -> Block:
        """Free `wanted_bytes` at `position`, at the least cost a byte, and for at most `most_price` a byte.

        Values that are made from each other come back together, so a group costs more the further it
        exceeds `group_bytes`.
        """
        held = {
            root
            for root, born in self._liveness.born.items()
            if 0 <= born <= position < self._liveness.dies[root]
        }
        gone = self._choose(self.waiting(position, horizon), held, wanted_bytes, group_bytes, most_price)
        return self.without(gone, position, {}) if gone else self._liveness.block

    def waiting(self, position: int, horizon: int) -> dict[Var, int]:
        """Map each root that is idle at `position` to the position of its next reader."""
        next_read: dict[Var, int] = {}
        for root, born in self._liveness.born.items():
            if 0 <= born <= position < self._liveness.dies[root] and not self.is_returned(root):
                touches = self._touches[root]
                later = bisect_left(touches, position - horizon)
                if later < len(touches) and touches[later] > position + horizon:
                    next_read[root] = touches[later]
        return next_read

    def without(self, gone: set[Var], position: int, reads: Mapping[Var, Op]) -> Block:
        """Rewrite the block so that the roots that are `gone` are not held beyond `position`.

        Each is restored by its operation in `reads` if it has one, and is otherwise recomputed.
        """
        ops = list(self._ops[: position + 1])
        copies: dict[Var, Var] = {}
        for later in range(position + 1, len(self._ops)):
            op = self._ops[later]
            wanted = [root for root in self._aliases.reads[later] if root in gone]
            if wanted and self._aliases.facts[later].is_view:
                continue  # a view of something that is gone is made when it is read, not before
            for root in wanted:
                if root in reads and root not in copies:
                    ops.append(reads[root])
                    copies[root] = reads[root].result
            ops.append(self._reading_again(op, gone, copies, ops))
        return self._liveness.block.with_ops(ops)

    def _choose(
        self,
        next_read: dict[Var, int],
        held: set[Var],
        wanted_bytes: int,
        group_bytes: int,
        most_price: float,
    ) -> set[Var]:
        """The roots that are made again: those evicted, and the dead ones that they are made from."""
        groups: dict[Var, set[Var]] = {}
        neighbours: dict[Var, set[Var]] = defaultdict(set)  # roots that are made again from a held one
        queue = [(0.0, rank, root) for rank, root in enumerate(next_read)]
        while queue and wanted_bytes > 0:
            _, rank, root = heapq.heappop(queue)
            seconds = most_price * max(self._size[root], 1)
            chain = self.ops_to_remake(
                root, next_read[root], lambda base: base in held or base in groups, seconds
            )
            if chain is None or not self._size[root]:
                continue
            read = {base for at in chain for base in self._aliases.roots_of(self._ops[at].operands)}
            made = {root, *(base for base in read if base not in held and not self._is_small(base, root))}
            joined = [groups[base] for base in (*read, *neighbours[root]) if base in groups]
            group = made.union(*joined)
            weight = sum(self._size[base] for base in group if base in next_read)
            price = self.seconds(chain) / self._size[root] * (1 + (weight / max(group_bytes, 1)) ** 2)
            if queue and price > queue[0][0]:
                heapq.heappush(queue, (price, rank, root))
                continue
            held.discard(root)
            groups.update(dict.fromkeys(group, group))
            for base in read & held:
                if not self._is_small(base, root):
                    neighbours[base].add(root)
            wanted_bytes -= self._size[root]
        return set(groups)

    def _reading_again(self, op: Op, gone: set[Var], copies: dict[Var, Var], ops: list[Op]) -> Op:
        """Make `op` read new copies of the roots that are `gone`, appending their calls to `ops`."""
        chain: set[int] = set()
        stack = list(op.uses)
        while stack:
            var = stack.pop()
            if (
                var not in copies
                and not gone.isdisjoint(self._aliases.roots(var))
                and self._producer[var] not in chain
            ):
                chain.add(self._producer[var])
                stack += self._ops[self._producer[var]].operands
        for at in sorted(chain):
            again = self._repeatable(self._ops[at])
            assert again is not None
            fresh = tuple(
                Var(var.name if var.recomputed else f"{var.name}_again", var.type, recomputed=True)
                for var in again.results
            )
            ops.append(again.with_operands(map(copies.get, again.operands, again.operands), fresh))
            ops[-1].kind = again.kind
            pairs = zip(again.results, fresh, strict=True)
            copies.update({old: new for old, new in pairs if gone.intersection(self._aliases.roots(old))})
        return op.substitute(copies)
