"""The kernels that fusion and freezing add to programs, and the model of their time.

`devices/cpu/cpp` implements the `NATIVE` ones. Each allocates its result and nothing else. A form with a
trailing underscore writes that over its first argument, if that has the result's layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from lastuse.devices.cpu.kernels import kernel_library
from lastuse.errors import ProgramError
from lastuse.internals import kernel_of
from lastuse.ir.nodes import Op, Var
from lastuse.ir.sizes import Sizes
from lastuse.passes.native.formulas import FUSED, read_in_step
from lastuse.passes.native.products import ADDEND, CONVOLVE, PRODUCT, Native
from lastuse.passes.native.selection import ATTEND, MAX_POOL

NATIVE = (FUSED, PRODUCT, CONVOLVE, ATTEND, MAX_POOL)
OPERATORS = frozenset({*NATIVE, f"{FUSED}_", f"{PRODUCT}_", f"{CONVOLVE}_"})
PRODUCTS = frozenset({PRODUCT, CONVOLVE, f"{PRODUCT}_", f"{CONVOLVE}_"})
_MATRIX_INSTRUCTIONS = {
    "bfloat16": ("amx_bf16", "bf16"),
    "float16": ("amx_fp16", "avx512_fp16", "fp16_arith"),
}
_CALL_SECONDS = 5e-6
_FLOPS, _WIDE_FLOPS = 170e9, 420e9  # a second; the second is with panels of 64 columns, and pairs double it
_WEIGHT_BYTES, _CACHED_BYTES = 25e9, 40e9  # weights come from main memory


def available() -> Native | None:
    """Describe the native kernels, building them on first use. None if they cannot be had."""
    library = kernel_library()
    if library is None:
        return None
    has = torch.cpu.get_capabilities()
    outdone_in = tuple(dtype for dtype, names in _MATRIX_INSTRUCTIONS.items() if any(map(has.get, names)))
    return Native(library.panel_width, library.has_pairs, outdone_in)


@cache
def operator(name: str) -> Any:
    """Return the registered operator behind one of the `OPERATORS`."""
    library = kernel_library()
    if library is None:
        raise ProgramError(
            f"the program calls {name}, which needs a C++ compiler; compile the model again on this machine"
        )
    return getattr(library.operators, name.removeprefix("lastuse.")).default


def fused(operands: Any, shape: Any, order: Any, formula: str) -> Any:
    """Evaluate a formula, as `passes/native/formulas.py` writes it, in one pass over the operands."""
    return kernel_of(operator(FUSED))(operands, shape, order, formula)


def product(
    input: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, activation: str
) -> Any:
    """Compute `activation(linear(input, weight, bias) + addend)`. The weight may be packed in panels."""
    return kernel_of(operator(PRODUCT))(input, weight, bias, addend, activation)


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    addend: Tensor | None,
    activation: str,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
) -> Any:
    """Compute `activation(convolution + bias + addend)`, channels-last, with a weight packed in panels."""
    return kernel_of(operator(CONVOLVE))(
        input, weight, bias, addend, activation, kernel, stride, padding, dilation
    )


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, offset: Any, scale: Any, order: Any) -> Any:
    """Compute attention, which is causal from the position `offset` unless that is None."""
    return kernel_of(operator(ATTEND))(query, key, value, mask, offset, scale, order)


def max_pool(input: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Any:
    """Compute 2D max pooling of a channels-last tensor."""
    return kernel_of(operator(MAX_POOL))(input, kernel, stride, padding, dilation)


def _overwriting(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: kernel_of(operator(name))(self, *arguments)


def panels(
    weight: Tensor, bias: Tensor | None, width: int, paired: bool = False, groups: int = 1
) -> tuple[Tensor, Tensor]:
    """Pack a weight into panels of `width` result columns, with their rows back to back; and its bias.

    Both are float32, unless the weight is `paired`: the elements of each two rows then alternate. No panel
    spans two of the `groups`.
    """
    if groups > 1:
        each = [panels(part, None, width)[0] for part in weight.chunk(groups)]
        return torch.cat(each), _as_bias(bias, weight)
    columns = weight.size(0)
    rows = weight.movedim(1, -1).reshape(columns, -1)
    rows = rows.contiguous().view(torch.int32) if paired else rows
    packed = rows.new_zeros(
        -(-columns // width), rows.size(1), width, dtype=None if paired else torch.float32
    )
    whole = columns // width
    packed[:whole] = rows[: whole * width].unflatten(0, (whole, width)).mT
    packed[whole:, :, : columns % width] = rows[whole * width :].T
    packed = packed.view(weight.dtype).view(len(packed), -1, width) if paired else packed
    return packed, _as_bias(bias, weight)


def _as_bias(bias: Tensor | None, weight: Tensor) -> Tensor:
    made = weight.new_zeros(len(weight), dtype=torch.float32)
    return made if bias is None else made.copy_(bias)


def winograd(weight: Tensor) -> Tensor:
    """Transform 3x3 filters into the 4x4 factors of the terms that `cpp/winograd.h` makes of a patch."""
    weight = weight.float()
    for dim in (2, 3):
        first, middle, last = weight.unbind(dim)
        weight = torch.stack([first, (first + last + middle) / 2, (first + last - middle) / 2, last], dim)
    return weight


def fold_norm(
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    """Fold a fixed batch norm into the weight and bias of the convolution before it."""
    factor = (variance.double() + epsilon).rsqrt() * (1 if scale is None else scale)
    offset = ((0 if bias is None else bias) - mean.double()) * factor + (0 if shift is None else shift)
    factor = factor.to(torch.promote_types(weight.dtype, torch.float32)).view(-1, *[1] * (weight.dim() - 1))
    return (weight * factor).to(weight.dtype), offset.to(weight.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    **{f"lastuse.{item.__name__}": item for item in (fused, product, convolve, attend, max_pool)},
    **{f"lastuse.{item.__name__}": item for item in (panels, winograd, fold_norm)},
    **{f"{name}_": _overwriting(f"{name}_") for name in (FUSED, PRODUCT, CONVOLVE)},
}


def overwritable(op: Op) -> Iterator[Var]:
    """Yield the operands over which a native call can write its result."""
    if op.name == FUSED:
        yield from read_in_step(op)
    elif op.name in PRODUCTS and op.operands.count(op.args[ADDEND]) == 1:
        yield op.args[ADDEND]


def overwrite(op: Op, operand: Var) -> Op:
    """Return the in-place form of a native call, which takes the target as a further first argument."""
    return replace(op, name=f"{op.name}_", args=(operand, *op.args))


def product_seconds(op: Op, sizes: Sizes) -> float:
    """Model the time of a native product or convolution.

    Widening keeps up with memory, so a tile costs only its call and one more reading of the weight.
    """
    data, weight = op.args[op.name.endswith("_") :][:2]
    flops = 2 * prod(op.result.tensor.sizes_at(sizes)) * weight.tensor.sizes_at(sizes)[1]
    if op.name.startswith(CONVOLVE) and op.args[-4] == (3, 3):  # Winograd's form makes four results at once
        flops //= 4 if weight.tensor.shape[1] == 16 * data.tensor.shape[1] else 1
    is_packed = weight.tensor.rank == 3
    rate = _WIDE_FLOPS if is_packed and weight.tensor.shape[2] >= 64 else _FLOPS
    rate *= 2 if is_packed and weight.tensor.dtype == "bfloat16" else 1
    moved = sum(var.tensor.bytes_at(sizes) for var in (data, op.result))
    return (
        _CALL_SECONDS + flops / rate + weight.tensor.bytes_at(sizes) / _WEIGHT_BYTES + moved / _CACHED_BYTES
    )
