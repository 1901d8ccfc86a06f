"""A model of the scratch that a kernel takes from torch's allocator.

The search works with it, and probes correct it. It has the last word where a call cannot be probed.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from lastuse.devices.table import device_named
from lastuse.ir.attention import described
from lastuse.ir.caches import BLOCKWISE_ATTENTION
from lastuse.ir.devices import is_host
from lastuse.ir.fetching import GROUPED_PRODUCT, READ, adds_in_store
from lastuse.ir.nodes import Op, variables
from lastuse.ir.recurrent import (
    LSTM_LAYER,
    LSTM_LAYER_BACKWARD,
    ONEDNN_LAYER,
    RECURRENT_BACKWARD,
    saved_bytes,
)
from lastuse.ir.sizes import Sizes
from lastuse.ir.types import channels_last, dense_strides, itemsize
from lastuse.ops import bits, caches, fetching, grouped
from lastuse.ops.cost import distinct_bytes, family_of, tensor_bytes, unfolded_bytes
from lastuse.ops.resolve import arguments, base_name

# Scratch as a multiple of the first operand: the copies that the kernel makes.
_COPIES = {"logsumexp": 1, "rms_norm": 2, "cross_entropy_loss": 2, "cosine_similarity": 3, "einsum": 1}
_COPIES |= {"lastuse.moments": 1, "lastuse.exponentials": 1}
WANT_CONTIGUOUS = frozenset(
    "linear layer_norm native_layer_norm softmax _softmax log_softmax _log_softmax".split()
)
_MULTIPLY = frozenset(
    map(family_of, ("aten.mm", "aten.mv", "aten.einsum", "aten.lstm", RECURRENT_BACKWARD, *grouped.GROUPED))
)


def multiplies(op: Op) -> bool:
    """Return whether the kernel is known to multiply matrices, and so takes its device's workspace for
    that.
    """
    return family_of(op.name) in _MULTIPLY


def scratch(op: Op, sizes: Sizes, threads: int) -> int:
    """Model what a kernel takes from the allocator and frees before it returns, besides a workspace."""
    family, name = family_of(op.name), base_name(op.name)
    if adds_in_store(op):
        return fetching.adding_scratch(op, sizes)
    if op.name == BLOCKWISE_ATTENTION or op.name in caches.IN_STORE:
        return caches.scratch_bytes(op, sizes)
    if family == "attention":
        return _attention_scratch(op, sizes, threads)
    if family == "convolution":
        return _convolution_scratch(op, sizes)
    if modelled := _MODELS.get(family.removesuffix("_")):
        return modelled(op, sizes)
    if name == "lastuse.update":
        return int(op.args[4])
    if name == "lastuse.draw_bits":
        return bits.draw_scratch(op.result.tensor.sizes_at(sizes))
    if name == "lastuse.draw_fused":  # the operand and the result that it does not need
        each = tensor_bytes(op.result, sizes) * itemsize(op.args[2].text)
        return each + device_named(op.result.tensor.device).block_bytes(each)
    if name == "lastuse.draw":
        return 4 * tensor_bytes(op.result, sizes)
    if name in ("max_pool2d", "max_pool3d"):
        return 8 * prod(op.result.tensor.sizes_at(sizes))
    if name in _COPIES:
        return _COPIES[name] * tensor_bytes(op.operands[0], sizes)
    copied = op.operands if name == "matmul" else op.operands[:1] if name in WANT_CONTIGUOUS else ()
    return sum(
        tensor_bytes(var, sizes) for var in copied if var.tensor.rank > 2 and not var.tensor.is_contiguous
    )


def _attention_scratch(op: Op, sizes: Sizes, threads: int) -> int:
    given = arguments(op)
    if "key" not in given:
        return 0
    query, key, value = (given[name].tensor.sizes_at(sizes) for name in ("query", "key", "value"))
    type_, mask = given["query"].tensor, given.get("attn_mask")
    is_fused = len(query) == 4 and query[0] == key[0]
    if is_fused and base_name(op.name) == "scaled_dot_product_attention":
        call = described(op)._replace(width=query[-1], value_width=value[-1])
        is_fused = device_named(type_.device).attention_kernel(call) is not None
    if not is_fused:
        return int(10 * prod(query[:-1]) * key[-2] + 4 * (prod(query) + prod(key)))
    if not is_host(type_.device):
        return _gpu_attention_scratch(op, sizes)
    rows = min(query[-2], 256 if query[-2] >= 768 else 64 if query[-2] >= 192 else 32)
    total = 4 * threads * rows * (min(key[-2], 512) + query[-1] + 2) + 4 * prod(query[:-1])
    if mask is not None and mask.tensor.dtype == "bool":
        total += 4 * tensor_bytes(mask, sizes)
    doubled = "backward" in op.name or "offset" in given
    return int(2 * total + tensor_bytes(given["query"], sizes) if doubled else total)


def _gpu_attention_scratch(op: Op, sizes: Sizes) -> int:
    """A mask is made additive and aligned. Backward packs two operands, and sums in float32 for each head."""
    given = arguments(op)
    query, key = (given[name].tensor.sizes_at(sizes) for name in ("query", "key"))
    mask, query_bytes = given.get("attn_mask"), tensor_bytes(given["query"], sizes)
    total = 8 * prod(query[:-1]) + (query_bytes if "offset" in given else 0)
    if mask is not None:
        copies = (mask.tensor.dtype == "bool") + (key[-2] % 8 != 0)
        elements = distinct_bytes(mask, sizes) // itemsize(mask.tensor.dtype)
        total += copies * elements * itemsize(given["query"].tensor.dtype)
    if "backward" in op.name:
        shared = 8 * prod((*query[:2], *key[2:])) if query[1] != key[1] else 0
        total += 4 * prod(query) + 2 * query_bytes + shared
    return int(total)


def _convolution_scratch(op: Op, sizes: Sizes) -> int:
    """oneDNN works in a blocked layout of its own: it copies its operands in, and its result out."""
    given = arguments(op)
    data, weight = tensor_bytes(given.get("input"), sizes), tensor_bytes(given.get("weight"), sizes)
    if columns := unfolded_bytes(op, sizes):
        return columns
    if "grad_output" in given:
        return tensor_bytes(given["grad_output"], sizes) + data + weight + 2 * _repacked_bytes(given, sizes)
    if op.operands[0].tensor.order[-1] == 1:
        return weight + _repacked_bytes(given, sizes)
    packed = 0 if op.operands[0].tensor.is_contiguous else data  # as for some rows of a larger image
    return packed + max(tensor_bytes(op.results[0], sizes), data + weight) + _repacked_bytes(given, sizes)


def _repacked_bytes(given: dict[str, Any], sizes: Sizes) -> int:
    """Torch first copies a weight that has gaps, or whose channels lie otherwise than the input's."""
    if "input" not in given or "weight" not in given:
        return 0
    data, weight = given["input"].tensor, given["weight"].tensor
    order = channels_last(weight.rank) if data.order[-1] == 1 else None
    return 0 if weight.has_strides(dense_strides(weight.shape, order)) else int(weight.bytes_at(sizes))


def _elements(op: Op, sizes: Sizes) -> int:
    return prod(op.operands[0].tensor.sizes_at(sizes))


def _recurrent_scratch(op: Op, sizes: Sizes) -> int:
    """One layer has its gates for all steps at once, beside the output of the layer before."""
    given, type_ = arguments(op), op.operands[0].tensor
    *steps, width = type_.sizes_at(sizes)
    gates, hidden = given["params"][1].tensor.sizes_at(sizes)
    directions, is_deep = 1 + given["bidirectional"], given["num_layers"] > 1
    copied = width if given.get("batch_first") else 0
    if base_name(op.name) == "lstm" and type_.dtype != "float64":  # oneDNN's
        layer = copied + 2 * max(width, directions * hidden * is_deep, hidden) + (directions + 1) * hidden
    else:
        layer = max(gates + hidden, copied + gates - hidden) + 3 * (directions - 1) * hidden
    return int(prod(steps) * (layer + directions * hidden * is_deep) * itemsize(type_.dtype))


def _onednn_layer_scratch(op: Op, sizes: Sizes) -> int:
    """The gates of all steps, and a workspace where that is not a result."""
    steps, batch, _ = op.operands[0].tensor.sizes_at(sizes)
    hidden = op.operands[2].tensor.sizes_at(sizes)[1]
    made_again = 8 * (op.name == LSTM_LAYER_BACKWARD)
    workspace = 0 if op.name == ONEDNN_LAYER else saved_bytes(op, sizes)
    return (17 + made_again) * steps * batch * hidden + workspace


def _recurrent_backward_scratch(op: Op, sizes: Sizes) -> int:
    """What forward saves, its gates for all steps and its output, and the weights' gradients twice over."""
    tensors, states = op.args[0], 2 if op.args[3] == "lstm" else 1
    steps, batch, _ = tensors[0].tensor.sizes_at(sizes)
    gates, hidden = tensors[2 + states].tensor.sizes_at(sizes)
    unsaved = steps * batch * (gates + hidden) * itemsize(tensors[0].tensor.dtype)
    return int(
        saved_bytes(op, sizes) + unsaved + 2 * sum(tensor_bytes(var, sizes) for var in tensors[1 + states :])
    )


def indexes_by_mask(op: Op) -> bool:
    """Return whether a mask is turned into indices, as it is unless all its elements are set to one
    number.
    """
    if base_name(op.name).removesuffix("_") not in ("index", "index_put"):
        return False
    given = arguments(op)
    indices = [var.tensor for var in variables(given["indices"])]
    fills = len(indices) == 1 and "values" in given and given["values"].tensor.numel == 1
    return any(itemsize(item.dtype) == 1 for item in indices) and not (fills and not given["accumulate"])


def _mask_scratch(op: Op, sizes: Sizes) -> int:
    indices = [var.tensor for var in variables(arguments(op)["indices"])] if indexes_by_mask(op) else []
    return sum(8 * item.rank * prod(item.sizes_at(sizes)) for item in indices if itemsize(item.dtype) == 1)


def _masked_select_scratch(op: Op, sizes: Sizes) -> int:
    """The mask as integers, and their running sum."""
    return 16 * max(prod(var.tensor.sizes_at(sizes)) for var in (*op.operands, *op.results))


def _unique_scratch(op: Op, sizes: Sizes) -> int:
    """A sorted copy, and the positions that its elements came from."""
    return 2 * tensor_bytes(op.operands[0], sizes) + 16 * _elements(op, sizes)


def _distance_scratch(op: Op, sizes: Sizes) -> int:
    """For a product, each side is copied with its norms."""
    return 2 * sum(tensor_bytes(var, sizes) for var in op.operands) if arguments(op).get("p", 2) == 2 else 0


_MODELS: dict[str, Callable[[Op, Sizes], int]] = {
    name: model
    for names, model in (
        ("recurrent", _recurrent_scratch),
        (
            f"mkldnn_rnn_layer mkldnn_rnn_layer_backward {LSTM_LAYER} {LSTM_LAYER_BACKWARD}",
            _onednn_layer_scratch,
        ),
        (RECURRENT_BACKWARD, _recurrent_backward_scratch),
        ("index index_put", _mask_scratch),
        (GROUPED_PRODUCT, fetching.uploaded_bytes),
        (READ, fetching.decoding_bytes),
        ("masked_select", _masked_select_scratch),
        ("_unique _unique2 unique_dim", _unique_scratch),
        ("sort argsort repeat_interleave", lambda op, sizes: 8 * _elements(op, sizes)),
        ("cdist _cdist_forward _euclidean_dist", _distance_scratch),
    )
    for name in names.split()
}
