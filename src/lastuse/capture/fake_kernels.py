"""Torch's fake kernels, which give a result's shape, strides and dtype, corrected where they are wrong."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from lastuse.internals import (
    CLAMPS_SLICES,
    FakeTensorMode,
    OpOverload,
    call_composite,
    is_composite,
    schema_of,
)

_aten = torch.ops.aten
_CPU_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_RECURRENT = frozenset({_aten.lstm.input, _aten.gru.input, _aten.rnn_tanh.input, _aten.rnn_relu.input})
_KNOWN_WHOLE = (_aten.size.default, _aten.stride.default, _aten.storage_offset.default)


class FakeKernels(FakeTensorMode):
    """The fake mode that runs torch's fake kernels, corrected where they differ from the real ones."""

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Give the fake result of one call."""
        kwargs = kwargs or {}
        if op is _aten._grouped_mm.default:
            with self:
                return _grouped_product(*args, **kwargs)
        if op in _RECURRENT and args[0].device.type == "cuda":
            with self:
                return _recurrent_results(*args, **kwargs)
        if op is _aten.slice.Tensor and len(args) > 2:
            args = (*args[:2], *(_clamped(item, args[0].size(args[1])) for item in args[2:4]), *args[4:])
        # Left to itself, a composite would choose its path as for the meta device.
        if isinstance(op, OpOverload) and is_composite(op) and op not in _KNOWN_WHOLE:
            with self:
                is_symbolic = self.shape_env is not None and self.shape_env.var_to_range
                return op.decompose(*args, **kwargs) if is_symbolic else call_composite(op, args, kwargs)
        result: Any = super().dispatch(op, types, args, kwargs)
        if op is _CPU_ATTENTION and args[0].dtype == torch.float64 and result[1].dtype != torch.float64:
            with self:  # torch 2.11 has the sums of exponentials in float32 here
                return result[0], result[1].to(torch.float64)
        if op is _aten.native_group_norm.default:
            with self:
                return _strided_like(result[0], args[0]), *result[1:]
        if isinstance(op, OpOverload) and _combines_with_scalar(op, args):
            with self:
                return _strided_like(result, args[0])
        return result


def _combines_with_scalar(op: OpOverload, args: Sequence[Any]) -> bool:
    """Whether the call is like `x / 2`, for which the real kernel keeps all of the strides of `x`."""
    if torch.Tag.pointwise not in op.tags or schema_of(op).is_mutable or len(args) < 2:
        return False
    is_declared = isinstance(schema_of(op).arguments[1].type, torch.TensorType)
    return is_declared and isinstance(args[0], torch.Tensor) and getattr(args[1], "ndim", 0) == 0


def _strided_like(result: Any, operand: torch.Tensor) -> Any:
    """`result`, with the stride that `operand` has for a batch of one channels-last image.

    That stride reaches no element, but convolutions and norms go by it in choosing their result's layout.
    """
    if not isinstance(result, torch.Tensor) or result.dim() not in (4, 5) or operand.dim() != result.dim():
        return result
    wanted = [
        (result.size(0), 1),
        (result.stride(1), 1),
        *zip(result.stride()[1:], operand.stride()[1:], strict=True),
    ]
    if not all(statically_known_true(found == expected) for found, expected in wanted):
        return result
    return result.new_empty_strided(result.shape, operand.stride())


def _clamped(index: Any, size: Any) -> Any:
    """An end of a slice that is known to lie in the dimension, so that the slice's size is known too."""
    is_variable = type(index) is torch.SymInt and index.node.has_hint()
    if is_variable and not statically_known_true(index >= 0) and not statically_known_true(index < 0):
        index = torch.sym_max(index if index >= 0 else index + size, 0)  # its sign becomes a condition
    if CLAMPS_SLICES or index is None:
        return index
    if statically_known_true(index == sys.maxsize) or not guard_or_false(index >= 0):
        return index
    return index if guard_or_false(index <= size) else torch.sym_min(index, size)


def _grouped_product(
    left: torch.Tensor, right: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> torch.Tensor:
    """Torch's fake kernel takes only bfloat16. The real one takes any floats, and pads rows to 16 bytes."""
    groups = (
        offs.shape
        if left.dim() == right.dim() == 2
        else left.shape[:1]
        if right.dim() == 3 == left.dim()
        else ()
    )
    dtype, rows, columns = out_dtype or left.dtype, left.size(-2), right.size(-1)
    step = 16 // dtype.itemsize
    padded = (columns + step - 1) // step * step
    strides = (rows * padded, padded, 1)[1 - len(groups) :]
    return torch.empty_strided((*groups, rows, columns), strides, dtype=dtype, device=left.device)


def _recurrent_results(data: torch.Tensor, hx: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """The output, with time outermost in memory, and the states. The way to cuDNN would need real weights."""
    *_, is_bidirectional, is_batch_first = options
    states = [hx] if isinstance(hx, torch.Tensor) else hx
    steps, batch = data.size(int(is_batch_first)), data.size(int(not is_batch_first))
    output = data.new_empty(steps, batch, states[0].size(2) * (1 + is_bidirectional))
    ends = (state.new_empty(state.shape) for state in states)
    return output.transpose(0, 1) if is_batch_first else output, *ends
