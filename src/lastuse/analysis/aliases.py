"""Alias and escape analysis: which variables share storage, and which storage other code can reach.

A storage is named by its *root*: the variable that allocated it, or through which it entered the block. A
root has *escaped* if code outside the analysis may hold it or see its layout. Nothing is written over an
escaped root, and all escaped roots are assumed to overlap.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Facts, Operators
from lastuse.ir.types import TensorType, is_tensor


class Aliases:
    """The storage roots of each variable in a block.

    `outer` describes the variables that the block takes from around it; without it each is a root.
    """

    def __init__(self, block: Block, operators: Operators, outer: Aliases | None = None) -> None:
        self._outer = outer
        self._roots: dict[Var, tuple[Var, ...]] = {}
        self._partial: set[Var] = set()
        self._escaped: set[Var] = set()
        self.facts: list[Facts] = [op.facts or facts_of(op, operators) for op in block.ops]
        self.writers: dict[Var, list[int]] = {}
        self.reads: list[tuple[Var, ...]] = []  # for each operation, the roots of all that it uses
        for position, (op, facts) in enumerate(zip(block.ops, self.facts, strict=True)):
            self.reads.append(self.roots_of(op.uses))
            self._add(position, op, facts)

    def _add(self, position: int, op: Op, facts: Facts) -> None:
        if facts.writes or facts.escapes:
            for root in self.roots_of(facts.writes):
                self.writers.setdefault(root, []).append(position)
            self._escaped.update(self.roots_of(facts.escapes))
        if facts.allocates:
            for var in op.results:
                if type(var.type) is TensorType or is_tensor(var.type):
                    self._roots[var] = (var,)
            if facts.views or facts.opaque:
                self._escaped.update(op.results, self.roots_of(facts.views))
            return
        if not facts.views:  # the caller lends these, as it does the inputs
            self._escaped.update(op.results)
            return
        roots = self.roots_of(facts.views)
        whole = facts.whole and all(map(self.is_whole, facts.views))
        for result in op.results:
            self._roots[result] = roots
            if not whole:
                self._partial.add(result)

    def roots(self, var: Var) -> tuple[Var, ...]:
        """Return the roots of the storage that a variable may refer to. A non-tensor has none."""
        found = self._roots.get(var)
        if found is not None:
            return found
        if self._outer is not None:
            return self._outer.roots(var)
        return (var,) if is_tensor(var.type) else ()

    def roots_of(self, values: Iterable[Var]) -> tuple[Var, ...]:
        """Return the roots of several variables, each once."""
        found: tuple[Var, ...] = ()
        if type(values) is not tuple or len(values) > 4:
            return tuple({root: None for var in values for root in self.roots(var)})
        for var in values:  # nearly always there are few, for which this is quicker
            found += self._roots.get(var) or self.roots(var)
        return found if len(found) < 2 or len(set(found)) == len(found) else tuple(dict.fromkeys(found))

    def is_whole(self, var: Var) -> bool:
        """Return whether `var` has each element of its root exactly once."""
        if var in self._roots or self._outer is None:
            return var not in self._partial
        return self._outer.is_whole(var)

    def has_escaped(self, root: Var) -> bool:
        """Return whether code outside the analysis may hold this storage or see its layout."""
        return root in self._escaped or (self._outer is not None and self._outer.has_escaped(root))

    def is_plain(self, var: Var) -> bool:
        """Return whether a copy could replace `var`: its storage is never written and has not escaped."""
        return not any(root in self.writers or self.has_escaped(root) for root in self.roots(var))


@lru_cache(maxsize=2)
def aliases_in(block: Block, operators: Operators) -> Aliases:
    """Return a block's aliases. They are cached, since most passes leave a block as it is."""
    return Aliases(block, operators)


def facts_of(op: Op, operators: Operators) -> Facts:
    """Return the facts of a kernel, or of everything inside a structural operation."""
    if op.is_kernel:
        return operators.facts(op)
    found: Facts = op.facts or _structural_facts(op, operators)
    if all(inner.facts for block in op.blocks for inner in block.ops):  # so that none of them can change
        op.facts = found
    return found


def _structural_facts(op: Op, operators: Operators) -> Facts:
    outside = [var for var in op.uses if is_tensor(var.type)]
    if op.name not in ("for", "while", "if"):
        return Facts(writes=tuple(outside), ordered=True, escapes=tuple(outside), opaque=True)
    inner = [(block, Aliases(block, operators)) for block in op.blocks]
    returned = {root for block, aliases in inner for root in aliases.roots_of(block.returned)}
    return Facts(
        views=tuple(var for var in outside if var in returned),
        writes=tuple(var for var in outside if any(var in aliases.writers for _, aliases in inner)),
        ordered=any(facts.ordered for _, aliases in inner for facts in aliases.facts),
        escapes=tuple(var for var in outside if any(aliases.has_escaped(var) for _, aliases in inner)),
        opaque=op.name == "if",  # an arm may give one tensor for two results
    )
