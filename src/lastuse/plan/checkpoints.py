"""Gradient checkpointing: cut forward at its narrowest points, and run each stretch again in backward.

That takes the least memory that one more forward can. What the limit leaves over then goes to holding the
values that are dearest to make again. Nothing is made a third time.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise
from math import inf

import numpy as np

from lastuse.ir.cut import find_cut
from lastuse.ir.nodes import Var
from lastuse.passes.recompute import HORIZON
from lastuse.plan.profiled import ProfiledBlock

_SMALL_SHARE = 16  # small values are simply held, in one such part of the limit
_FINER = 0.7  # each length of stretch that is tried, as a share of the last
_LENGTHS = 14


def checkpointed(profiled: ProfiledBlock, limit: int, tile_bytes: int | None) -> ProfiledBlock:
    """Rewrite a training program so that backward recomputes what lies between checkpoints.

    With `tile_bytes`, what an operation and its neighbours work on is assumed to be tiled to that size.
    """
    recomputer, size, born = profiled.recomputer, profiled.root_bytes, profiled.liveness.born
    idle = recomputer.idle(HORIZON)
    turn = max(range(len(idle)), key=lambda at: (idle[at], at))
    small, near = profiled.small_bytes(limit // _SMALL_SHARE), range(turn - HORIZON, turn + HORIZON + 1)
    forward = [
        root
        for root in recomputer.remakeable
        if born[root] < turn and size[root] > small and not recomputer.is_read(root, near)
    ]
    saved = [root for root in forward if profiled.liveness.dies[root] > turn]
    if not saved:
        return profiled
    gone = set(forward) - _Checkpoints(profiled, forward, saved, turn).best()
    block, originals = recomputer.remake({turn + 1: gone})
    leanest = profiled.changed(block)
    kept = _dearest(profiled, leanest, {old: new for new, old in originals.items()}, saved, limit, tile_bytes)
    return profiled.changed(recomputer.remake({turn + 1: gone - kept})[0]) if kept else leanest


def remade_after_the_cut(profiled: ProfiledBlock, most_bytes: int) -> ProfiledBlock:
    """Recompute in backward the values over `most_bytes`, such as logits, that would cross the cut.

    The caller has control there, so no loop can take a value across in tiles.
    """
    cut, born = find_cut(profiled.block.ops), profiled.liveness.born
    if cut is None:
        return profiled
    gone = {
        root
        for root in profiled.recomputer.remakeable
        if born[root] < cut and profiled.root_bytes[root] > most_bytes
    }
    return profiled.changed(profiled.recomputer.remake({cut: gone})[0]) if gone else profiled


class _Checkpoints:
    """The choice of the points at which forward is cut. A cut at a position lies just before it."""

    def __init__(self, profiled: ProfiledBlock, forward: list[Var], saved: list[Var], turn: int) -> None:
        self._size, born = profiled.root_bytes, profiled.liveness.born
        self._spans = {root: (born[root], profiled.recomputer.last_read(root, turn)) for root in forward}
        widths, made = [0] * (turn + 2), [0] * (turn + 1)
        for root, (first, last) in self._spans.items():
            widths[first + 1] += self._size[root]
            widths[last + 1] -= self._size[root]
        for root in saved:
            made[born[root] + 1] += self._size[root]
        self._widths = list(accumulate(widths))  # the bytes that the rest of forward needs
        self._saved = list(accumulate(made))  # the bytes saved for backward so far

    def best(self) -> set[Var]:
        """The checkpoints for which they and the largest stretch take the fewest bytes together."""
        tried = (self._outcome(self._every(self._saved[-1] * _FINER**power)) for power in range(1, _LENGTHS))
        return min(tried, key=lambda outcome: outcome[0])[1]

    def _every(self, most_bytes: float) -> list[int]:
        """Place cuts at most `most_bytes` apart, each at the narrowest point of its stretch's second half."""
        cuts = [0]
        while self._saved[-1] - (start := self._saved[cuts[-1]]) > most_bytes:
            first = bisect_right(self._saved, start + most_bytes / 2)
            stop = bisect_right(self._saved, max(start + most_bytes, self._saved[first]))
            cuts.append(min(reversed(range(first, stop)), key=self._widths.__getitem__))
        return [*cuts, len(self._saved) - 1]

    def _outcome(self, cuts: list[int]) -> tuple[int, set[Var]]:
        checkpoints = {
            root for root, (first, last) in self._spans.items() if cuts[bisect_left(cuts, first + 1)] <= last
        }
        stretch = max(self._saved[stop] - self._saved[start] for start, stop in pairwise(cuts))
        return stretch + sum(map(self._size.__getitem__, checkpoints)), checkpoints


def _dearest(
    profiled: ProfiledBlock,
    leanest: ProfiledBlock,
    copies: dict[Var, Var],
    saved: list[Var],
    limit: int,
    tile_bytes: int | None,
) -> set[Var]:
    """The saved values that there is room to hold after all, by the time that a byte of each saves."""
    levels, size, held = np.array(leanest.profile.during, np.int64), profiled.root_bytes, set(saved)
    if tile_bytes is not None:
        levels = np.minimum(levels, np.array(leanest.recomputer.idle(HORIZON), np.int64) + tile_bytes)
    born, dies = leanest.liveness.born, leanest.liveness.dies

    def worth(root: Var) -> float:
        chain = profiled.recomputer.ops_to_remake(root, profiled.liveness.born[root], held.__contains__)
        return inf if chain is None else profiled.recomputer.seconds(chain) / size[root]

    kept, cut = set(), leanest.cut_beside_arena
    remade = [root for root in reversed(saved) if root in dies and copies.get(root) in born]
    for root in sorted(remade, key=worth, reverse=True):
        gap = levels[dies[root] + 1 : born[copies[root]]]
        if cut is not None and dies[root] < cut < born[copies[root]]:  # it would lie beside the arena
            gap = levels
        if gap.max(initial=0) + size[root] <= limit:
            gap += size[root]
            kept.add(root)
    profiled.estimator.work += 10 * len(remade)
    return kept
