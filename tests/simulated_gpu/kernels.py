"""CUDA's own operators, with the results, the scratch and the demands on layout that their sources have.

Where a real kernel would silently misread an operand, this one raises.
"""

import math
import warnings
from typing import NamedTuple

import torch
from torch.nn import functional

import simulated_gpu

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_KERNELS = {}


def register():
    for name, function in _KERNELS.items():
        _library.impl(name, function, "CUDA")
    if simulated_gpu.build.efficient_shares_heads:
        _EFFICIENT_BACKWARD.py_kernels[torch._C.DispatchKey.Meta] = _efficient_backward_shapes
        with warnings.catch_warnings(action="ignore"):
            _library.impl(_EFFICIENT_BACKWARD, _efficient_backward_shapes, "Meta", allow_override=True)
    return set(_KERNELS)


def _kernel(function):
    _KERNELS[function.__name__] = function
    return function


def _require(holds, message):
    if not holds:
        raise RuntimeError(f"on a real GPU this would fail, or be wrong: {message}")


def _twin(tensor):
    """The same memory as a tensor of the host. A kernel on a part of it stands for the read."""
    if tensor is None or not tensor.is_cuda:
        return tensor
    tensor.as_strided((min(tensor.numel(), 1),), (1,)).clone()
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        same, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _uploaded(values, like=None, order=None):
    if like is not None:
        return torch.empty_like(like).copy_(values, non_blocking=True)
    made = torch.empty_permuted(
        values.shape, order or tuple(range(values.dim())), dtype=values.dtype, device="cuda"
    )
    return made.copy_(values, non_blocking=True)


def _wide_product(left, right, dtype):
    _require(left.dtype == right.dtype and dtype == torch.float32, "this widens two matrices of one dtype")
    is_refused = left.dtype == torch.half and torch.backends.cuda.matmul.allow_fp16_accumulation
    _require(not is_refused, "cuBLAS does not widen what it may add up in half precision")
    made = _uploaded(_twin(left).float() @ _twin(right).float())
    made[:0] @ made[:0].T  # for the workspace
    return made


_KERNELS["mm.dtype"] = _wide_product

# Attention

_BY_POSITION = (0, 2, 1, 3)
_FLASH_DRAWS = 32  # for each head
_EFFICIENT_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
_EFFICIENT_SHAPES = torch._meta_registrations.meta__scaled_dot_product_efficient_backward


def _check_aligned(**tensors):
    for name, tensor in tensors.items():
        if tensor is not None:
            outer = [
                stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1
            ]
            starts = (tensor.storage_offset(), *outer)
            is_aligned = all(start * tensor.element_size() % 16 == 0 for start in starts)
            _require(is_aligned and tensor.stride(-1) == 1, f"{name} is not aligned: {tensor.stride()}")


def _check_half(query):
    _require(query.dtype in (torch.half, torch.bfloat16), "this kernel takes only half precision")


class _Draws(NamedTuple):
    """Where a call's random numbers start, and how many each head has. Without those, they are the call's."""

    seed: int
    offset: int
    each: int | None

    def uniform(self, shape):
        if self.each is None:
            return self._from(self.offset, shape)
        heads = [self._from(self.offset + at * self.each, shape[2:]) for at in range(shape[0] * shape[1])]
        return torch.stack(heads).view(shape)

    def _from(self, offset, shape):
        source = torch.Generator("cpu").manual_seed(hash((self.seed, offset)) % (1 << 32))
        return torch.rand(shape, generator=source, device="cpu")


def _new_draws(dropout_p, query, each):
    count = query.size(0) * query.size(1) * each if each else 16
    return _Draws(*simulated_gpu.generator.take(count if dropout_p else 0), each)


def _dropped(query, key, value, bias, dropout_p, is_causal, scale, draws):
    """The mask depends on each head's place in the whole call, as with Philox."""
    key, value = (item.repeat_interleave(query.size(1) // key.size(1), 1).float() for item in (key, value))
    scores = query.float() @ key.mT * (scale or 1 / math.sqrt(query.size(-1))) + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores, (draws.uniform(scores.shape) >= dropout_p) / (1 - dropout_p), key, value


def _forward(tensors, dropout_p, is_causal, scale, draws):
    query, key, value, bias = map(_twin, tensors)
    if not dropout_p and query.size(-1) == value.size(-1):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale)
    scores, kept, _, value = _dropped(query, key, value, bias, dropout_p, is_causal, scale, draws)
    return (scores.softmax(-1) * kept @ value).to(query.dtype), scores.logsumexp(-1)


def _backward(tensors, dropout_p, is_causal, scale, draws, wants_bias=False):
    """The gradients of the query, the key, the value and perhaps the bias, on the host."""
    grad, query, key, value, bias, out, total = map(_twin, tensors)
    if not dropout_p and not wants_bias and query.size(-1) == value.size(-1):
        flash = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return flash(grad, query, key, value, out, total, 0.0, is_causal, attn_mask=bias, scale=scale)
    scores, kept, keys, values = _dropped(query, key, value, bias, dropout_p, is_causal, scale, draws)
    weights, grad = (scores - total[..., None]).exp(), grad.float()
    by_score = weights * (grad @ values.mT * kept - (grad * out).sum(-1, keepdim=True))
    scaled = by_score * (scale or 1 / math.sqrt(query.size(-1)))
    shared = [
        item.unflatten(1, (key.size(1), -1)).sum(2)
        for item in (scaled.mT @ query.float(), (weights * kept).mT @ grad)
    ]
    return [item.to(query.dtype) for item in (scaled @ keys, *shared, by_score)]


def _accumulator(query):
    """Backward sums the query's gradient in float32."""
    return query.new_empty(query.shape, dtype=torch.float32)


@_kernel
def _scaled_dot_product_flash_attention(
    query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None
):
    _check_half(query)
    _check_aligned(query=query, key=key, value=value)
    _require(not is_causal or query.size(2) == key.size(2), "flash attention is causal from the last key")
    draws = _new_draws(dropout_p, query, _FLASH_DRAWS)
    out, total = _forward((query, key, value, None), dropout_p, is_causal, scale, draws)
    state = _uploaded(torch.tensor(draws[:2], device="cpu").view(torch.uint64))
    lengths = query.size(2), key.size(2)
    return (
        _uploaded(out, query),
        _uploaded(total),
        None,
        None,
        *lengths,
        state,
        state.new_empty(()),
        query.new_empty(0),
    )


@_kernel
def _scaled_dot_product_flash_attention_backward(
    grad,
    query,
    key,
    value,
    out,
    total,
    cum_q,
    cum_k,
    max_q,
    max_k,
    dropout_p,
    is_causal,
    state,
    unused,
    *,
    scale=None,
):
    _check_half(query)
    _check_aligned(query=query, key=key, value=value)
    _require(
        total.is_contiguous() and total.shape == query.shape[:3], "the log-sum-exp is read as contiguous"
    )
    _require(
        state.is_cuda and state.numel() == 2, "the kernel is handed the address of the generator's state"
    )
    scratch = [_accumulator(query), *(item.transpose(1, 2).contiguous() for item in (grad, out))]
    if key.size(1) != query.size(1):
        scratch += [key.new_empty(*query.shape[:2], *key.shape[2:]) for _ in range(2)]
    draws = _Draws(*_twin(state).view(torch.int64).tolist(), _FLASH_DRAWS)
    found = _backward((grad, query, key, value, None, out, total), dropout_p, is_causal, scale, draws)
    return tuple(map(_uploaded, found, (query, key, value)))


def _check_efficient(query, key, value, bias):
    _check_aligned(query=query, key=key, value=value, bias=bias)
    may_share = simulated_gpu.build.efficient_shares_heads
    _require(may_share or query.size(1) == key.size(1), "the efficient kernel shares no heads")
    _require(bias is None or bias.shape == (*query.shape[:3], key.size(2)), "the bias does not broadcast")


@_kernel
def _scaled_dot_product_efficient_attention(
    query, key, value, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None
):
    _check_efficient(query, key, value, bias)
    draws = _new_draws(dropout_p, query, query.size(2) * key.size(2))
    out, total = _forward((query, key, value, bias), dropout_p, is_causal, scale, draws)
    total = (
        functional.pad(total, (0, -total.size(2) % 32), value=math.inf)
        if compute_log_sumexp
        else total[..., :0]
    )
    on_host = (torch.tensor(number, device="cpu") for number in draws[:2])
    return _uploaded(out, order=_BY_POSITION), _uploaded(total), *on_host


@_kernel
def _scaled_dot_product_efficient_attention_backward(
    grad, query, key, value, bias, out, total, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None
):
    _check_efficient(query, key, value, bias)
    _check_aligned(logsumexp=total)
    _require(total.size(2) == -(-query.size(2) // 32) * 32, "the log-sum-exp is padded to 32 rows")
    _require(
        out.size(2) == 1 or out.stride(2) == out.size(1) * out.size(3), "the result's rows have no stride"
    )
    _require(not dropout_p or seed.is_cpu, "the seed is read on the host")
    _scratch = _accumulator(query), grad.transpose(1, 2).contiguous()
    tensors = grad, query, key, value, bias, out, total[..., : query.size(2)]
    draws = _Draws(int(seed), int(offset), query.size(2) * key.size(2))
    found = _backward(tensors, dropout_p, is_causal, scale, draws, wanted[3])
    gradients = [_uploaded(item, order=_BY_POSITION) for item in found[:3]]
    if not wanted[3]:
        return *gradients, None
    return *gradients, _uploaded(functional.pad(found[3], (0, -key.size(2) % 16)))[..., : key.size(2)]


def _efficient_backward_shapes(grad, query, key, value, bias, *rest, **options):
    """The fake kernel of a torch that shares heads, from that of one that does not."""
    found = _EFFICIENT_SHAPES(grad, query, key, value, bias, *rest, **options)
    shared = (
        torch.empty_permuted(x.shape, _BY_POSITION, dtype=x.dtype, device=x.device) for x in (key, value)
    )
    return found[0], *shared, found[3]


@_kernel
def _scaled_dot_product_cudnn_attention(
    query, key, value, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, debug=False, *, scale=None
):
    _check_half(query)
    _check_aligned(query=query, key=key, value=value)
    draws = _new_draws(dropout_p, query, None)
    out, total = _forward((query, key, value, bias), dropout_p, is_causal, scale, draws)
    out = _uploaded(out, query if out.shape == query.shape else None)
    total = _uploaded(total[..., None]) if compute_log_sumexp else None
    state = (_uploaded(torch.tensor(number, device="cpu")) for number in draws[:2])
    return out, total, None, None, query.size(2), key.size(2), *state, None


@_kernel
def _scaled_dot_product_cudnn_attention_backward(
    grad,
    query,
    key,
    value,
    out,
    total,
    seed,
    offset,
    bias,
    cum_q,
    cum_k,
    max_q,
    max_k,
    p,
    is_causal,
    *,
    scale=None,
):
    _check_half(query)
    _check_aligned(query=query, key=key, value=value, out=out)
    _require((max_q, max_k) == (query.size(2), key.size(2)), "the lengths are taken from the arguments")
    _require(total.is_contiguous() and total.shape == (*query.shape[:3], 1), "the statistics are contiguous")
    _scratch = _accumulator(query)
    tensors = grad, query, key, value, bias, out, total[..., 0]
    found = _backward(tensors, p, is_causal, scale, _Draws(int(_twin(seed)), int(_twin(offset)), None))
    return tuple(map(_uploaded, found, (query, key, value)))


# Normalisation


def _check_packed(*tensors):
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    for tensor in tensors:
        _require(any(tensor.is_contiguous(memory_format=item) for item in formats), "cuDNN takes no gaps")


@_kernel
def cudnn_batch_norm(input, weight, bias, mean, variance, training, momentum, eps):
    _check_packed(input)
    results = aten.native_batch_norm(input, weight, bias, mean, variance, training, momentum, eps)
    return *results, input.new_empty(0, dtype=torch.uint8)


@_kernel
def cudnn_batch_norm_backward(input, grad, weight, mean, variance, saved_mean, saved_inverse, eps, reserve):
    _check_packed(input, grad)
    statistics = mean, variance, saved_mean, saved_inverse
    return aten.native_batch_norm_backward(grad, input, weight, *statistics, True, eps, [True] * 3)


@_kernel
def miopen_batch_norm(input, weight, bias, mean, variance, training, momentum, eps):
    return cudnn_batch_norm(input, weight, bias, mean, variance, training, momentum, eps)[:3]


@_kernel
def miopen_batch_norm_backward(input, grad, weight, mean, variance, saved_mean, saved_inverse, eps):
    return cudnn_batch_norm_backward(
        input, grad, weight, mean, variance, saved_mean, saved_inverse, eps, None
    )


@_kernel
def native_batch_norm_backward(
    grad, input, weight, mean, variance, saved_mean, saved_inverse, train, eps, wanted
):
    """Only its fused path does without saved statistics. Empty ones it works out from the running ones."""
    is_fused = wanted[0] and (train or any(wanted[1:])) and not input.movedim(1, -1).is_contiguous()
    for saved in (saved_mean, saved_inverse):
        _require(is_fused or saved is not None, "the saved statistics must be defined")
        is_wide = saved is None or saved.dtype == torch.promote_types(input.dtype, torch.float32)
        _require(is_wide or saved.dtype == input.dtype, "the saved statistics have the dtype of the sums")
    saved = (saved_mean, saved_inverse) if train else (None, None)
    tensors = map(_twin, (grad, input, weight, mean, variance, *saved))
    found = aten.native_batch_norm_backward(*tensors, train, eps, wanted)
    return tuple(item if item is None else _uploaded(item, order=item.dim_order()) for item in found)


@_kernel
def _fused_rms_norm(input, normalized_shape, weight, eps):
    values, dims = _twin(input), tuple(range(-len(normalized_shape), 0))
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    inverse = (values.square().mean(dims, keepdim=True) + (eps or torch.finfo(values.dtype).eps)).rsqrt()
    out = values * inverse * (1 if weight is None else _twin(weight))
    return _uploaded(out.to(input.dtype)), _uploaded(inverse)


@_kernel
def _fused_rms_norm_backward(grad, input, normalized_shape, inverse, weight, wanted):
    _require(inverse.is_contiguous(), "the inverse of the root is read as contiguous")
    dims, inverse = tuple(range(-len(normalized_shape), 0)), _twin(inverse)
    normal, grad = _twin(input) * inverse, _twin(grad).to(inverse.dtype)
    scaled = grad * (1 if weight is None else _twin(weight))
    by_input = (scaled - normal * (scaled * normal).mean(dims, keepdim=True)) * inverse
    by_weight = (grad * normal).reshape(-1, *normalized_shape).sum(0)
    pairs = zip((by_input, by_weight), wanted, strict=True)
    return tuple(_uploaded(item.to(input.dtype)) if is_wanted else None for item, is_wanted in pairs)
