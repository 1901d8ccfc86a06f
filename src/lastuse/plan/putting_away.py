"""Offload idle activations to a store, where holding them takes too much room and recomputing them too
long.
"""

from __future__ import annotations

from lastuse.ir.devices import is_host
from lastuse.ir.fetching import PUT_AWAY, READ
from lastuse.ir.nodes import Name, Op, Var
from lastuse.ir.types import dense_strides
from lastuse.passes.recompute import HORIZON
from lastuse.plan.profiled import ProfiledBlock

_LEAST_BYTES = 64 << 10
_ROUNDS = 4


def price_of_storing(profiled: ProfiledBlock) -> float:
    """Return the seconds a byte that it takes to put the block's largest value away."""
    root = max(profiled.temporaries, key=profiled.root_bytes.__getitem__, default=None)
    if root is None or not profiled.root_bytes[root]:
        return 0.0
    return profiled.estimator.seconds(_round_trip(root), profiled.sizes) / profiled.root_bytes[root]


def put_away(profiled: ProfiledBlock, allowed_bytes: int) -> ProfiledBlock:
    """Offload values until at most `allowed_bytes` are idle anywhere. Those that wait longest go first."""
    for _ in range(_ROUNDS):
        recomputer, levels = profiled.recomputer, profiled.recomputer.idle(HORIZON)
        position = levels.index(max(levels))
        waiting, excess = recomputer.waiting(position, HORIZON), levels[position] - allowed_bytes
        trips: dict[Var, tuple[Op, Op]] = {}
        for root in sorted(waiting, key=lambda root: recomputer.last_read(root, position) - waiting[root]):
            if excess > 0 and _can_go(profiled, root):
                trips[root] = _round_trip(root)
                excess -= profiled.root_bytes[root]
        if not trips:
            break
        block = recomputer.without(set(trips), position, {root: read for root, (_, read) in trips.items()})
        ops = list(block.ops)
        for root in sorted(trips, key=lambda root: -recomputer.last_read(root, position)):
            ops.insert(recomputer.last_read(root, position) + 1, trips[root][0])
        profiled = profiled.changed(block.with_ops(ops))
    return profiled


def _can_go(profiled: ProfiledBlock, root: Var) -> bool:
    """Return whether a value is worth storing, a copy would serve for it, and its device has a store."""
    liveness, type_ = profiled.liveness, root.tensor
    is_dense = not type_.depends_on_data and type_.has_strides(dense_strides(type_.shape, type_.order))
    return (
        is_dense
        and profiled.root_bytes[root] >= _LEAST_BYTES
        and liveness.aliases.is_plain(root)
        and (is_host(type_.device) or type_.device.startswith("cuda"))
    )


def _round_trip(root: Var) -> tuple[Op, Op]:
    handle, back = Var(f"{root.name}_stored", root.type), Var(f"{root.name}_back", root.type)
    return Op(PUT_AWAY, (root,), results=(handle,)), Op(
        READ, (handle, Name(root.tensor.dtype)), results=(back,)
    )
