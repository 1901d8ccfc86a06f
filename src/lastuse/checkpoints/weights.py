"""`lastuse.map_weights`, which gives an existing model weights that stay in their checkpoint.

The model's own `load_state_dict` does the loading, hooks and all. Only its copies are changed: a tensor that
is to be filled becomes the stored one instead, and stays the same object for whatever else holds it.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lastuse.checkpoints.choosing import state_dict_for
from lastuse.checkpoints.pretrained import built_from, listed
from lastuse.checkpoints.reading import read_checkpoint
from lastuse.errors import FormatError, UsageError
from lastuse.internals import (
    IS_PARAMETER,
    buffers_of,
    is_only_holder,
    parameters_of,
    set_version,
    storage_holders,
    storage_id,
    swap_bodies,
    unsaved_buffers_of,
    version_of,
)
from lastuse.memory.recipes import Geometry
from lastuse.memory.tensor import StoredTensor
from lastuse.support.files import as_path

Model = TypeVar("Model", bound=nn.Module)


class _Held(NamedTuple):
    """A tensor that a module holds, and whether a `state_dict` has it."""

    tensor: Tensor
    is_saved: bool


def map_weights(model: Model, path: str | os.PathLike[str], key: str | None = None) -> Model:
    """Give `model` the weights of a checkpoint, which stay in their files. See `docs/checkpoints.md`."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"map_weights needs an nn.Module, not a {type(model).__name__}")
    if not isinstance(key, str | None):
        raise UsageError(f"key= names a dict in the checkpoint, such as 'ema', and cannot be {key!r}")
    with torch.inference_mode(False), torch.no_grad():
        chosen = state_dict_for(model, read_checkpoint(as_path(path)), key, str(path))
        give_weights(model, _converted(model, chosen, str(path)), str(path))
    return model


def give_weights(model: nn.Module, saved: Mapping[str, Any], path: str) -> None:
    """Load a state_dict of stored tensors, and read none. A refusal leaves the model as it was."""
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as undo:
        for module in model.modules():
            for holder in (parameters_of(module), buffers_of(module), vars(module)):
                if isinstance(holder, dict):
                    undo.callback(_restore, holder, dict(holder))
        _load(model, saved, _Filling(model, undo), path)
        undo.pop_all()


def _restore(holder: dict[str, Any], entries: Mapping[str, Any]) -> None:
    holder.clear()
    holder.update(entries)


def _tensors(model: nn.Module) -> dict[str, _Held]:
    return dict(_named_tensors(model))


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, _Held]]:
    for path, module in model.named_modules(remove_duplicate=False):
        attributes = vars(module)
        for holder in (parameters_of(module), buffers_of(module), attributes):
            for key, tensor in holder.items():
                if isinstance(tensor, Tensor):
                    is_saved = holder is not attributes and key not in unsaved_buffers_of(module)
                    yield f"{path}.{key}".lstrip("."), _Held(tensor, is_saved)


def _converted(model: Any, saved: Mapping[str, Any], path: str) -> Mapping[str, Any]:
    """Pass a transformers model's weights through its own loader, which renames them and computes buffers."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return saved
    own = _tensors(model)
    valueless = {name for name, held in own.items() if not held.is_saved and held.tensor.is_meta}
    is_own = saved.keys() <= model.state_dict().keys()
    if is_own and not valueless:
        return saved
    dtypes = {item.dtype for item in model.parameters() if item.is_floating_point()}
    widest = reduce(torch.promote_types, dtypes, model.dtype)  # so that no weight is rounded twice
    twin = built_from(saved, type(model), path, is_strict=True, config=model.config, dtype=widest)
    return {name: held.tensor for name, held in _tensors(twin).items() if held.is_saved or name in valueless}


def _load(model: nn.Module, saved: Mapping[str, Any], filling: _Filling, path: str) -> None:
    try:
        with filling, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            report = model.load_state_dict(saved, strict=False)
    except RuntimeError as error:
        reason = " ".join(line.strip() for line in str(error).splitlines()[1:2]) or error
        raise FormatError(f"{path} does not fit the model: {reason}") from None
    own, unexpected = _tensors(model), []
    for name in report.unexpected_keys:  # a buffer that was once saved, and no longer is, does no harm
        tensor, value = own[name].tensor if name in own else None, saved.get(name)
        if tensor is None or not isinstance(value, Tensor) or tensor.shape != value.shape:
            unexpected.append(name)
        elif tensor.is_meta:
            filling.fill(tensor, value)
        elif not torch.equal(tensor, value.to(tensor)):
            unexpected.append(name)
    # Tied weights may be saved under one of their names.
    missing = [
        name for name in report.missing_keys if name not in own or own[name].tensor not in filling.filled
    ]
    if missing:
        raise FormatError(f"{path} lacks {listed(sorted(missing))}")
    if unexpected:
        raise FormatError(f"the model has no place for {listed(sorted(unexpected))} of {path}")
    # A tensor that is no leaf is computed from parameters, as by weight_norm.
    if valueless := [name for name, held in own.items() if held.tensor.is_meta and held.tensor.is_leaf]:
        raise UsageError(
            f"the model was built on the meta device, and {path} has no value for {listed(valueless)}, "
            "which a state_dict leaves out; compute that on the CPU first"
        )


class _Filling(TorchFunctionMode):
    """The mode in which `copy_` into a model's tensor swaps in the stored tensor.

    `undo` can revert each swap.
    """

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        super().__init__()
        self._own, self._undo = {held.tensor for held in _tensors(model).values()}, undo
        self._sharers = Counter(item._source for item in self._own if isinstance(item, StoredTensor))
        self.filled: set[Tensor] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (Tensor.copy_, Tensor.module_load) and len(args) > 1:
            target, value = args[:2]
            is_own = target in self._own or isinstance(target, nn.Parameter)  # a hook may have made it
            if is_own and isinstance(value, Tensor) and value.shape == target.shape and not value.is_meta:
                self.fill(target, value)
                return target if function is Tensor.copy_ else target.detach()
        return function(*args, **kwargs or {})

    def fill(self, target: Tensor, value: Tensor) -> None:
        if target.is_meta or self._is_alone(target):
            new = _like(target, value)
            _swap(target, new)
            self._undo.callback(_swap, target, new)
        else:
            self._undo.callback(target.copy_, target.clone())
            target.copy_(value)
        self.filled.add(target)

    def _is_alone(self, tensor: Tensor) -> bool:
        """Whether nothing else sees its memory, as a view does. That would keep the old values."""
        if isinstance(tensor, StoredTensor):
            return self._sharers[tensor._source] <= 1 and is_only_holder(tensor)
        if (
            type(tensor) not in (Tensor, nn.Parameter)
            or tensor.layout != torch.strided
            or tensor.is_quantized
        ):
            return False
        storage = tensor.untyped_storage()  # which is the second holder
        is_shared = storage_holders(storage_id(tensor)) > 2 or (tensor.is_cpu and storage.is_shared())
        return not is_shared and is_only_holder(tensor)


def _like(old: Tensor, value: Tensor) -> Tensor:
    """A copy of `value` that can take the place of `old`."""
    order = list(range(old.dim())) if old.is_contiguous() else Geometry.of(old).order
    device = "cpu" if old.is_meta else old.device
    dense = (
        value.detach().permute(order).to(device, old.dtype, copy=True, memory_format=torch.contiguous_format)
    )
    new = dense.permute([order.index(dim) for dim in range(old.dim())]).detach()
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    else:
        new.requires_grad_(old.requires_grad)
    if not old.is_meta and old.is_leaf:
        new.grad = old.grad
    if not old.is_inference():
        set_version(new, version_of(old) + 1)
    return new


def _swap(first: Tensor, second: Tensor) -> None:
    """Exchange two tensors' contents. Each keeps its attributes, except those of a stored tensor's body."""
    taken: list[dict[str, Any]] = [
        {name: vars(tensor).pop(name) for name in ("_source", IS_PARAMETER) if name in vars(tensor)}
        for tensor in (first, second)
    ]
    swap_bodies(first, second)
    vars(first).update(taken[1])
    vars(second).update(taken[0])
