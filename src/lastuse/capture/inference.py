"""What a call of an operator returns, worked out on fake tensors once for each set of argument types."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from lastuse.capture.fake_kernels import (
    FakeKernels,
)
from lastuse.capture.stand_ins import Form, StandIn
from lastuse.capture.symbols import SYMBOLIC, Translator
from lastuse.errors import CaptureError
from lastuse.internals import (
    FakeTensor,
    OpOverload,
    enable_python_dispatcher,
    fake_like,
    pytree,
    schema_of,
    storage_id,
)
from lastuse.ir.nodes import Var


class Inferred(NamedTuple):
    """What a call returns, with a `Form` in the place of each tensor."""

    value: Any
    is_view: bool = False  # it shares the storage of the first argument
    unbacked: frozenset[Any] = frozenset()  # torch's symbols for what it reads from the data


class ShapeInference:
    """The forms of one capture, and the results of its calls so far. Its `mode` must be active."""

    def __init__(self, environment: ShapeEnv, translator: Translator) -> None:
        self.mode = FakeKernels(shape_env=environment, allow_non_fake_inputs=True)
        self.mode.cache_enabled = False
        self._environment, self._translator = environment, translator
        self._forms: dict[Hashable, Form] = {}
        self._results: dict[Hashable, Inferred] = {}
        self._inputs: dict[Hashable, Form] = {}
        self._fakes: dict[Var, FakeTensor] = {}  # these remember sizes that their data gave

    def infer(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Inferred:
        """Work out what a call returns.

        A call whose result depends on data is not remembered: each gets symbols of its own.
        """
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
        """Forget the sizes that came from tensors' data, since some of that may have changed."""
        self._fakes.clear()

    def _fake(self, tensor: StandIn) -> FakeTensor:
        if tensor.variable not in self._fakes:
            self._fakes[tensor.variable] = _copy(tensor.form.template)
        return self._fakes[tensor.variable]

    def form_of(self, fake: Any) -> Form:
        """Give the one `Form` for a fake tensor."""
        check_layout(fake)
        geometry = (fake.shape, fake.stride(), fake.storage_offset(), fake.untyped_storage().nbytes())
        key = (fake.dtype, fake.device, fake.is_conj(), fake.is_neg(), _key(geometry))
        if key not in self._forms:
            self._forms[key] = Form(_copy(fake), self._translator.type(fake))
        return self._forms[key]

    def dense(self, shape: Sequence[Any], order: Sequence[int], dtype: torch.dtype, device: Any) -> Form:
        """Give the form of a dense tensor. `order` has its dimensions from the outermost to the innermost."""
        strides, step = [1] * len(shape), 1
        for dim in reversed(order):
            strides[dim], step = step, step * shape[dim]
        return self.strided(shape, strides, 0, dtype, device)

    def strided(
        self, shape: Sequence[Any], strides: Sequence[Any], offset: int, dtype: torch.dtype, device: Any
    ) -> Form:
        """Give the form of a tensor with this geometry."""
        key = (_key((shape, strides)), offset, dtype, device)
        if key not in self._inputs:
            fake = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            if offset:
                span = offset + fake.untyped_storage().nbytes() // dtype.itemsize
                fake = fake.new_empty(span).as_strided(shape, strides, offset)
            self._inputs[key] = self.form_of(fake)
        return self._inputs[key]


def check_layout(tensor: torch.Tensor) -> None:
    """Refuse a tensor that is not plainly strided."""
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
