"""The search for the largest batch that fits in a number of bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lastuse.capture.trees import Flattened, Rebuilt
from lastuse.errors import UsageError

MOST_EXAMPLES = 1 << 24
_LONGEST_STRIDE = 64  # the most by which one trial multiplies the batch


def with_batch(arguments: Any, batch: int) -> Any:
    """Return the arguments with another batch size.

    The batch is the first dimension of the first tensor, and of each other that has the same size there.
    Those tensors are replaced by ones on the meta device, so a mask among them counts as all ones.
    """
    flat = Flattened(arguments)
    old = batch_of(arguments)
    leaves = [_resized(leaf, batch) if leaf.dim() and len(leaf) == old else leaf for leaf in flat.leaves]
    return Rebuilt(flat.spec, leaves).root


def batch_of(arguments: Any) -> int:
    """Return the first size of the first tensor among the arguments that has a dimension."""
    for leaf in Flattened(arguments).leaves:
        if leaf.dim():
            return len(leaf)
    raise UsageError("no input is a tensor with a dimension, so there is no batch to vary")


def _resized(tensor: torch.Tensor, batch: int) -> torch.Tensor:
    last = tensor.dim() == 4 and not tensor.is_contiguous() and tensor.stride(1) == 1
    layout = torch.channels_last if last else torch.contiguous_format
    empty = torch.empty(batch, *tensor.shape[1:], dtype=tensor.dtype, device="meta", memory_format=layout)
    return empty.requires_grad_(tensor.requires_grad)


def largest_batch(needs: Callable[[int], int], limit: int, start: int, slack: float = 0.0) -> int:
    """Find a batch that `needs` at most `limit`, while one larger by 1 or by the share `slack` needs more.

    It is 0 if not even 1 fits. A trial costs a capture or a plan, and needs grow nearly in a line, so the
    next is where the line through the last two meets the limit. If that gains little, the range is halved.
    """
    fits, fails = 0, MOST_EXAMPLES + 1
    trials: list[tuple[int, int]] = []
    batch = min(max(start, 1), MOST_EXAMPLES)
    while True:
        trials.append((batch, needs(batch)))
        fits, fails = (batch, fails) if trials[-1][1] <= limit else (fits, batch)
        step = max(1, int(fits * slack))
        if fails - fits <= step:
            return fits
        guess = _crossing(trials, limit)
        if fails > MOST_EXAMPLES:
            guess = min(guess or _LONGEST_STRIDE * fits, _LONGEST_STRIDE * fits)
            guess = max(guess, 2 * fits) if len(trials) % 4 == 0 else guess
        elif guess is None or len(trials) % 4 == 0:
            guess = (fits + fails) // 2 if fits else 1
        batch = min(max(guess, fits + step), fails - 1)


def _crossing(trials: list[tuple[int, int]], limit: int) -> int | None:
    """Extrapolate the last two trials to the limit. With one trial, the line goes through the origin."""
    (first, low), (second, high) = sorted([(0, 0), *trials][-2:])
    return first + (limit - low) * (second - first) // (high - low) if high > low else None
