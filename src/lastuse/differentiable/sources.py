"""Find which of a call's results are made from which others, as a loss is from the logits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from lastuse.analysis.aliases import Aliases
from lastuse.ir.nodes import Block, Var


def sources_of(results: Mapping[int, Var], forward: Block, aliases: Aliases) -> dict[int, tuple[int, ...]]:
    """For each result by its position, those that it is made from. Each comes after all of its sources.

    The answer may have too many, since a program does not show where the model detached a tensor.
    """
    own: dict[Var, set[int]] = defaultdict(set)
    for position, var in results.items():
        own[var].add(position)
    behind: dict[Var, frozenset[int]] = defaultdict(frozenset)
    made, written = dict[Var, int](), dict[Var, int]()  # the step at which each last changes

    def sources(var: Var) -> frozenset[int]:
        return behind[var].union(*(behind[root] for root in aliases.roots(var)))

    for step, (op, facts) in enumerate(zip(forward.ops, aliases.facts, strict=False)):
        found = frozenset[int]().union(*map(sources, op.uses), *(own.get(var, ()) for var in op.uses))
        for var in op.results:
            behind[var], made[var] = found, step
        for root in aliases.roots_of(facts.writes):
            behind[root], written[root] = behind[root] | found, step

    def finished(position: int) -> tuple[int, int]:
        var = results[position]
        step = made.get(var, -1)
        return max([step, *(written.get(root, -1) for root in aliases.roots(var))]), step

    order = sorted(results, key=finished)
    return {
        position: tuple(sorted(sources(results[position]).intersection(order[:rank])))
        for rank, position in enumerate(order)
    }
