"""The kernels of `ir.attention`: torch's three fused ones, behind one signature, right for any strides.

Torch calls them only with what its own forward made, so some take a layout for granted and misread a tile.
Each operand is copied here if, and only if, it lacks what the kernel assumes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lastuse.devices.cuda.draws import (
    State,
    draw_states,
    drawn_from,
    draws_per_head,
    holding_state,
    set_state,
    state_of,
)
from lastuse.internals import no_autocast

_aten = torch.ops.aten
_ALIGNMENT = 16  # bytes, for the start of each row
_ROWS = 32  # the efficient kernel pads its log-sum-exp to a multiple of this
_BY_POSITION = (0, 2, 1, 3)  # the heads of one position lie together


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    kernel: str,
    starts: Tensor | None = None,
    heads: int = 0,
) -> tuple[Tensor, ...]:
    """Run a fused kernel, and return its result, its log-sum-exp and, with dropout, the generator's state.

    With `starts` the operands are a tile of a call with `heads` heads, and each head draws from its start. No
    state is returned then.
    """
    if starts is not None:
        each, found = draws_per_head(kernel, query.size(2) * key.size(2)), []
        for start, part in _consecutive((query, key, value, _for_each(attn_mask, query)), starts, heads):
            arguments: list[Any] = [*part, dropout_p, is_causal, scale, kernel]
            count = part[0].size(0) * part[0].size(1) * each
            found.append(drawn_from(query.device, start, count, partial(attention, *arguments))[:2])
        return _joined(found)
    tensors = tuple(map(_aligned, (query, key, value)))
    if kernel == "efficient":
        bias = _full_bias(attn_mask, query, key)
        out, total, *state = _aten._scaled_dot_product_efficient_attention.default(
            *tensors, bias, True, dropout_p, is_causal, scale=scale
        )
        total = total[..., : query.size(2)]
    elif kernel == "cudnn":
        out, total, _, _, _, _, *state, _ = _aten._scaled_dot_product_cudnn_attention.default(
            *tensors, attn_mask, True, dropout_p, is_causal, scale=scale
        )
        total = total.view(query.shape[:3])
    else:
        out, total, _, _, _, _, *state, _ = _aten._scaled_dot_product_flash_attention.default(
            *tensors, dropout_p, is_causal, scale=scale
        )
    return (out, total, *state) if dropout_p else (out, total)


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    kernel: str,
    state: Sequence[Tensor],
    of_mask: bool,
    starts: Tensor | None = None,
    heads: int = 0,
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, the key and the value, and with `of_mask` that of the mask."""
    if starts is not None:
        options = dropout_p, is_causal, scale, kernel
        operands, parts = (grad, query, key, value, _for_each(attn_mask, query), out, logsumexp), []
        for start, part in _consecutive(operands, starts, heads):
            arguments: list[Any] = [*part, *options, _as_saved(start, kernel, query), of_mask]
            parts.append(attention_backward(*arguments))
        return _joined(parts)
    query, key, value = map(_aligned, (query, key, value))
    state = state or _unread_state(kernel, query)
    sizes = None, None, query.size(2), key.size(2), dropout_p, is_causal
    found: Any
    if kernel == "efficient":
        padding = 0 if torch.version.hip else -query.size(2) % _ROWS
        total = pad(logsumexp, (0, padding), value=math.inf) if padding else logsumexp
        saved = _full_bias(attn_mask, query, key), _packed(out, _BY_POSITION), _packed(total, range(3))
        wanted = [True, True, True, of_mask]
        found = _aten._scaled_dot_product_efficient_attention_backward.default(
            _packed(grad, _BY_POSITION),
            query,
            key,
            value,
            *saved,
            *state,
            dropout_p,
            wanted,
            is_causal,
            scale=scale,
        )
    elif kernel == "cudnn":  # it finds its plans by the query's strides, and expects the result's to match
        order = sorted(range(3), key=lambda dim: -query.stride()[dim])
        grad, out = (_packed(item, (*order, 3)) for item in (grad, out))
        total = _packed(logsumexp, range(3)).unsqueeze(-1)
        found = _aten._scaled_dot_product_cudnn_attention_backward.default(
            grad, query, key, value, out, total, *state, attn_mask, *sizes, scale=scale
        )
    else:
        grad, out = (_packed(item, _BY_POSITION) for item in (grad, out))
        found = _aten._scaled_dot_product_flash_attention_backward.default(
            grad, query, key, value, out, _packed(logsumexp, range(3)), *sizes, *state, scale=scale
        )
    return tuple(found[: 3 + of_mask])


def _consecutive(
    tensors: Sequence[Tensor | None], starts: Tensor, heads: int
) -> Iterator[tuple[State, list[Any]]]:
    """The parts of a tile whose heads draw one after another, each after the state at which it starts.

    That is all of it, unless it has only some of the `heads` of several sequences.
    """
    step = len(starts) if starts.size(1) == heads else 1
    for first in range(0, len(starts), step):
        part = [None if item is None else item[first : first + step] for item in tensors]
        yield State(*starts[first, 0, 0].tolist()), part


def _for_each(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """The mask with a dimension for the sequences."""
    return None if mask is None else mask[(None,) * (4 - mask.dim())].expand(len(query), -1, -1, -1)


def _joined(parts: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    return tuple(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True)))


def _as_saved(state: State, kernel: str, like: Tensor) -> tuple[Tensor, Tensor]:
    """The two tensors in which forward would have left the state. Filling them waits for nothing."""
    if kernel == "efficient":
        return torch.tensor(state.seed, device="cpu"), torch.tensor(state.offset, device="cpu")
    both = like.new_full((2,), state.seed, dtype=torch.int64)
    both[1].fill_(state.offset)
    return both.view(torch.uint64), both.view(torch.uint64)


def _unread_state(kernel: str, like: Tensor) -> tuple[Tensor, Tensor]:
    """Without dropout, backward reads nothing of the generator's state, but may take its address."""
    if kernel == "flash" and not torch.version.hip:
        state = like.new_empty(2, dtype=torch.uint64)
    else:
        state = torch.empty((), dtype=torch.int64, device="cpu" if kernel == "efficient" else like.device)
    return state, state


def _is_aligned(tensor: Tensor) -> bool:
    steps = (int(tensor.storage_offset()), *tensor.stride()[:-1])
    return tensor.stride(-1) == 1 and not any(step * tensor.element_size() % _ALIGNMENT for step in steps)


def _aligned(tensor: Tensor) -> Tensor:
    return tensor if _is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _packed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Without gaps and in this order, even where a dimension of size 1 would hide a stride."""
    strides, step = [0] * tensor.dim(), 1
    for dim in reversed(order):
        strides[dim], step = step, step * tensor.size(dim)
    starts_aligned = tensor.storage_offset() * tensor.element_size() % _ALIGNMENT == 0
    if starts_aligned and tensor.permute(tuple(order)).is_contiguous():
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _full_bias(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """The efficient kernel takes a number for each score, in aligned rows. Repeats cost no memory."""
    if mask is None:
        return None
    columns = key.size(2)
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    mask = mask.expand(*mask.shape[:-1], columns)
    if not _is_aligned(mask) or any(stride % 8 for stride in mask.stride()[:-1]):
        mask = mask.new_empty(*mask.shape[:-1], -(-columns // 8) * 8)[..., :columns].copy_(mask)
    return mask.expand(*query.shape[:3], columns)


@cache
def draws_by_head(kernel: str, device: torch.device) -> bool:
    """Whether tiles of a small call, forward and backward, have the masks of the whole on this GPU."""
    options = 0.5, False, None, kernel
    with holding_state(device), no_autocast(), torch.no_grad():
        dtype = torch.half if kernel == "flash" else torch.float32
        data = torch.arange(2 * 3 * 16 * 8, device=device).sin().to(dtype).view(2, 3, 16, 8)
        start = state_of(device)
        try:
            out, total, *state = attention(data, data, data, None, *options)
            end = state_of(device)
            whole = out, *attention_backward(data, data, data, data, None, out, total, *options, state, False)
            set_state(device, start)
            starts = draw_states(2, 3, draws_per_head(kernel, 16 * 16), str(device))[:, 1:]
            part = data[:, 1:]
            out, total = attention(part, part, part, None, *options, starts, 3)
            saved = out, total, *options, (), False, starts, 3
            tile = out, *attention_backward(part, part, part, part, None, *saved)
        except RuntimeError:  # it lacks the kernel, or keeps its state in another form
            return False
        pairs = zip(whole, tile, strict=True)
        is_same = all(torch.allclose(one[:, 1:], other, rtol=1e-2, atol=1e-2) for one, other in pairs)
        return is_same and state_of(device) == end
