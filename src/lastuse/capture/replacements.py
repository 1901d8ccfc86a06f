"""The torch functions that cannot run on stand-ins as they are, and what a capture does in their place.

Each replacement is given the recorder, the original function, and that function's arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lastuse.capture.indexing import indexed
from lastuse.capture.recorder import Recorder
from lastuse.capture.recurrent import CELLS, record_layers
from lastuse.capture.stand_ins import ABSENT, StandIn, UnknownText
from lastuse.capture.symbols import SYMBOLIC
from lastuse.errors import CaptureError
from lastuse.internals import (
    pytree,
    tensor_of_symbols,
)
from lastuse.memory.access import is_same_view


def _needs_data(recorder: Recorder, function: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensor, StandIn):
        raise CaptureError(f"Python code needs the memory of a tensor, for {function.__name__}()")
    return function(tensor, *args, **kwargs)


def _only_temporaries(what: str) -> Callable[..., Any]:
    def call(recorder: Recorder, function: Any, tensor: Any, *args: Any) -> Any:
        if isinstance(tensor, StandIn) and tensor.is_input:
            raise CaptureError(f"it {what} of {tensor.variable.name}, which a planned call would not")
        return function(tensor, *args)

    return call


def _assign_data(recorder: Recorder, function: Any, tensor: Any, value: Tensor) -> None:
    with recorder.recording():
        tensor, value = recorder.swapped([tensor, value], [])
        own, other = (None if item.has_become else item.original for item in (tensor, value))
        if own is not None and other is not None and is_same_view(own, other):
            recorder.twins.append((own, other))  # it changes nothing, as long as they stay so
        else:
            tensor.become(value)


def _tensor(recorder: Recorder, function: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    leaves = pytree.tree_leaves(data) if recorder.environment.var_to_range else ()
    is_symbolic = any(isinstance(item, SYMBOLIC) for item in leaves)
    return (tensor_of_symbols if is_symbolic else function)(data, *args, **kwargs)


def _deep_copy(recorder: Recorder, function: Any, tensor: Tensor, memo: Any) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _batch_norm(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """With fixed statistics its last two results are made only for a model that calls it by name."""
    result, *saved = function(*args, **kwargs)
    if any(item.variable is ABSENT and item.numel() for item in saved):
        raise CaptureError("it calls native_batch_norm with fixed statistics; use batch_norm")
    return result, *(
        result.new_empty(0, dtype=item.dtype) if item.variable is ABSENT else item for item in saved
    )


def _written(recorder: Recorder, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> str:
    return UnknownText()


def _listed(recorder: Recorder, function: Any, tensor: Tensor) -> Any:
    return tensor.tolist()


_MEMORY = "numpy __array__ __dlpack__ data_ptr untyped_storage storage __reduce_ex__ apply_ map_ is_set_to"
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **{getattr(Tensor, name): _needs_data for name in _MEMORY.split()},
    Tensor.data.__set__: _assign_data,  # type: ignore[attr-defined]
    Tensor.grad.__get__: _only_temporaries("reads the gradient"),  # type: ignore[union-attr]
    Tensor.grad.__set__: _only_temporaries("sets the gradient"),  # type: ignore[union-attr]
    Tensor.__getitem__: lambda recorder, function, tensor, index: indexed(tensor, index),
    Tensor.__deepcopy__: _deep_copy,
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__), _written),
    Tensor.tolist: _listed,
    torch.tensor: _tensor,
    torch.native_batch_norm: _batch_norm,
    **dict.fromkeys(CELLS, record_layers),
}
