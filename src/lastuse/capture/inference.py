"""What a call of an operator returns, worked out on fake tensors once for each set of argument types."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_or_false, statically_known_true

from lastuse.capture.stand_ins import Form, StandIn
from lastuse.capture.symbols import SYMBOLIC, Translator
from lastuse.errors import CaptureError
from lastuse.internals import (
    CLAMPS_SLICES,
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    call_composite,
    enable_python_dispatcher,
    fake_like,
    is_composite,
    pytree,
    schema_of,
    storage_id,
)
from lastuse.ir.nodes import Var

_aten = torch.ops.aten


class Inferred(NamedTuple):
    """What a call returns, with a `Form` in the place of each tensor."""

    value: Any
    is_view: bool = False  # it shares the storage of the first argument
    unbacked: frozenset[Any] = frozenset()  # torch's symbols for what it reads from the data


class _Kernels(FakeTensorMode):
    """Torch's fake kernels, corrected where they differ from the real ones."""

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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


_CPU_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_RECURRENT = frozenset({_aten.lstm.input, _aten.gru.input, _aten.rnn_tanh.input, _aten.rnn_relu.input})
_KNOWN_WHOLE = (_aten.size.default, _aten.stride.default, _aten.storage_offset.default)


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


class Inference:
    """The forms of one capture, and the results of its calls so far. It needs its `mode` to be active."""

    def __init__(self, environment: ShapeEnv, translator: Translator) -> None:
        self.mode = _Kernels(shape_env=environment, allow_non_fake_inputs=True)
        self.mode.cache_enabled = False
        self._environment, self._translator = environment, translator
        self._forms: dict[Hashable, Form] = {}
        self._results: dict[Hashable, Inferred] = {}
        self._inputs: dict[Hashable, Form] = {}
        self._fakes: dict[Var, FakeTensor] = {}  # these remember sizes that their data gave

    def infer(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Inferred:
        """A call whose result depends on data is not remembered: each gets symbols of its own."""
        key = (op, _key(args), tuple([(name, _key(value)) for name, value in kwargs.items()]))
        inferred = self._results.get(key) or self._run(op, args, kwargs)
        if not inferred.unbacked:
            self._results[key] = inferred
        return inferred

    def _run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Inferred:
        fake_args, fake_kwargs = pytree.tree_map_only(StandIn, self._fake, (args, kwargs))
        try:
            # Without Python's forms of the operators, some would fix the variable sizes that they are given.
            with enable_python_dispatcher() if self._environment.var_to_range else nullcontext():
                result = op(*fake_args, **fake_kwargs)
        finally:
            if schema_of(op).is_mutable:
                self.forget_data()
        tensors = [item for item in pytree.tree_leaves(result) if isinstance(item, torch.Tensor)]
        first = fake_args[0] if fake_args else None
        is_view = isinstance(first, torch.Tensor) and any(
            item.layout == torch.strided and storage_id(item) == storage_id(first) for item in tensors
        )
        unbacked = self._translator.unbacked(result) - self._translator.unbacked((args, kwargs))
        self._environment.pending_fresh_unbacked_symbols.clear()
        return Inferred(
            pytree.tree_map_only(torch.Tensor, self.form_of, result), is_view, frozenset(unbacked)
        )

    def forget_data(self) -> None:
        """Some tensor's data may have changed."""
        self._fakes.clear()

    def _fake(self, tensor: StandIn) -> FakeTensor:
        if tensor.variable not in self._fakes:
            self._fakes[tensor.variable] = _copy(tensor.form.template)
        return self._fakes[tensor.variable]

    def form_of(self, fake: Any) -> Form:
        check_layout(fake)
        geometry = (fake.shape, fake.stride(), fake.storage_offset(), fake.untyped_storage().nbytes())
        key = (fake.dtype, fake.device, fake.is_conj(), fake.is_neg(), _key(geometry))
        if key not in self._forms:
            self._forms[key] = Form(_copy(fake), self._translator.type(fake))
        return self._forms[key]

    def dense(self, shape: Sequence[Any], order: Sequence[int], dtype: torch.dtype, device: Any) -> Form:
        """`order` has the dimensions from the outermost in memory to the innermost."""
        strides, step = [1] * len(shape), 1
        for dim in reversed(order):
            strides[dim], step = step, step * shape[dim]
        return self.strided(shape, strides, 0, dtype, device)

    def strided(
        self, shape: Sequence[Any], strides: Sequence[Any], offset: int, dtype: torch.dtype, device: Any
    ) -> Form:
        key = (_key((shape, strides)), offset, dtype, device)
        if key not in self._inputs:
            fake = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            if offset:
                span = offset + fake.untyped_storage().nbytes() // dtype.itemsize
                fake = fake.new_empty(span).as_strided(shape, strides, offset)
            self._inputs[key] = self.form_of(fake)
        return self._inputs[key]


def check_layout(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise CaptureError("it makes or reads a tensor that is sparse, nested or quantised")


def _copy(fake: FakeTensor) -> FakeTensor:
    made = fake_like(FakeTensor, fake)
    made.constant = made.real_tensor = made.pytype = made.dispatch_keys = None
    made.nonzero_memo = made.item_memo = made.unique_memo = made.unique_consecutive_memo = None
    return made


def _key(item: Any) -> Hashable:
    cls: Any = type(item)
    if cls is StandIn:
        return item.form
    if cls is list or cls is tuple or cls is torch.Size:
        return tuple([_key(part) for part in item])
    return (cls, item.node.expr if cls in SYMBOLIC else item)
