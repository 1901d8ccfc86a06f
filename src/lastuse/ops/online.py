"""Online reductions: each tile gives a summary of its rows, and the summaries merge into the whole's.

A summary is one tensor. Its first dimension stacks the parts, and the reduced dimensions stay, with size 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lastuse.ir.online import EXPONENTIALS, EXTREME, MOMENTS


def moments(self: Tensor, dim: Sequence[int]) -> Tensor:
    """Summarise as the count, the mean and the variance, from deviations so that a large mean cancels
    nothing.
    """
    mean = self.mean(tuple(dim), keepdim=True)
    variance = (self - mean).square_().mean(tuple(dim), keepdim=True)
    mean = mean.double()
    return torch.stack([torch.full_like(mean, self.numel() // mean.numel()), mean, variance.double()])


def _merge_moments(first: Tensor, second: Tensor, out: Tensor) -> Tensor:
    count = first[0] + second[0]
    share, gap = second[0] / count, second[1] - first[1]
    variance = torch.lerp(first[2], second[2], share) + gap.square() * share * (1 - share)
    return torch.stack([count, first[1] + gap * share, variance], out=out)


def exponentials(self: Tensor, dim: int) -> Tensor:
    """Summarise as the maximum, and the sum of exponentials relative to it, which is 0 if all are masked."""
    top = self.amax(dim, keepdim=True).clamp_min_(torch.finfo(self.dtype).min)
    return torch.stack([top, (self - top).exp_().sum(dim, keepdim=True)])


def _merge_exponentials(first: Tensor, second: Tensor, out: Tensor) -> Tensor:
    top = torch.maximum(first[0], second[0])
    return torch.stack(
        [top, first[1] * (first[0] - top).exp_() + second[1] * (second[0] - top).exp_()], out=out
    )


def extreme(self: Tensor, dim: int, largest: bool, first: int) -> Tensor:
    """Summarise as the largest element, or the smallest negated, and its position counted from `first`."""
    values, places = (torch.max if largest else torch.min)(self, dim, keepdim=True)
    return torch.stack([(values if largest else -values).double(), places.double() + first])


def _merge_extremes(first: Tensor, second: Tensor, out: Tensor) -> Tensor:
    """As in torch, the first of equals wins, and NaN beats every number."""
    return torch.where(
        (second[0] > first[0]) | (second[0].isnan() & ~first[0].isnan()), second, first, out=out
    )


KERNELS: dict[str, Callable[..., Any]] = {MOMENTS: moments, EXPONENTIALS: exponentials, EXTREME: extreme}
MERGES: dict[str, Callable[..., Tensor]] = {
    MOMENTS: _merge_moments,
    EXPONENTIALS: _merge_exponentials,
    EXTREME: _merge_extremes,
}
