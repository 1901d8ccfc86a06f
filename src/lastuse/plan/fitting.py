"""Bring one block under a limit, by one policy, as the models of memory and time see it.

First values are made again, as the policy says. Then each operation that is still above the limit, the
highest first, gets the loop that costs least. A loop whose single trip is too large is fitted in turn.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lastuse.analysis.profile import Estimator, iteration
from lastuse.ir.nodes import Block, Op
from lastuse.ir.types import ONE
from lastuse.plan.candidates import Candidate, Loops, TileAxis
from lastuse.plan.phases import Phaser
from lastuse.plan.policies import Method, Policy
from lastuse.plan.profiled import ProfiledBlock
from lastuse.plan.recomputing import evict, recompute

_REACH = 96  # operations on each side of a peak among which a loop is looked for first
_WIDE_SHARE = 10  # a wide loop holds more than one in this many operations
_DEEPEST = 3
_SWEEPS = 5
_MOST_GROWTH = 4  # phases make a block several times as long, and its allowance of work grows with it
_CHEAP = 0.04  # a loop that adds less than this share to its region's time is not worth bettering


class _Exhausted(Exception):
    """The signal that the loops chosen so far, or the search for them, cost more than is allowed."""


class FitAllowance:
    """The resources that one fit may still spend: modelled seconds that its loops add, and work."""

    def __init__(self, estimator: Estimator, seconds: float, work: int) -> None:
        self.seconds, self.work = seconds, work  # as they were granted
        self._estimator, self._spare_seconds, self._most_work = estimator, seconds, estimator.work + work

    def spend(self, seconds: float, expected: int = 1) -> None:
        """Charge a loop's added time, or raise `_Exhausted` if `expected` such loops would be too slow."""
        if seconds * expected > self._spare_seconds:
            raise _Exhausted
        self._spare_seconds -= seconds

    def check_work(self) -> None:
        """Raise `_Exhausted` if the work is used up."""
        if self._estimator.work > self._most_work:
            raise _Exhausted

    def extend(self, share: float) -> None:
        """Grant a further share of the original work."""
        self._most_work += int(self.work * share)


class Fitted(NamedTuple):
    """The block as far as a policy got with it, which may still be above the limit."""

    profiled: ProfiledBlock
    used_share: bool  # whether the policy's `tile_share` made a difference


class _Replacement(NamedTuple):
    """The operations that take the place of those in `span`."""

    span: range
    ops: tuple[Op, ...]


@dataclass(frozen=True)
class _Choice:
    """A candidate loop with its step settled, and what it then costs."""

    candidate: Candidate
    step: int
    seconds: float
    body: Block | None = None  # with loops or recomputation of its own

    @property
    def added_seconds(self) -> float:
        return self.seconds - self.candidate.old_seconds

    def replacement(self) -> _Replacement:
        tiled = self.candidate.stepped(self.step)
        return _Replacement(tiled.span, (tiled if self.body is None else tiled.with_loop(1, self.body)).ops)


class _Precedent(NamedTuple):
    """The loop that was chosen at one operation. Layers repeat, so it is tried first at those like it."""

    axis: TileAxis
    window: range  # counted from that operation
    length: int  # of the region
    boundary: int
    room: int  # the limit, less what was alive there
    step: int | None  # None where the body was fitted in turn
    seconds: float


@dataclass(frozen=True)
class Fitter:
    """The greedy rewriter that tiles and recomputes one block, by one policy."""

    start: Loops
    policy: Policy
    allowance: FitAllowance
    phaser: Phaser
    may_tile: bool
    keeps_misses: bool  # it applies the loops that it has chosen even if the allowance then runs out
    tiled: set[Hashable]  # the profiles of the blocks that other policies have tiled under this limit
    precedents: dict[object, _Precedent] = field(default_factory=dict)

    def fit(self, limit: int) -> Fitted:
        """Apply the policy until the block is under `limit`, or nothing more helps."""
        profiled = self.start.profiled
        try:
            if self.policy.outer_loop is not None and profiled.profile.peak > limit:
                widest = self._widest(limit)[self.policy.outer_loop :] if self.may_tile else []
                choice = widest and (self._flat(widest[0], limit) or self._nested(widest[0], limit))
                if not choice:
                    return Fitted(profiled, used_share=bool(widest))
                self.allowance.spend(choice.added_seconds)
                fitted = self._fit(_applied(profiled, [choice.replacement()]), limit)
                return Fitted(fitted.profiled, fitted.used_share or choice.body is not None)
            return self._fit(profiled, limit)
        except _Exhausted:
            return Fitted(profiled, used_share=True)

    def _widest(self, limit: int) -> list[Candidate]:
        during = self.start.profiled.profile.during
        candidates = self.start.candidates(during.index(max(during)), range(len(during)))
        possible = [item for item in candidates if item.region.boundary < limit]
        widest = max(possible, key=lambda item: len(item.region.splits), default=None)
        chosen: list[Candidate] = []
        for item in reversed(possible):
            size = len(item.region.splits)
            distinct = not chosen or size < 0.85 * len(chosen[-1].region.splits)
            if widest and item.axis == widest.axis and distinct and size * _WIDE_SHARE > len(during):
                chosen.append(item)
        return chosen

    def _fit(self, profiled: ProfiledBlock, limit: int, trips: int = 1) -> Fitted:
        """Recompute and then tile a block, which will run at least `trips` times."""
        if profiled.profile.peak <= limit:
            return Fitted(profiled, used_share=False)
        most_seconds = self.allowance.seconds / trips
        remade, used_share = recompute(profiled, limit, self.policy, self.phaser, most_seconds)
        if remade is None or _added_seconds(profiled, remade) > most_seconds:
            return Fitted(profiled, used_share)
        if self.policy.method is Method.PHASES and profiled.depth == 0:
            self.allowance.extend(
                min(max(len(remade.block.ops) / len(profiled.block.ops), 1), _MOST_GROWTH) - 1
            )
        if profiled is self.start.profiled:
            if (key := (self.policy.method, tuple(remade.profile.during))) in self.tiled:
                return Fitted(profiled, used_share)
            self.tiled.add(key)
        profiled = remade
        try:
            profiled = self._tile(profiled, limit)
            if profiled.profile.peak > limit and (evicted := evict(profiled, limit)) is not profiled:
                profiled = self._tile(evicted, limit)
        except _Exhausted:
            if profiled.depth:
                raise
        return Fitted(profiled, used_share)

    def _tile(self, profiled: ProfiledBlock, limit: int) -> ProfiledBlock:
        for _ in range(_SWEEPS):
            loops = self.start if profiled is self.start.profiled else Loops(profiled)
            replacements = self._sweep(loops, limit) if profiled.profile.peak > limit else []
            if not replacements:
                break
            profiled = _applied(profiled, replacements)
        return profiled

    def _sweep(self, loops: Loops, limit: int) -> list[_Replacement]:
        """Deal with the operations above the limit, highest first, until one cannot be helped."""
        during = loops.profiled.profile.during
        taken = bytearray(len(during))
        replacements: list[_Replacement] = []
        above = [at for at, level in enumerate(during) if level > limit]
        for position in sorted(above, key=lambda at: -during[at]):
            if taken[position]:
                continue
            stop = taken.find(1, position)
            free = range(taken.rfind(1, 0, position) + 1, stop if stop >= 0 else len(taken))
            try:
                found = self._lower(loops, position, free, limit)
            except _Exhausted:
                if not (self.keeps_misses and replacements) or loops.profiled.depth:
                    raise
                found = None
            if found is None:
                break
            replacements.append(found)
            taken[found.span.start : found.span.stop] = b"\1" * len(found.span)
        return replacements

    def _lower(self, loops: Loops, position: int, free: range, limit: int) -> _Replacement | None:
        """A rewrite among the `free` operations that lowers the one at `position`."""
        self.allowance.check_work()
        profiled = loops.profiled
        op = profiled.block.ops[position]
        if op.name in ("if", "while") or (op.name == "for" and op.blocks[0].params[1].type == ONE):
            return self._lower_arms(profiled, position, limit)
        if not op.is_kernel or not self.may_tile or profiled.depth >= _DEEPEST:
            return None
        signature = (profiled.depth, loops.signature(position))
        precedent = self.precedents.get(signature)
        choice = self._as_before(precedent, loops, position, free, limit) if precedent else None
        for window in self._windows(profiled, position, free):
            choice = choice or self._best(loops.candidates(position, window), position, limit)
        if choice is None:
            return None
        found, region = choice.replacement(), choice.candidate.region
        self.precedents[signature] = _Precedent(
            choice.candidate.axis,
            window=range(found.span.start - position, found.span.stop - position),
            length=len(region.splits),
            boundary=region.boundary,
            room=limit - profiled.profile.during[position],
            step=choice.step if choice.body is None else None,
            seconds=choice.seconds,
        )
        if profiled.depth == 0:
            self.allowance.spend(
                choice.added_seconds, 1 if precedent else loops.count_alike(position, found.span)
            )
        return found

    def _lower_arms(self, profiled: ProfiledBlock, position: int, limit: int) -> _Replacement | None:
        """Fit each block of a branch or a loop that the model wrote."""
        op, room = profiled.block.ops[position], limit - profiled.profile.before[position]
        starts = (profiled.inner(arm, profiled.sizes, profiled.depth) for arm in op.blocks)
        arms = [self._fit(start, room).profiled for start in starts]
        blocks = tuple(arm.block for arm in arms)
        if blocks == op.blocks or any(arm.profile.peak > room for arm in arms):
            return None
        return _Replacement(range(position, position + 1), (replace(op, blocks=blocks),))

    def _windows(self, profiled: ProfiledBlock, position: int, free: range) -> Iterable[range]:
        """Where to look for a loop, in turn."""
        if self.policy.method is Method.PHASES:
            return [free]
        near = range(max(free.start, position - _REACH), min(free.stop, position + _REACH))
        return dict.fromkeys([near, free]) if profiled.depth == 0 and len(free) < 8 * _REACH else [near]

    def _as_before(
        self, precedent: _Precedent, loops: Loops, position: int, free: range, limit: int
    ) -> _Choice | None:
        window = range(
            max(free.start, position + precedent.window.start),
            min(free.stop, position + precedent.window.stop),
        )
        found = loops.follow(position, window, precedent.axis)[0]
        alike = [item for item in found if len(item.region.splits) == precedent.length]
        has_same_room = precedent.room == limit - loops.profiled.profile.during[position]
        if alike and has_same_room and precedent.step and alike[0].region.boundary == precedent.boundary:
            return _Choice(alike[0], precedent.step, precedent.seconds)
        return self._best(alike, position, limit)

    def _best(self, candidates: list[Candidate], position: int, limit: int) -> _Choice | None:
        """The loop that adds the least time for each byte of excess that it removes."""
        possible = [item for item in candidates if _helps(item, position, limit)]
        choices = [choice for item in possible if (choice := self._flat(item, limit))]
        if not any(choice.added_seconds <= choice.candidate.old_seconds * _CHEAP for choice in choices):
            coarse = [item for item in possible if item.peak(1) > limit and item.extent > 1]
            coarse.sort(
                key=lambda item: (item.base // (limit // 16 + 1), item.extent, -len(item.region.splits))
            )
            choices += [choice for item in coarse[:2] if (choice := self._nested(item, limit))]
        return min(choices, key=lambda choice: _price(choice, limit), default=None)

    def _flat(self, candidate: Candidate, limit: int) -> _Choice | None:
        step, profiled = candidate.largest_step(limit), candidate.profiled
        if step is None:
            return None
        return _Choice(
            candidate, step, profiled.estimator.loop_seconds(candidate.build(None).loop, profiled.sizes, step)
        )

    def _nested(self, candidate: Candidate, limit: int) -> _Choice | None:
        """The loop with a step of 1, whose body is fitted in turn."""
        if candidate.base >= limit:
            return None
        tiled, outer, room = candidate.build(1), candidate.profiled, limit - candidate.base
        inner = outer.inner(tiled.body, iteration(tiled.loop, outer.sizes, 1), outer.depth + 1)
        fitted = self._fit(inner, room, candidate.extent).profiled
        if fitted.profile.peak > room:
            return None
        seconds = outer.estimator.seconds([tiled.with_loop(1, fitted.block).loop], outer.sizes)
        return _Choice(candidate, 1, seconds, fitted.block)


def _applied(profiled: ProfiledBlock, replacements: list[_Replacement]) -> ProfiledBlock:
    ops = list(profiled.block.ops)
    for span, new in sorted(replacements, key=lambda item: -item.span.start):
        ops[span.start : span.stop] = new
    return profiled.changed(profiled.block.with_ops(ops))


def _added_seconds(old: ProfiledBlock, new: ProfiledBlock) -> float:
    """What recomputation costs. A value that only backward reads is then made once, and costs nothing."""
    return new.estimator.seconds(new.block.ops, new.sizes) - old.estimator.seconds(old.block.ops, old.sizes)


def _excess(levels: Iterable[int], limit: int) -> int:
    return sum([level - limit for level in levels if level > limit])


def _removed(candidate: Candidate, limit: int) -> int:
    span = candidate.build(None).span
    during = candidate.profiled.profile.during[span.start : span.stop]
    return _excess(during, limit) - _excess(candidate.around, limit)


def _helps(candidate: Candidate, position: int, limit: int) -> bool:
    if candidate.region.boundary > 2 * limit or candidate.base >= limit:
        return False
    return (
        max(candidate.around, default=0) < candidate.profiled.profile.during[position]
        and _removed(candidate, limit) > 0
    )


def _price(choice: _Choice, limit: int) -> float:
    least = choice.candidate.old_seconds * _CHEAP / 16
    return max(choice.added_seconds, least) / _removed(choice.candidate, limit)
