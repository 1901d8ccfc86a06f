"""Results that are made only if they are read, and then have the values that they had at the call.

Its thunk may read a weight that is too large to copy at every call. Such a weight is copied only if the
result is still unread when a change is near: after backward, or before an optimizer's step. Any other change
is noticed, and reading the result is then an error.
"""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lastuse.differentiable.thunks import Thunk
from lastuse.errors import UsageError
from lastuse.internals import NO_TORCH_FUNCTION, make_wrapper_subclass, no_autocast, pytree
from lastuse.ir.operators import View
from lastuse.ir.sizes import Sizes
from lastuse.jit.changes import WriteWatch
from lastuse.memory.access import snapshot

_aten = torch.ops.aten
_lock = threading.RLock()
_unread: weakref.WeakSet[ThunkInputs] = weakref.WeakSet()


class _Borrowed:
    """A tensor of the caller's that a deferred result reads, with the watch that notices a write to it."""

    def __init__(self, owner: Tensor, name: str) -> None:
        self.owner, self.tensor, self.name = owner, owner.detach(), name
        self.is_unchanged = WriteWatch([self.tensor]).is_unchanged


class ThunkInputs:
    """The values of a thunk's inputs at one call. The caller could change those that are `borrowed`."""

    def __init__(self, thunk: Thunk, sizes: Sizes, values: Sequence[Any], borrowed: Iterable[int]) -> None:
        self._thunk, self._sizes, self._values = thunk, sizes, list(values)
        self.view = View.of(thunk.result.tensor, sizes)
        self._borrowed = {at: _Borrowed(values[at], thunk.inputs[at].name) for at in borrowed}
        if self._borrowed:
            with _lock:
                _watch_optimizers()
                _unread.add(self)

    def changing_bytes(self) -> int:
        """The bytes of the borrowed tensors that training is about to change."""
        return sum(
            borrowed.owner.nbytes for borrowed in self._borrowed.values() if borrowed.owner.requires_grad
        )

    def copy(self, is_changing: Callable[[Tensor], bool]) -> None:
        """Stop depending on the borrowed tensors that are about to change."""
        with _lock:
            for at, borrowed in list(self._borrowed.items()):
                if is_changing(borrowed.owner) and borrowed.is_unchanged():
                    self._values[at] = snapshot(self._borrowed.pop(at).tensor)

    def make(self) -> Tensor:
        """Run the thunk, or raise `UsageError` if a borrowed tensor has changed."""
        values = list(self._values)
        for at, borrowed in self._borrowed.items():
            if not borrowed.is_unchanged():
                raise UsageError(
                    f"this result is made only when it is read, and {borrowed.name} has been changed since "
                    "the call; read it before that change, or clone() it"
                )
            values[at] = borrowed.tensor
        with torch.no_grad(), no_autocast():
            (made,) = self._thunk.runner([*map(self._sizes.get, self._thunk.symbols), *values], [0])
        result: Tensor = made.detach()
        return result


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(before_step)


def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Keep the unread results from seeing an optimizer's update."""
    with _lock:
        if _unread:
            updated = {id(item) for group in optimizer.param_groups for item in group["params"]}
            for thunk_inputs in _unread:
                thunk_inputs.copy(lambda tensor: id(tensor) in updated)


class _LazyValue:
    """The storage of a deferred tensor and of its detached aliases. It lets go of `make` once it has run."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.make: Callable[[], Tensor] | None = make
        self.value: Tensor | None = None


def _on_value(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._as_plain(), name)(*args, **kwargs)


class DeferredTensor(Tensor):
    """A tensor whose elements are made by the first operation that needs them."""

    _cell: _LazyValue
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, cell: _LazyValue, like: View | Tensor, dtype: torch.dtype) -> DeferredTensor:
        strides = like.strides if isinstance(like, View) else like.stride()
        made: DeferredTensor = make_wrapper_subclass(
            cls, like.shape, strides, dtype=dtype, device=torch.device(like.device)
        )
        made._cell = cell
        return made

    @staticmethod
    def of(thunk_inputs: ThunkInputs) -> DeferredTensor:
        """Make the tensor that a thunk stands behind."""
        view = thunk_inputs.view
        return DeferredTensor(_LazyValue(thunk_inputs.make), view, getattr(torch, view.dtype))

    def read(self) -> Tensor:
        """Make the elements if need be, and give an ordinary tensor, outside autograd, that shares them."""
        cell = self._cell
        with _lock, torch.inference_mode(False):
            if cell.make is not None:
                value = cell.make()
                if value.stride() != self.stride():
                    value = value.new_empty_strided(self.shape, self.stride()).copy_(value)
                cell.value, cell.make = value, None
        assert cell.value is not None
        return cell.value

    def _as_plain(self) -> Tensor:
        return self.read().detach().requires_grad_(self.requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Libraries detach and widen all results unseen, so neither counts as reading."""
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, DeferredTensor) and (make := first._cell.make):
            if func is _aten.detach.default:
                return DeferredTensor(first._cell, first, first.dtype)
            if func is _aten._to_copy.default and kwargs.keys() == {"dtype"}:
                dtype = kwargs["dtype"]
                return DeferredTensor(_LazyValue(lambda: make().to(dtype, copy=True)), first, dtype)
        args, kwargs = pytree.tree_map_only(DeferredTensor, DeferredTensor.read, (args, kwargs))
        return func(*args, **kwargs)

    data_ptr, untyped_storage, numpy = map(_on_value, ("data_ptr", "untyped_storage", "numpy"))
    tolist, __dlpack__, __reduce_ex__ = map(_on_value, ("tolist", "__dlpack__", "__reduce_ex__"))
    __repr__ = _on_value("__repr__")  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        return memo.setdefault(id(self), copy.deepcopy(self._as_plain()))
