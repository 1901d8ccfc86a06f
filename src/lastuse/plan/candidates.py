"""The candidate loops that could lower the bytes alive at one operation, and what each would cost."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from heapq import nlargest

from lastuse.analysis.profile import bytes_of, iteration, loop_bounds
from lastuse.analysis.regions import Region, Regions
from lastuse.analysis.splits import Cut, splitter_for
from lastuse.ir.nodes import Var
from lastuse.ir.sizes import Size, depends_on_data
from lastuse.ir.types import TensorType
from lastuse.passes.tile import Tiled, tile
from lastuse.plan.profiled import ProfiledBlock

_SEEDS = 2
_VECTOR = 16


@dataclass(frozen=True)
class TileAxis:
    """A dimension of a seed tensor to tile along. It means the same at a like operation of another layer."""

    seed: int
    cut: Cut
    extent: Size | None  # None where tiles overlap


class Loops:
    """The finder of one block's candidate loops. It remembers those that it has worked out."""

    def __init__(self, profiled: ProfiledBlock) -> None:
        self.profiled = profiled
        self._found: dict[tuple[int, range, TileAxis], tuple[list[Candidate], list[Size]]] = {}

    def candidates(self, position: int, window: range) -> list[Candidate]:
        """List the distinct loops within `window` that cover the operation at `position`."""

        def follow(rank: int, cut: Cut, extent: Size | None) -> tuple[list[Candidate], list[Size]]:
            return self.follow(position, window, TileAxis(rank, cut, extent))

        found: dict[object, Candidate] = {}
        for rank, seed in enumerate(self._seeds(position)):
            for candidate in self.profiled.each_cut(seed, partial(follow, rank)):
                splits = candidate.region.splits
                found.setdefault((candidate.region.extent, *splits, splits[min(splits)]), candidate)
        return list(found.values())

    def follow(self, position: int, window: range, axis: TileAxis) -> tuple[list[Candidate], list[Size]]:
        """List the loops along one axis, and the sizes that its extent did not divide."""
        key = (position, window, axis)
        if key not in self._found:
            operators, seed = self.profiled.liveness.operators, self._seeds(position)[axis.seed]
            splitter = splitter_for(operators.axes, axis.extent)
            regions = Regions(self.profiled.liveness, self.profiled.dependence, self.profiled.sizes, window)
            splits = regions.label(seed, axis.cut, splitter)
            self.profiled.estimator.work += 6 * len(splits)
            grown = regions.grow(seed, splits, axis.extent) if splits else []
            useful = [region for region in grown if self._is_useful(region, position)]
            self._found[key] = [Candidate(self.profiled, axis, region) for region in useful], splitter.refused
        return self._found[key]

    def _is_useful(self, region: Region, position: int) -> bool:
        overlaps = any(split.axis.window for split in region.splits.values())
        if depends_on_data(region.extent) and region.gauge(self.profiled.block.ops) is None:
            return False
        return min(region.splits) <= position <= max(region.splits) and overlaps == (region.extent is None)

    def _seeds(self, position: int) -> list[Var]:
        """The largest tensors that the operation touches, and the largest alive if those are a small part."""
        op, liveness = self.profiled.block.ops[position], self.profiled.liveness
        touched = dict.fromkeys((*op.results, *op.operands) if liveness.operators.axes(op) else op.operands)
        own = [var for var in touched if set(liveness.aliases.roots(var)) & liveness.born.keys()]
        size = partial(bytes_of, sizes=self.profiled.sizes)
        seeds = nlargest(_SEEDS, filter(self._can_cut, own), key=size)
        if (
            not liveness.operators.axes(op)
            or 8 * sum(map(size, seeds)) < self.profiled.profile.during[position]
        ):
            alive = [root for root, born in liveness.born.items() if born <= position <= liveness.dies[root]]
            seeds += nlargest(1, filter(self._can_cut, alive), key=size)
        return list(dict.fromkeys(seeds))

    def _can_cut(self, var: Var) -> bool:
        """Return whether a value can seed a loop. What the host hands out, such as a `.grad`, cannot."""
        aliases, born = self.profiled.liveness.aliases, self.profiled.liveness.born
        is_handed_out = any(
            born.get(root, -1) >= 0 and aliases.facts[born[root]].opaque for root in aliases.roots(var)
        )
        return isinstance(var.type, TensorType) and not is_handed_out

    def signature(self, position: int) -> object:
        """Return a key that is equal for the corresponding operations of repeated layers."""
        return self.profiled.block.ops[position].name, *(var.type for var in self._seeds(position))

    def count_alike(self, position: int, span: range) -> int:
        """Estimate how many peaks the block has like the one that `span` covers."""
        during, ops = self.profiled.profile.during, self.profiled.block.ops
        alike = [
            at
            for at, level in enumerate(during)
            if level == during[position] and ops[at].name == ops[position].name
        ]
        return len(alike) // sum(at in span for at in alike)


class Candidate:
    """A region that could become a loop, with its peak and time at each step size."""

    def __init__(self, profiled: ProfiledBlock, axis: TileAxis, region: Region) -> None:
        self.profiled, self.axis, self.region = profiled, axis, region
        self._peaks: dict[int, int] = {}
        self._built: dict[int | None, Tiled] = {}

    def build(self, count: int | None) -> Tiled:
        """Build the loop for tiles of `count` units, or with None for any step. It is cached."""
        if count not in self._built:
            profiled = self.profiled
            profiled.estimator.work += 10 * len(self.region.splits)
            self._built[count] = tile(
                profiled.liveness, profiled.dependence, self.region, profiled.depth, count
            )
        return self._built[count]

    @cached_property
    def extent(self) -> int:
        """The number of units that the loop runs over."""
        return loop_bounds(self.build(None).loop, self.profiled.sizes)[0]

    @cached_property
    def _levels(self) -> tuple[int, list[int]]:
        tiled = self.build(None)
        before, during = self.profiled.during(tiled.span, tiled.ops)
        del during[len(tiled.before)]
        return before[len(tiled.before)], during

    @property
    def base(self) -> int:
        """The bytes alive throughout the loop."""
        return self._levels[0]

    @property
    def around(self) -> list[int]:
        """The bytes alive during the operations that stay outside the loop."""
        return self._levels[1]

    @cached_property
    def old_seconds(self) -> float:
        """The modelled time of the region's operations without the loop."""
        ops = self.profiled.block.ops
        return self.profiled.estimator.seconds((ops[at] for at in self.region.splits), self.profiled.sizes)

    def peak(self, step: int) -> int:
        """Return the most bytes alive inside the loop, with this step."""
        if step not in self._peaks:
            tiled = self.build(None)
            sizes = iteration(tiled.loop, self.profiled.sizes, step)
            self._peaks[step] = self.base + self.profiled.estimator.peak(tiled.body, sizes)
        return self._peaks[step]

    def largest_step(self, limit: int) -> int | None:
        """Return the step for the fewest trips that fit, evened out so that the last tile is not a sliver."""
        low, high = 1, self.extent
        if high < 2 or self.base > limit or self.peak(low) > limit:
            return None
        interpolate = True
        while high - low > max(1, low // 24):
            share = (
                (limit - self.peak(low)) / max(self.peak(high) - self.peak(low), 1) if interpolate else 0.5
            )
            guess = min(max(low + int(share * (high - low)), low + 1), high - 1)
            low, high = (guess, high) if self.peak(guess) <= limit else (low, guess)
            if interpolate and low == guess and (probe := low + max(1, low // 24)) < high:
                low, high = (probe, high) if self.peak(probe) <= limit else (low, probe)
            interpolate = not interpolate
        even = -(-self.extent // -(-self.extent // low))
        if not isinstance(self.build(None).loop.args[0], int):
            return low
        rounded = -(-even // _VECTOR) * _VECTOR
        return rounded if even >= 2 * _VECTOR and rounded <= low else even

    def stepped(self, step: int) -> Tiled:
        """Build the loop with this step. If the step divides the extent, tiles have constant sizes."""
        general = self.build(None)
        extent = general.loop.args[0]
        whole = step == 1 or (isinstance(extent, int) and extent % step == 0)
        return self.build(step) if whole else general.with_loop(step, general.body)
