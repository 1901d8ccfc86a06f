"""Recompute values after each barrier, so that no large one lives from one loop to the next.

This is how people run forward twice by micro-batches around a contrastive loss, and how they take a pass
over an image for each norm's statistics. The loops themselves are left to the tiling that follows.

Each phase has an *origin*, a position at or before its start. What is alive there is held whole, and what
was made between the origin and the phase is made again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lastuse.analysis.regions import Regions
from lastuse.analysis.splits import Cut, splitter_for
from lastuse.analysis.streams import Stream
from lastuse.ir.nodes import Op, Var
from lastuse.ir.operators import Axis
from lastuse.ir.sizes import Size
from lastuse.passes.two_pass import crossing_axes, in_two_passes
from lastuse.plan.profiled import ProfiledBlock

_ROUNDS = 8  # of following one more dimension, as through each tower of a model
_NEARLY = 0.9  # a dimension that relieves this share of what the best one does is worth pricing
_PRICED = 3
_REMEMBERED = 2
_MOST_SCHEDULES = 12
_SMALL_SHARE = 4  # small values are simply held, in one such part of the limit


@dataclass(eq=False)
class _Track:
    """A dimension of `seed`, followed as if it could cross every call that has a form in two passes."""

    profiled: ProfiledBlock
    seed: Var
    cut: Cut
    extent: Size | None
    claimed: frozenset[Var]

    def follow(
        self, profiled: ProfiledBlock, axes: Callable[[Op], Sequence[Axis]]
    ) -> tuple[Stream, list[Size]]:
        """Follow the dimension through a block, leaving out what is `claimed` already.

        Also returns the sizes that the extent did not divide.
        """

        def free_axes(op: Op) -> Sequence[Axis]:
            return axes(op) if self.claimed.isdisjoint(op.results) and not facts(op).ordered else ()

        facts, splitter = profiled.liveness.operators.facts, splitter_for(free_axes, self.extent)
        regions = Regions(
            profiled.liveness, profiled.dependence, profiled.sizes, range(len(profiled.block.ops))
        )
        splits = regions.label(self.seed, self.cut, splitter)
        profiled.estimator.work += 6 * len(splits)
        return Stream(profiled.liveness, profiled.dependence, splits, profiled.root_bytes), splitter.refused

    @cached_property
    def sketch(self) -> tuple[Stream, list[Size]]:
        liveness = self.profiled.liveness
        return self.follow(
            self.profiled, lambda op: [*liveness.operators.axes(op), *crossing_axes(op, liveness.aliases)]
        )

    @cached_property
    def spelled_out(self) -> tuple[ProfiledBlock, Stream]:
        """The block with the calls that the dimension crosses in two passes, and the dimension in that."""
        stream, ops, axes = self.sketch[0], self.profiled.block.ops, self.profiled.liveness.operators.axes
        crossed = {
            at for at, split in stream.splits.items() if split.results and split.axis not in axes(ops[at])
        }
        if not crossed:
            return self.profiled, stream
        profiled = self.profiled.changed(in_two_passes(self.profiled.block, crossed))
        return profiled, self.follow(profiled, axes)[0]


class _Schedule(NamedTuple):
    """The origins of the phases so far, and the time of what they make again."""

    seconds: float
    origins: tuple[int, ...]


class _Phasing:
    """The choice of origins for one stream, so that what is held whole stays within `room`."""

    def __init__(self, profiled: ProfiledBlock, stream: Stream, small: int, room: int) -> None:
        self.profiled, self.stream = profiled, stream
        self._liveness, size = profiled.liveness, profiled.root_bytes
        large = [root for root in stream.roots if size[root] > small]
        self.roots = {
            root
            for root in large
            if root in profiled.recomputer.remakeable and (root not in stream.crosswise or size[root] > room)
        }
        self._widths = profiled.entering(self.roots)
        cuts = (var for at, split in stream.splits.items() for var, _ in split.cuts(profiled.block.ops[at]))
        whole = (
            set(self._liveness.aliases.roots_of(list(cuts)))
            - self.roots
            - {root for root in large if stream.is_passing(root)}
        )
        others = profiled.entering(
            root for root in whole.intersection(profiled.temporaries) if size[root] > small
        )
        self._rooms = {phase: room - max(others[phase.start : phase.stop + 1]) for phase in stream.phases}

    def choose(self, most_seconds: float) -> _Schedule | None:
        schedules = [_Schedule(0.0, (0,))]
        for last, phase in zip(self.stream.phases, self.stream.phases[1:], strict=False):
            best: dict[int, _Schedule] = {}
            for origin in self._new_origins(last):
                earlier = (
                    item for item in schedules if self._held(item.origins[-1], origin) <= self._rooms[last]
                )
                if found := next(earlier, None):
                    best[origin] = found
            best.update((item.origins[-1], item) for item in schedules)
            extended = [
                _Schedule(item.seconds + self._seconds(origin, phase), (*item.origins, origin))
                for origin, item in best.items()
                if self._widths[origin] <= self._rooms[phase]
            ]
            schedules = self._undominated(item for item in extended if item.seconds <= most_seconds)
        return schedules[0] if schedules else None

    def _new_origins(self, phase: range) -> set[int]:
        """The narrowest point in the phase, and the latest that there is room for."""
        possible = [
            at
            for at in reversed(range(phase.start + 1, phase.stop + 1))
            if self._widths[at] <= self._rooms[phase]
        ]
        return {min(possible, key=self._widths.__getitem__), possible[0]} if possible else set()

    def _held(self, old: int, new: int) -> int:
        """The bytes that are whole while one origin's values are made from the last's."""
        born, dies, size = self._liveness.born, self._liveness.dies, self.profiled.root_bytes
        return self._widths[old] + sum(
            size[root] for root in self.roots if old <= born[root] < new <= dies[root]
        )

    def _undominated(self, schedules: Iterable[_Schedule]) -> list[_Schedule]:
        """The fastest first. A slower one is kept only if it holds less than each that has got as far."""
        kept: list[_Schedule] = []
        for item in sorted(schedules, key=lambda item: (item.seconds, -item.origins[-1])):
            origin = item.origins[-1]
            rivals = (other.origins[-1] for other in kept if other.origins[-1] >= origin)
            if all(self._widths[origin] < self._widths[other] for other in rivals):
                kept.append(item)
        if len(kept) <= _MOST_SCHEDULES:
            return kept
        return [*kept[:_MOST_SCHEDULES], min(kept, key=lambda item: self._widths[item.origins[-1]])]

    def _gone(self, origin: int, stop: int) -> set[Var]:
        return {root for root in self.roots if origin <= self._liveness.born[root] < stop}

    def _seconds(self, origin: int, phase: range) -> float:
        born, dies, ops = self._liveness.born, self._liveness.dies, self.profiled.block.ops
        gone, chain = self._gone(origin, phase.start), set[int]()
        stack = [
            root
            for root in gone
            if dies[root] >= phase.start and self.profiled.recomputer.is_read(root, phase)
        ]
        while stack:
            position = born[stack.pop()]
            if position not in chain:
                chain.add(position)
                stack += gone.intersection(self._liveness.aliases.roots_of(ops[position].operands))
        self.profiled.estimator.work += len(chain)
        return self.profiled.recomputer.seconds(chain)

    def rewrite(self, schedule: _Schedule) -> tuple[ProfiledBlock, set[Var]]:
        """Apply a schedule. Also returns the results of the operations that now belong to the stream."""
        pairs = list(zip(self.stream.phases, schedule.origins, strict=True))
        gone = {phase.start: self._gone(origin, phase.start) for phase, origin in pairs}
        readers = {at for root in self.roots for at in self.stream.crosswise.get(root, ())}
        apart = {at: self._gone(origin, at) for phase, origin in pairs for at in readers if at in phase}
        block, copies = self.profiled.recomputer.remake(gone, apart)
        labelled = {var for at in self.stream.splits for var in self.profiled.block.ops[at].results}
        return self.profiled.changed(block), labelled | copies.keys()


class Phaser:
    """The finder of streams and their phases. It remembers the dimensions that it has followed."""

    def __init__(self) -> None:
        self._tracks: dict[tuple[ProfiledBlock, Var], list[_Track]] = {}

    def rewrite(
        self, profiled: ProfiledBlock, limit: int, room: int, most_seconds: float
    ) -> ProfiledBlock | None:
        """Recompute between phases so that at most `room` bytes are held whole.

        Returns None if that takes more than `most_seconds`.
        """
        small = profiled.small_bytes(limit // _SMALL_SHARE)
        claimed: set[Var] = set()
        for _ in range(_ROUNDS):
            size, born, dies = profiled.root_bytes, profiled.liveness.born, profiled.liveness.dies
            whole = [root for root in profiled.temporaries if size[root] > small and root not in claimed]
            levels = profiled.entering(whole)
            peak = levels.index(max(levels))
            if levels[peak] <= max(room, 0):
                break
            seed = max((root for root in whole if born[root] < peak <= dies[root]), key=size.__getitem__)
            tracks = _most_relieving(self._follow(profiled, seed, frozenset(claimed)), whole, levels, room)
            spelled_out = (track.spelled_out for track in tracks)
            phasings = [
                _Phasing(block, stream, small, room) for block, stream in spelled_out if stream.splits
            ]
            priced = [(schedule, item) for item in phasings if (schedule := item.choose(most_seconds))]
            claimed.add(seed)
            if priced:
                schedule, phasing = min(
                    priced, key=lambda item: (item[0].seconds, len(item[1].profiled.block.ops))
                )
                profiled, streamed = phasing.rewrite(schedule)
                claimed |= streamed
                most_seconds -= schedule.seconds
            elif phasings:
                return None
        return profiled

    def _follow(self, profiled: ProfiledBlock, seed: Var, claimed: frozenset[Var]) -> list[_Track]:
        def follow(cut: Cut, extent: Size | None) -> tuple[list[_Track], list[Size]]:
            track = _Track(profiled, seed, cut, extent, claimed)
            return [track], track.sketch[1]

        if claimed:
            return list(profiled.each_cut(seed, follow))
        if (profiled, seed) not in self._tracks:
            if len(self._tracks) >= _REMEMBERED:
                self._tracks.popitem()
            self._tracks[profiled, seed] = list(profiled.each_cut(seed, follow))
        return self._tracks[profiled, seed]


def _most_relieving(tracks: list[_Track], whole: list[Var], levels: list[int], room: int) -> list[_Track]:
    """Select the tracks that would tile the most of the excess over `room`. Crosswise reads count half."""

    def relief(track: _Track) -> int:
        stream = track.sketch[0]
        if track.extent is None and not any(split.axis.window for split in stream.splits.values()):
            return 0
        streamed = [root for root in whole if root in stream.roots]
        twice = track.profiled.entering(
            [*streamed, *(root for root in streamed if root not in stream.crosswise)]
        )
        return sum(
            min(level - room, gain // 2) for level, gain in zip(levels, twice, strict=True) if level > room
        )

    ranked = sorted(((relief(track), track) for track in tracks), key=lambda item: -item[0])
    return [track for gain, track in ranked[:_PRICED] if gain and gain >= _NEARLY * ranked[0][0]]
