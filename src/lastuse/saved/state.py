"""The saved form of a model's tensors, and the module that holds them again after loading.

Views of one storage stay views of one storage, and a tensor with several names keeps them all.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lastuse.capture.survey import is_ordinary
from lastuse.checkpoints.reading import DTYPES
from lastuse.errors import CaptureError, UsageError
from lastuse.internals import buffers_of, parameters_of, storage_id, submodules_of, unsaved_buffers_of
from lastuse.ir.nodes import Name
from lastuse.memory import offloading
from lastuse.memory.access import is_encoded, ordinary, read
from lastuse.memory.recipes import Geometry
from lastuse.memory.source import StoredSource
from lastuse.memory.tensor import StoredTensor
from lastuse.ops.resolve import constant, name_of

_UNNAMED = "_lastuse_tensor"  # starts the name of one that was neither a parameter nor a buffer
_STORAGE = "_lastuse_storage"  # starts the name of a storage that is more than one tensor


class Restored(nn.Module):
    """A module with the saved model's parameters and buffers under their own names, but none of its code."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Raise `CaptureError`: only the saved program can run."""
        raise CaptureError("a loaded model has only its saved program, so it cannot be captured again")


def encode_tensors(tensors: Sequence[Tensor], model: Any) -> tuple[list[Any], dict[str, Tensor]]:
    """Return a JSON description of the tensors, and their storages by name.

    A storage that is exactly one tensor has that tensor's name and shape.
    """
    names = _names_in(model)
    sharing: dict[Hashable, list[Tensor]] = {}
    keys: dict[Hashable, str] = {}
    numbers: dict[Hashable, int] = {}
    described = []
    for position, given in enumerate(tensors):
        if given.is_meta:
            raise UsageError("the model has tensors on the meta device, which have no data to save")
        if not is_ordinary(tensor := given.resolve_conj().resolve_neg()):
            raise UsageError(f"the model holds a {type(tensor).__name__}; only ordinary tensors can be saved")
        plain, known_as = ordinary(tensor), names.get(id(tensor)) or {f"{_UNNAMED}{position}": False}
        storage: Hashable = plain._source if isinstance(plain, StoredTensor) else storage_id(plain)
        sharing.setdefault(storage, []).append(plain)
        keys.setdefault(storage, next(iter(known_as)))
        described.append(
            {
                "storage": numbers.setdefault(storage, len(numbers)),
                "view": [tensor.storage_offset(), list(tensor.shape), list(tensor.stride())],
                "dtype": name_of(tensor.dtype),
                "device": str(tensor.device),
                "parameter": isinstance(tensor, nn.Parameter),
                "requires_grad": tensor.requires_grad,
                "names": known_as,
            }
        )
    storages = {}
    for storage, (first, *others) in sharing.items():
        flat = _whole_storage(first, is_uniform=all(item.dtype == first.dtype for item in others))
        is_all = flat.numel() == first.numel() and first.is_contiguous() and not first.storage_offset()
        if is_all:
            storages[keys[storage]] = flat.view(first.shape)
        else:
            storages[f"{_STORAGE}{numbers[storage]}"] = flat
    return described, storages


def _whole_storage(tensor: Tensor, is_uniform: bool) -> Tensor:
    """Return a tensor's storage as a vector. A file's half precision is kept; mixed dtypes become bytes."""
    if offloading.is_on_host(tensor):
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage())
    if isinstance(tensor, StoredTensor) and (recipe := tensor._source.recipe) is not None:
        is_widened = recipe.dtype.is_floating_point and recipe.dtype.itemsize < tensor.dtype.itemsize
        source = StoredSource(recipe, recipe.dtype if is_widened else tensor.dtype)
        return StoredTensor(source, Geometry.run(0, recipe.count))
    dtype = tensor.dtype if is_uniform and tensor.dtype in DTYPES.values() else torch.uint8
    return _vector_over(tensor, dtype)


def _vector_over(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def _names_in(model: Any) -> dict[int, dict[str, bool]]:
    """For each tensor, by `id`, its names and whether `state_dict` has each."""
    found: dict[int, dict[str, bool]] = {}
    for path, module in model.named_modules(remove_duplicate=False) if isinstance(model, nn.Module) else ():
        for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
            if not name.startswith(_UNNAMED):
                persistent = name not in unsaved_buffers_of(module)
                found.setdefault(id(tensor), {})[f"{path}.{name}".lstrip(".")] = persistent
    return found


def restore(described: list[Any], storages: list[Tensor], modules: Iterable[str], mapped: bool) -> Restored:
    """Build a module that holds the described tensors under their names.

    `modules` are the paths of further submodules to create. With `mapped`, the tensors stay in their file.
    """
    model = Restored()
    for path in modules:
        _submodule(model, path)
    placed: dict[int, Tensor] = {}
    for item in described:
        number, dtype = item["storage"], constant(Name(item["dtype"]))
        if number not in placed:
            placed[number] = _placed(storages[number], dtype, torch.device(item["device"]), mapped)
        tensor = _view(placed[number], dtype, Geometry(*item["view"]))
        tensor = nn.Parameter(tensor, False) if item["parameter"] else tensor
        tensor.requires_grad_(item["requires_grad"])
        for name, persistent in item["names"].items():
            path, _, key = name.rpartition(".")
            if persistent and isinstance(tensor, nn.Parameter):
                _submodule(model, path).register_parameter(key, tensor)
            else:
                _submodule(model, path).register_buffer(key, tensor, persistent)
    return model


def _placed(stored: Tensor, dtype: torch.dtype, device: torch.device, mapped: bool) -> Tensor:
    """A storage of bytes may hold any dtypes."""
    dtype = torch.uint8 if stored.dtype == torch.uint8 else dtype
    return (stored if mapped or is_encoded(stored) else read(stored, dtype)).to(device, dtype)


def _view(flat: Tensor, dtype: torch.dtype, view: Geometry) -> Tensor:
    flat = flat if flat.dtype == dtype else _vector_over(flat, dtype)
    if view.numel and view.offset + view.span > len(flat):
        raise ValueError("a tensor reaches past its storage")
    return flat.as_strided(view.shape, view.strides, view.offset).detach()


def _submodule(model: nn.Module, path: str) -> nn.Module:
    for name in path.split(".") if path else ():
        if name not in submodules_of(model):
            model.add_module(name, Restored())
        model = model.get_submodule(name)
    return model


class Slots:
    """A restored model's tensors as attributes, each named by its position among the saved ones."""

    def __init__(self, model: Restored, described: list[Any]) -> None:
        places = [[name.rpartition(".") for name in item["names"]] for item in described]
        vars(self).update(model=model, places=places)

    def tensors(self) -> list[Tensor]:
        """Return the model's current tensors, in the order in which they were saved."""
        model, places = vars(self)["model"], vars(self)["places"]
        return [getattr(model.get_submodule(path), key) for (path, _, key), *_ in places]

    def position(self, saved: str, tensors: Sequence[Tensor]) -> int:
        """Return the index in `tensors` of the tensor that was saved at position `saved`."""
        return list(map(id, tensors)).index(id(self.tensors()[int(saved)]))

    def __setattr__(self, position: str, tensor: Tensor) -> None:
        """The empty name stands for an attribute that the program never reads, which is not kept."""
        for path, _, key in vars(self)["places"][int(position)] if position else ():
            setattr(vars(self)["model"].get_submodule(path), key, tensor)
