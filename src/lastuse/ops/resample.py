"""The kernels that resample some rows of an image at any scale, and give their share of its gradient.

Resampling is separable. Along the dimension that is cut, each row is a weighted sum of a few of the input's,
at the positions that torch takes for the whole. Torch's own kernel does the other dimensions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import floor
from typing import Any, NamedTuple

import torch
from torch import Tensor

RESAMPLE, RESAMPLE_BACKWARD = "lastuse.resample", "lastuse.resample_backward"
_CUBIC = -0.75  # the slope of torch's cubic kernel at 1


class _Resampling(NamedTuple):
    """One of ATen's `upsample_*` operators with its options. Sizes and scales are those in space."""

    operator: str
    input_size: Sequence[int]
    output_size: Sequence[int]
    align_corners: bool | None
    scales: Sequence[float | None]

    def options(self, place: int) -> list[Any]:
        """The last arguments of a call that leaves the dimension at `place` as it is."""
        scales = [None if at == place else scale for at, scale in enumerate(self.scales)]
        return scales if self.align_corners is None else [self.align_corners, *scales]

    def taps(self, place: int, rows: slice, like: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """For those rows of the output, the rows of the input that they read, each with its weights."""
        before, after, scale = self.input_size[place], self.output_size[place], self.scales[place]
        if "nearest" in self.operator:
            nearest = getattr(torch.ops.aten, self.operator[:-2] + "1d").default
            positions = torch.arange(before, dtype=like.dtype, device=like.device)
            return [(nearest(positions[None, None], [after], scale)[0, 0, rows].long(), None)]
        positions = torch.arange(rows.start, rows.stop, dtype=like.dtype, device=like.device)
        if self.align_corners:
            positions *= (before - 1) / max(after - 1, 1)
        else:
            positions.add_(0.5).mul_(1 / scale if scale else before / after).sub_(0.5)
        if "cubic" not in self.operator:
            positions.clamp_min_(0)
        first = positions.floor()
        past = positions - first
        weights = _cubic_weights(past) if "cubic" in self.operator else {0: 1 - past, 1: past}
        shape = (-1, *[1] * (len(self.input_size) - 1 - place))
        return [((first + at).long().clamp_(0, before - 1), item.view(shape)) for at, item in weights.items()]


def _cubic_weights(past: Tensor) -> dict[int, Tensor]:
    def near(x: Tensor) -> Tensor:
        return ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1

    def far(x: Tensor) -> Tensor:
        return ((_CUBIC * x - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC

    return {-1: far(past + 1), 0: near(past), 1: near(1 - past), 2: far(2 - past)}


def _whole(operator: str, input_size: Sequence[int], output_size: Any, *options: Any) -> _Resampling:
    """Describe the resampling of the whole image. Without an output size, the scales give it."""
    pairs = zip(input_size[2:], options[1], strict=True)
    return _Resampling(operator, input_size[2:], output_size or [floor(a * b) for a, b in pairs], *options)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def resample(
    input: Tensor,
    operator: str,
    output_size: Sequence[int] | None,
    align_corners: bool | None,
    scales: Sequence[float | None],
    dim: int,
    start: int,
    count: int,
) -> Tensor:
    """Compute `count` rows from `start`, along `dim`, of what an `upsample_*` operator makes of `input`."""
    whole, place = _whole(operator, input.shape, output_size, align_corners, scales), dim - 2
    terms = (
        (_wide(input.index_select(dim, rows)), weights)
        for rows, weights in whole.taps(place, slice(start, start + count), _wide(input.new_empty(())))
    )
    total, weights = next(terms)
    if weights is not None:
        total.mul_(weights)
    for term, weights in terms:
        total += term if weights is None else term.mul_(weights)
    size = [count if at == place else item for at, item in enumerate(whole.output_size)]
    made: Tensor = getattr(torch.ops.aten, operator).default(total, size, *whole.options(place))
    return made.to(input.dtype)


def resample_backward(
    grad_output: Tensor,
    operator: str,
    output_size: Sequence[int],
    align_corners: bool | None,
    scales: Sequence[float | None],
    dim: int,
    start: int,
    input_size: Sequence[int],
) -> Tensor:
    """Compute the part of the input's gradient that comes from the output's rows from `start` on."""
    whole, place = _whole(operator, input_size, output_size, align_corners, scales), dim - 2
    count = grad_output.size(dim)
    size = [count if at == dim else item for at, item in enumerate(input_size)]
    backward = getattr(torch.ops.aten, f"{operator}_backward").default
    part = backward(grad_output, grad_output.shape[2:], size, *whole.options(place))
    total = part.new_zeros(tuple(input_size))
    for rows, weights in whole.taps(place, slice(start, start + count), _wide(part.new_empty(()))):
        total.index_add_(dim, rows, part if weights is None else part * weights)
    made: Tensor = total
    return made


KERNELS: dict[str, Callable[..., Any]] = {RESAMPLE: resample, RESAMPLE_BACKWARD: resample_backward}
