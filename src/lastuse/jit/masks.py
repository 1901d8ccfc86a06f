"""Padding masks. A call whose masks hide nothing gets a plan of its own, in which attention has none."""

from __future__ import annotations

from pathlib import PurePath

from lastuse.ir.devices import is_host
from lastuse.ir.nodes import Block, Var
from lastuse.ir.operators import is_attention
from lastuse.jit.call import BoundCall
from lastuse.jit.settings import Settings
from lastuse.ops.table import TorchOperators
from lastuse.passes.attention import padding_masks
from lastuse.passes.pipeline import canonicalise


def known_ones(call: BoundCall, settings: Settings) -> tuple[Var, ...]:
    """The padding masks, if they hide nothing and a plan of their own is wanted for that."""
    entry, block = call.entry, call.capture.block
    if entry.masks is None:
        masks = _find_masks(block)
        # One plan is to serve all sizes, so a padded example settles on the general one.
        settles = settings.dynamic and not settings.exact and not _are_ones(call, masks)
        entry.masks = () if settles else masks
    if entry.masks and _are_ones(call, entry.masks):
        return tuple(block.params[position] for position in entry.masks)
    if entry.masks and call.sizes and call.capture.trained and not settings.exact:
        # Training on varied lengths goes on meeting padding, and a second set of plans would cost too much.
        entry.masks, entry.plans = (), {key: item for key, item in entry.plans.items() if not key.for_ones}
    return ()


def _find_masks(block: Block) -> tuple[int, ...]:
    calls = [at for at, op in enumerate(block.ops) if is_attention(op) and "backward" not in op.name]
    if not calls:
        return ()
    results = tuple(var for at in calls for var in block.ops[at].results[:1])
    forward = Block(block.params, block.ops[: calls[-1] + 1], results)
    operators = TorchOperators(measure=False)
    masks = padding_masks(canonicalise(forward, operators), operators)
    can_look = all(is_host(mask.tensor.device) or _eager_looks_at(mask, block) for mask in masks)
    return tuple(map(block.params.index, masks)) if can_look else ()


def _eager_looks_at(mask: Var, block: Block) -> bool:
    """A look at a mask on an accelerator makes the host wait, so it is taken only in place of eager's own.

    transformers takes one in each call, and leaves it out while it is captured.
    """
    readers = (op for op in block.ops if mask in op.uses)
    return any("transformers" in PurePath(op.source.file).parts for op in readers)


def _are_ones(call: BoundCall, positions: tuple[int, ...]) -> bool:
    """A mask without data counts as all ones."""
    masks = (call.inputs[position] for position in positions)
    return all(mask.is_meta or (mask.numel() and mask.eq(1).all()) for mask in masks)
