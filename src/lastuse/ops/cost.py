"""A model of a kernel's time. It is the same on every run, so plans repeat.

Only ratios matter: the search compares plans with each other. What makes small tiles slow is that each
call has a fixed cost, and that a product or a convolution packs its weights again for each. On a GPU
they also leave part of the device idle.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import prod

from lastuse.devices.device import Rates
from lastuse.devices.table import device_named
from lastuse.ir.devices import is_host, working_device
from lastuse.ir.fetching import FETCHING, PUT_AWAY, adds_in_store
from lastuse.ir.nodes import Op, Var
from lastuse.ir.recurrent import LSTM_LAYER, LSTM_LAYER_BACKWARD, RECURRENT_BACKWARD
from lastuse.ir.sizes import Sizes
from lastuse.ir.types import TensorType, itemsize
from lastuse.ops import fetching, grouped, native
from lastuse.ops.equation import labels
from lastuse.ops.resolve import arguments, base_name

_VIEW_SECONDS = 1.5e-6
_CONVOLUTION_CALL_SECONDS = 30e-6
_SMALL_VOLUME = 20480  # channels times depth times height
_SCALAR_SUM_PASSES = 16
_FEW_IMAGES = 16
_UNFOLDING_PASSES = 4  # windows are copied out element by element, and packed again for the product

_PRODUCTS = frozenset(
    "linear mm bmm matmul linalg_matmul _int_mm _addmm_activation addmm baddbmm lastuse.add_product".split()
)
_COPIES = frozenset("copy_ clone contiguous _to_copy".split())
_RECURRENT = frozenset("lstm gru rnn_tanh rnn_relu".split())
# Passes over memory that an operator's arithmetic is worth, where that is not one.
_PASSES = {
    **dict.fromkeys("tanh erf gelu gelu_backward mish sin cos log pow softplus".split(), 4),
    **dict.fromkeys("exp sigmoid silu silu_backward softmax _softmax log_softmax _log_softmax".split(), 2),
    **dict.fromkeys("layer_norm native_layer_norm native_batch_norm group_norm native_group_norm".split(), 2),
    **dict.fromkeys("max_pool2d max_pool2d_with_indices sort topk lastuse.draw".split(), 10),
    **dict.fromkeys("lastuse.moments lastuse.exponentials lastuse.extreme lastuse.unpack_bits".split(), 5),
    "lastuse.draw_bits": 4000,  # the generator takes several nanoseconds for each of a byte's bits
    **dict.fromkeys("lastuse.empty empty empty_like".split(), 0),
}


def tensor_bytes(var: object, sizes: Sizes) -> int:
    """Return the bytes of a dense tensor of this variable's type, or 0 for anything else."""
    return var.type.bytes_at(sizes) if isinstance(var, Var) and isinstance(var.type, TensorType) else 0


def distinct_bytes(var: Var, sizes: Sizes) -> int:
    """Return a tensor's bytes without the repeats of an expanded dimension."""
    if not isinstance(var.type, TensorType) or 0 not in var.type.strides:
        return tensor_bytes(var, sizes)
    shape = zip(var.type.sizes_at(sizes), var.type.strides, strict=True)
    return prod(size for size, stride in shape if stride != 0) * itemsize(var.type.dtype)


@cache
def family_of(name: str) -> str:
    """Classify an operator as product, attention, convolution or recurrent, or else give its base name."""
    name = base_name(name)
    if name in _PRODUCTS:
        return "product"
    if "attention" in name:
        return "attention"
    return "convolution" if name.startswith("conv") else "recurrent" if name in _RECURRENT else name


def seconds(op: Op, sizes: Sizes, is_view: bool, threads: int) -> float:
    """Model a call's time from its arithmetic, the bytes that it moves and a fixed cost."""
    if is_view:
        return _VIEW_SECONDS
    if op.name in FETCHING or op.name == PUT_AWAY:
        return fetching.seconds(op, sizes)
    if adds_in_store(op):
        return fetching.adding_seconds(op, sizes) + seconds(replace(op, kwargs={}), sizes, False, threads)
    if op.name in native.PRODUCTS:
        return native.product_seconds(op, sizes)
    tensors = [var for var in (*op.results, *op.operands) if isinstance(var.type, TensorType)]
    machine = device_named(working_device(op)).rates
    if machine.sync_seconds and (transferred := _transferred_bytes(op, sizes)):
        return machine.sync_seconds + transferred / machine.link_bytes
    moved = sum(distinct_bytes(var, sizes) for var in tensors)
    family = family_of(op.name)
    if op.name in (grouped.GROUPED_MM, grouped.ADD_GROUPED_PRODUCT):
        return _grouped_seconds(op, sizes, machine)
    if family in _FLOPS and (flops := _FLOPS[family](op, sizes)):
        if machine.busy_elements > 1:
            flops = int(flops / _busy_share(tensors[0], sizes, machine))
        width = max(itemsize(tensors[-1].tensor.dtype if family == "product" else tensors[0].tensor.dtype), 2)
        if family == "convolution":
            is_product = unfolded_bytes(op, sizes) or (threads == 1 and _is_product_by_image(op, sizes))
            rate = (machine.product_flops if is_product else machine.convolution_flops)[min(width, 8)]
            fixed = _convolution_kernels(op) * _CONVOLUTION_CALL_SECONDS
            return fixed + flops / rate + (moved + _repacked_bytes(op, sizes)) / machine.packed_bytes
        if family == "product" and tensors[1].tensor.rank > 2 and not tensors[1].tensor.is_contiguous:
            # The input is copied, and the bias is added apart.
            moved += tensor_bytes(tensors[0], sizes) + tensor_bytes(tensors[1], sizes)
        return (
            machine.call_seconds + flops / machine.product_flops[min(width, 8)] + moved / machine.packed_bytes
        )
    if family == "embedding":
        moved = 2 * tensor_bytes(op.result, sizes)
    elif family == "lastuse.add_rows":
        moved = 3 * tensor_bytes(op.args[1], sizes)
    rate = machine.cached_bytes if moved <= machine.cache_size else machine.memory_bytes
    if family in _COPIES and _transposes(tensors):
        rate = machine.packed_bytes / 2
    passes = _PASSES.get(family, 1)
    if family == "native_batch_norm" and _sums_one_by_one(op):
        passes = _SCALAR_SUM_PASSES
    return machine.call_seconds + (max(passes * moved / machine.cached_bytes, moved / rate) if passes else 0)


def _transposes(tensors: list[Var]) -> bool:
    """Whether their neighbours in memory lie along different dimensions, counted from the last."""
    innermost = {
        dim - var.tensor.rank
        for var in tensors
        for dim, (size, stride) in enumerate(zip(var.tensor.shape, var.tensor.strides, strict=True))
        if stride == 1 and size != 1
    }
    return len(innermost) > 1


def _sums_one_by_one(op: Op) -> bool:
    """Whether a batch norm gathers its statistics without vectors: on the CPU, unless channels are last."""
    data = op.args[0].tensor
    return bool(arguments(op)["training"] and is_host(data.device) and data.order[-1] != 1)


def _repacked_bytes(op: Op, sizes: Sizes) -> int:
    """What a convolution moves besides its operands and results, each once.

    Backward is a kernel for each gradient, and each packs the output's gradient and the weight anew.
    """
    given, kernels = arguments(op), _convolution_kernels(op)
    each = tensor_bytes(given["weight"], sizes) + _UNFOLDING_PASSES * unfolded_bytes(op, sizes)
    return kernels * each + (kernels - 1) * tensor_bytes(given.get("grad_output"), sizes)


def _is_product_by_image(op: Op, sizes: Sizes) -> bool:
    """Whether torch, on one thread, leaves a convolution to a matrix product for each image."""
    given = arguments(op)
    data, weight = given["input"].tensor, given["weight"].tensor
    is_pointwise = {*weight.shape[2:], *(given.get("stride") or ())} == {1}
    return is_pointwise and is_host(data.device) and data.sizes_at(sizes)[0] < _FEW_IMAGES


def _convolution_kernels(op: Op) -> int:
    return sum(arguments(op).get("output_mask", (True,))[:2])


def unfolded_bytes(op: Op, sizes: Sizes) -> int:
    """Return the bytes of the windows that torch copies out for a small 3D convolution, skipping oneDNN.

    A tile can be that small where the whole is not, and is then several times slower.
    """
    given = arguments(op)
    if given.get("transposed") or "transpose" in op.name or not op.name.startswith("aten.conv"):
        return 0
    if given["input"].tensor.rank != 5 or not is_host(given["input"].tensor.device):
        return 0
    shape, weight = (given[name].tensor.sizes_at(sizes) for name in ("input", "weight"))
    if shape[0] > 1 or prod(shape[:4]) > _SMALL_VOLUME or given["groups"] != 1 or min(weight[-2:]) > 3:
        return 0
    output = tensor_bytes(given.get("grad_output") or op.results[0], sizes)
    return int(prod(weight[1:]) * output // max(weight[0], 1) * (prod(weight[2:]) > 1))


def _grouped_seconds(op: Op, sizes: Sizes, machine: Rates) -> float:
    """Model a grouped product. Tokens are sorted by expert, so each further tile reads one more matrix."""
    given = arguments(op)
    left, right = (given[name].tensor.sizes_at(sizes) for name in ("self", "mat2"))
    width = itemsize(given["self"].tensor.dtype)
    rows, depth, columns = prod(left[:-1]), left[-1], right[-1]
    groups = given["offs"].tensor.sizes_at(sizes)[0] if given.get("offs") else 1
    moved = width * (rows * depth + depth * columns + rows * columns)
    working = 2 * rows * depth * columns / machine.product_flops[max(width, 2)] + moved / machine.packed_bytes
    written = sum(var.tensor.bytes_at(sizes) for var in op.results) / machine.memory_bytes
    return (2 + groups / 4) * machine.call_seconds + working + written


def _transferred_bytes(op: Op, sizes: Sizes) -> int:
    """What a copy moves between the host and an accelerator."""
    if base_name(op.name) not in ("_to_copy", "copy_", "copy"):
        return 0
    on_host = (var for var in (*op.results, *op.operands) if is_host(getattr(var.type, "device", "")))
    return max((tensor_bytes(var, sizes) for var in on_host), default=0)


def _busy_share(result: Var, sizes: Sizes, machine: Rates) -> float:
    """Libraries split a long sum to keep some of the device at work, however small the result is."""
    return min(max(prod(result.tensor.sizes_at(sizes)) / machine.busy_elements, 1 / 16), 1)


def _product_flops(op: Op, sizes: Sizes) -> int:
    left = op.operands[1 if "add" in op.name else 0].tensor.sizes_at(sizes)
    result = (op.results or op.operands)[0].tensor.sizes_at(sizes)
    return 2 * prod(result) * left[-1]


def _attention_flops(op: Op, sizes: Sizes) -> int:
    """Blocks of few queries run below the kernel's best rate."""
    given = arguments(op)
    if "key" not in given:
        return 0
    query, key = (given[name].tensor.sizes_at(sizes) for name in ("query", "key"))
    causal = bool(given.get("is_causal")) or "offset" in given
    penalty = 1.0 if query[-2] >= 768 else 1.08 if query[-2] >= 192 else 1.2
    return int(
        (10 if "backward" in op.name else 4) * prod(query) * key[-2] * penalty * (0.6 if causal else 1)
    )


def _convolution_flops(op: Op, sizes: Sizes) -> int:
    given = arguments(op)
    transposed = given.get("transposed") or "transpose" in op.name
    walked = given.get("input") if transposed else given.get("grad_output") or op.results[0]
    passes = _convolution_kernels(op)
    if walked is None or "weight" not in given:
        return 0
    return int(
        2 * passes * prod(walked.tensor.sizes_at(sizes)) * prod(given["weight"].tensor.sizes_at(sizes)[1:])
    )


def _einsum_flops(op: Op, sizes: Sizes) -> int:
    extents: dict[str, int] = {}
    for term, var in zip(op.args[0].replace(" ", "").split("->")[0].split(","), op.args[1], strict=True):
        for label, size in zip(labels(term, var.tensor.rank) or [], var.tensor.sizes_at(sizes), strict=False):
            extents[label] = max(extents.get(label, 1), size)
    return 2 * prod(extents.values())


def _recurrent_flops(op: Op, sizes: Sizes) -> int:
    """The weights are read again at each step, which costs as much as 20 more sequences."""
    given = arguments(op)
    shape = op.operands[0].tensor.sizes_at(sizes)
    steps = shape[int(bool(given.get("batch_first")))]
    weights = sum(prod(var.tensor.sizes_at(sizes)) for var in given["params"])
    return int(2 * (prod(shape[:-1]) + 20 * steps) * weights)


def _layer_flops(op: Op, sizes: Sizes) -> int:
    """Backward does forward's products again, and twice as many of its own."""
    steps, batch, _ = op.operands[0].tensor.sizes_at(sizes)
    tensors = op.args[0] if op.name == RECURRENT_BACKWARD else op.args[1]
    weights = sum(prod(var.tensor.sizes_at(sizes)) for var in tensors if var.tensor.rank == 2)
    return (2 if op.name == LSTM_LAYER else 8) * steps * (batch + 20) * weights


_FLOPS: dict[str, Callable[[Op, Sizes], int]] = {
    "product": _product_flops,
    "attention": _attention_flops,
    "convolution": _convolution_flops,
    "einsum": _einsum_flops,
    "recurrent": _recurrent_flops,
    **dict.fromkeys((LSTM_LAYER, LSTM_LAYER_BACKWARD, RECURRENT_BACKWARD), _layer_flops),
}
