"""The first step of a policy: recomputing or offloading values, before anything is tiled."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from lastuse.passes.recompute import HORIZON
from lastuse.plan.checkpoints import checkpointed, remade_after_the_cut
from lastuse.plan.phases import Phaser
from lastuse.plan.policies import Method, Policy
from lastuse.plan.profiled import ProfiledBlock
from lastuse.plan.putting_away import price_of_storing, put_away

_EVICTIONS = 16  # rounds; a quarter as many for each loop around a nested one


class Recomputed(NamedTuple):
    """The block after recomputation, or None if the policy's method finds no way in its time."""

    profiled: ProfiledBlock | None
    used_share: bool  # whether the policy's `tile_share` made a difference


def recompute(
    profiled: ProfiledBlock, limit: int, policy: Policy, phaser: Phaser, most_seconds: float
) -> Recomputed:
    """Recompute and offload values as a policy says, leaving its `tile_share` of the limit for tiles."""
    method, share, spare = policy.method, policy.tile_share, limit - profiled.result_bytes
    used_share = False
    if method is Method.PHASES:
        phased = phaser.rewrite(profiled, limit, int((1 - (share or 0)) * spare), most_seconds)
        if phased is None and profiled.depth == 0:
            return Recomputed(None, used_share=False)
        used_share = phased is not profiled
        method = method if phased else Method.CHECKPOINTS  # as within one micro-batch
        profiled = phased or profiled
    else:
        profiled = remade_after_the_cut(profiled, int((share or 1) * spare))
    profiled = profiled.changed(profiled.recomputer.regenerate(limit // 8))
    before = profiled.block
    if profiled.profile.peak > limit and share is not None:
        if method is Method.CHECKPOINTS:
            profiled = checkpointed(profiled, limit, int(share * spare) or None)
        elif method is Method.CHEAPEST:
            most_price = price_of_storing(profiled) if share and policy.puts_away else inf
            profiled = evict(profiled, limit, share, most_price)
        if policy.puts_away and profiled.depth == 0:
            profiled = put_away(profiled, limit - int(share * spare))
    return Recomputed(profiled, used_share or profiled.block is not before)


def evict(profiled: ProfiledBlock, limit: int, share: float = 0, most_price: float = inf) -> ProfiledBlock:
    """Recompute until idle values leave `share` of the limit free; with no share, until all fits."""
    horizon, stuck, tops = HORIZON if share else 0, set[int](), list[int]()
    for _ in range(_EVICTIONS >> 2 * max(profiled.depth - 1, 0)):
        recomputer = profiled.recomputer
        levels = recomputer.idle(horizon) if share else profiled.profile.during
        fixed = profiled.result_bytes if share else 0
        allowed = limit - int(share * (limit - fixed))
        top = max((level for level in levels if level not in stuck), default=0)
        if top <= allowed or profiled.profile.peak <= limit or tops.count(top) >= 2:
            break
        tops.append(top)
        profiled.estimator.work += 4 * len(levels)
        block = recomputer.evict(levels.index(top), horizon, top - allowed, (limit - fixed) // 3, most_price)
        if block is profiled.block:
            if stuck:
                break
            stuck.add(top)
        profiled = profiled.changed(block)
    return profiled
