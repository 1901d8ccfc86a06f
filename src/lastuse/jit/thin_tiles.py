"""The test for calls that are too small for their plan's tiles.

A loop's step is fixed when it is planned. A loop over the batch that was planned for long texts makes as many
trips on short ones, and reads every weight in each. So such calls can be far slower than eager's.
"""

from __future__ import annotations

from typing import NamedTuple

from lastuse.analysis.profile import bytes_of, iteration, loop_bounds
from lastuse.ir.nodes import Op, Var
from lastuse.ir.sizes import Sizes
from lastuse.plan.plan import Plan

_THIN = 0.5  # of a tile's planned bytes. Above it, a new plan would take over the old one's decisions.


class Tile(NamedTuple):
    """The largest tensor that a plan's longest loop makes in one trip, with the plan's sizes."""

    loop: Op
    tensor: Var
    planned: Sizes
    planned_bytes: int

    def is_thin(self, sizes: Sizes) -> bool:
        """Whether a call with these sizes makes several trips, with tiles far smaller than planned."""
        sizes = {**self.planned, **sizes}
        extent, step = loop_bounds(self.loop, sizes)
        if extent <= step:
            return False
        return bytes_of(self.tensor, iteration(self.loop, sizes, step)) < _THIN * self.planned_bytes


def tile_of(plan: Plan) -> Tile | None:
    """Return the tile of a plan with variable sizes, or None if the search has made no loop."""
    loops = [op for op in plan.function.body.ops if op.name == "for"]
    if not (plan.sizes and plan.decisions and loops):
        return None
    loop = max(loops, key=lambda op: len(op.blocks[0].ops))
    inside = {var for op in loop.blocks[0].ops for var in op.results}
    made = {item.var: item.size for item in plan.layout.trace.allocations if item.var in inside}
    if not made:
        return None
    tensor = max(made, key=made.__getitem__)
    trip = iteration(loop, plan.sizes, min(loop_bounds(loop, plan.sizes)))
    return Tile(loop, tensor, plan.sizes, bytes_of(tensor, trip))
