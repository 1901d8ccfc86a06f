"""The few kernels that passes add to programs. Each is right for any strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lastuse.devices.cuda.attention import attention, attention_backward
from lastuse.devices.cuda.draws import draw_states
from lastuse.devices.table import device_named
from lastuse.ir.operators import LOGSUMEXP, MAX, MEAN, MIN
from lastuse.memory import gradients
from lastuse.ops import bits, caches, checks, fetching, grouped, native, online, recurrent, resample

KERNELS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (native, fetching, caches, recurrent, online, bits, grouped, resample, checks)
    for name, function in module.KERNELS.items()
}

_aten = torch.ops.aten
_COMBINE: dict[str, Callable[..., Tensor]] = {
    MAX: torch.maximum,
    MIN: torch.minimum,
    LOGSUMEXP: torch.logaddexp,
    **online.MERGES,
}


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    KERNELS[f"lastuse.{function.__name__}"] = function
    return function


@_kernel
def empty(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: str) -> Tensor:
    """Allocate a dense tensor whose dimensions lie in `order`, outermost first."""
    return torch.empty_permuted(shape, tuple(order), dtype=dtype, device=device)


@_kernel
def zeros(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: str) -> Tensor:
    """Allocate a dense tensor of zeros whose dimensions lie in `order`."""
    return empty(shape, order, dtype, device).zero_()


@_kernel
def draw(
    shape: Sequence[int],
    order: Sequence[int],
    probability: float,
    device: str,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw dropout's mask as booleans, taking the same numbers from the generator as a float mask would."""
    return empty(shape, order, torch.bool, device).bernoulli_(probability, generator=generator)


@_kernel
def draw_fused(
    shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, p: float, device: str
) -> Tensor:
    """Draw the mask of a GPU's fused dropout. Its numbers depend on the dtype, and on no data."""
    mask: Tensor = _aten.native_dropout.default(empty(shape, order, dtype, device), p, True)[1]
    return mask


@_kernel
def add_to(total: Tensor, part: Tensor, stored: bool = False) -> None:
    """Add `part` to `total` in place; block by block if the total is `stored`."""
    if not stored:
        total.add_(part)
        return
    for index, block in gradients.blocks(total):
        block.add_(part.expand(total.shape)[index])


@_kernel
def add_product(total: Tensor, left: Tensor, right: Tensor, stored: bool = False) -> None:
    """Add `left @ right` to `total` without making the product."""
    if not stored:
        total.addmm_(left, right)
        return
    for (rows, columns), block in gradients.blocks(total):
        block.addmm_(left[rows], right[:, columns])


@_kernel
def add_rows(total: Tensor, rows: Tensor, indices: Tensor, padding_index: int, stored: bool = False) -> None:
    """Add an embedding's gradient to `total` without making it."""
    indices, rows = indices.reshape(-1), rows.reshape(-1, total.size(1))
    if stored:
        for (own, columns), block in gradients.blocks(total):
            chosen = ((indices >= own.start) & (indices < own.stop) & (indices != padding_index)).nonzero()[
                :, 0
            ]
            if len(chosen):
                block.index_add_(0, indices[chosen] - own.start, rows[chosen, columns])
        return
    padding = total[padding_index].clone() if padding_index >= 0 else None
    total.index_add_(0, indices, rows)
    if padding is not None:
        total[padding_index] = padding


@_kernel
def combine(total: Tensor, part: Tensor, how: str, index: int, count: int, extent: int) -> None:
    """Fold the result of `count` rows from `index`, out of `extent`, into `total`, which starts as zeros."""
    if how == MEAN:
        total.add_(part, alpha=count / extent)
    elif index == 0:
        total.copy_(part)
    else:
        _COMBINE[how](total, part, out=total)


@_kernel
def assign_(self: Tensor, src: Tensor, slices: Sequence[Sequence[Any]]) -> Tensor:
    """Copy `src` into a part of `self`. Each of `slices` has a dimension, a start, an end and a step."""
    part = self
    for bounds in slices:
        part = _aten.slice.Tensor(part, *bounds)
    part.copy_(src)
    return self


@_kernel
def assign(self: Tensor, src: Tensor, slices: Sequence[Sequence[Any]]) -> Tensor:
    """Return a copy of `self` with `src` written into the given slices."""
    result: Tensor = assign_(self.clone(), src, slices)
    return result


@_kernel
def softmax_(self: Tensor, dim: int, log: bool) -> Tensor:
    """Compute softmax or its logarithm, over `self` if that is contiguous, as torch's kernel requires."""
    op = _aten._log_softmax if log else _aten._softmax
    result: Tensor = op.out(self, dim, False, out=self) if self.is_contiguous() else op(self, dim, False)
    return result


@_kernel
def normalize(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor
) -> Tensor:
    """Recompute a training batch norm's result from the statistics that it saved."""
    scale = invstd if weight is None else invstd * weight
    return torch.native_batch_norm(input, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]


def _label_weights(target: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The labels with 0 for each that is ignored, and what each counts for."""
    counted = target != ignore_index
    labels = target.long() * counted
    return labels, counted if weight is None else torch.where(counted, weight[labels], 0)


@_kernel
def total_weight(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """Sum the weights of the labels that are not ignored, which a mean loss divides by."""
    return _label_weights(target, weight, ignore_index)[1].sum(dtype=dtype)


@_kernel
def cross_entropy_backward_(
    self: Tensor, scale: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> Tensor:
    """Turn rows of log-probabilities into the gradient of `scale` times their losses, by their logits."""
    labels, weights = _label_weights(target, weight, ignore_index)
    factors = torch.where(weights != 0, scale * weights, 0).unsqueeze(1)
    return self.exp_().mul_(factors).scatter_add_(1, labels.unsqueeze(1), factors.neg())


@_kernel
def cross_entropy_backward(
    self: Tensor, scale: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> Tensor:
    """Do what `cross_entropy_backward_` does, on a copy."""
    result: Tensor = cross_entropy_backward_(self.clone(), scale, target, weight, ignore_index)
    return result


_kernel(attention)
_kernel(attention_backward)
_kernel(draw_states)


@_kernel
def causal_attention(query: Tensor, key: Tensor, value: Tensor, offset: int, scale: float | None) -> Tensor:
    """Compute causal attention for the queries from position `offset` on, without a mask.

    They see all keys before `offset`, and the rest causally. The two softmaxes merge by their normalisers.
    """
    attend = device_named(str(query.device)).attend
    near = slice(offset, offset + query.size(2))
    result, total = attend(query, key[:, :, near], value[:, :, near], True, scale)
    if offset:
        earlier, earlier_total = attend(query, key[:, :, :offset], value[:, :, :offset], False, scale)
        result.lerp_(earlier, earlier_total.sub_(total).sigmoid_().unsqueeze(-1).to(result.dtype))
    attended: Tensor = result
    return attended


# These hand over to the caller's own objects, through the `host` that it passes to the program.


@_kernel
def store(host: Any, index: int, value: Tensor) -> None:
    """Put `value` where the model's own code put it, which lets go of what was there."""
    host.store(index, value)


@_kernel
def gradient(host: Any, index: int) -> Tensor:
    """Return the `.grad` of a parameter, made as zeros if it has none."""
    result: Tensor = host.gradient(index)
    return result


@_kernel
def stored_gradient(host: Any, index: int) -> Tensor:
    """Return the `.grad` of a parameter that lives in a store, as that gradient does too."""
    result: Tensor = host.gradient(index, stored=True)
    return result


@_kernel
def update(host: Any, index: int, parameter: Tensor, gradient: Tensor, scratch: int) -> None:
    """Let the optimizer change a parameter whose gradient is final."""
    host.update(index)
