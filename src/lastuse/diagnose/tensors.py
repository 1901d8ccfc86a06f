"""Looking into tensors and autograd nodes without unpacking, copying or keeping anything."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction

from lastuse.internals import COO_PARTS, SAVED_PREFIX, has_python_dispatch, is_functional

Node = Any  # autograd's node types share no base class

_COMPRESSED_ROWS = ("crow_indices", "col_indices", "values")
_COMPRESSED_COLUMNS = ("ccol_indices", "row_indices", "values")
_SPARSE_PARTS = {
    torch.sparse_coo: COO_PARTS,
    torch.sparse_csr: _COMPRESSED_ROWS,
    torch.sparse_bsr: _COMPRESSED_ROWS,
    torch.sparse_csc: _COMPRESSED_COLUMNS,
    torch.sparse_bsc: _COMPRESSED_COLUMNS,
}


class SavedValue(NamedTuple):
    """One thing that a node keeps. Under a saved-tensor hook, `value` is what the hook returned."""

    name: str
    value: object
    unpack_hook: object = None


def is_tensor(value: object) -> bool:
    """Whether a value is a tensor. Unlike `isinstance`, this runs no code of a proxy or a mock."""
    return issubclass(type(value), Tensor)


def tensors_in(value: Any, depth: int = 3) -> Iterator[Tensor]:
    """The tensors in a value or in its nested tuples, lists and dicts."""
    kind = type(value)
    if issubclass(kind, Tensor):
        yield value
    elif depth and issubclass(kind, tuple | list | dict):
        items = dict.values(value) if issubclass(kind, dict) else value
        for item in items:
            yield from tensors_in(item, depth - 1)


def is_wrapper(tensor: Any) -> bool:
    """Whether Python code stands behind the tensor's operators, as it does for a fake tensor."""
    return bool(has_python_dispatch(tensor))


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """The memory behind a strided tensor; None if it is fake, empty, wrapped or of another layout."""
    if is_wrapper(tensor) or tensor.is_meta or is_functional(tensor):
        return None
    try:
        storage = Tensor.untyped_storage(tensor)
    except (RuntimeError, NotImplementedError):
        return None
    return storage if storage.nbytes() else None


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    """The storages behind a tensor, which for a sparse one are those of its parts."""
    parts = [tensor]
    if tensor.layout in _SPARSE_PARTS and not is_wrapper(tensor):
        with torch.no_grad():
            parts = [getattr(tensor, part)() for part in _SPARSE_PARTS[tensor.layout]]
    return [storage for part in parts if (storage := storage_of(part)) is not None]


def node_of(tensor: Tensor) -> Node | None:
    """A tensor's `grad_fn`, or None where asking for it fails."""
    try:
        return tensor.grad_fn
    except RuntimeError:  # autograd refuses some views whose base has changed since
        return None


def is_function(node: Node) -> bool:
    """Whether the node is the `ctx` of a Function written in Python."""
    return issubclass(type(node), BackwardCFunction)


def is_node_type(kind: type) -> bool:
    """Whether objects of this type are autograd nodes."""
    return issubclass(kind, BackwardCFunction) or (
        kind.__module__ == "builtins" and hasattr(kind, "next_functions")
    )


def next_nodes(node: Node) -> list[Node | None]:
    """The node for each input's gradient; None where no gradient is needed."""
    try:
        return [following for following, _ in node.next_functions]
    except RuntimeError:  # a `ctx` that has outlived its graph
        return []


def saved_by(node: Node) -> Iterator[SavedValue]:
    """What the node still keeps for backward. No unpack hook runs, so nothing is recomputed."""
    kind: Any = BackwardCFunction if is_function(node) else type(node)
    for attribute in _saved_attributes(kind):
        try:
            slots = getattr(node, attribute)
        except RuntimeError:  # released by a backward pass
            continue
        name = "saved" if is_function(node) else attribute.removeprefix(SAVED_PREFIX)
        named = (
            [(f"{name}_{i}", slot) for i, slot in enumerate(slots)]
            if type(slots) is tuple
            else [(name, slots)]
        )
        for label, slot in named:
            if slot is not None and (value := slot.data) is not None:
                yield SavedValue(label, value, slot.unpack_hook)


@cache
def _saved_attributes(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith(SAVED_PREFIX))
