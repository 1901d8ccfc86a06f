"""The edges of the heap: those that `gc` knows, and those inside tensors and autograd nodes."""

from __future__ import annotations

import gc
import sys
from collections.abc import Container, Iterable, Iterator
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType
from typing import Any

import numpy
from torch import Tensor, UntypedStorage, strided

from lastuse.diagnose.tensors import is_node_type, is_tensor, next_nodes, node_of, saved_by, storages_of
from lastuse.internals import base_of, body_address, gradient_hook_table

ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None), CodeType})
HOOK_LINK = "<packed by a saved-tensor hook>"


def is_anchor_type(kind: type) -> bool:
    """Whether objects of this type can keep storage alive in ways that `gc` does not see."""
    return issubclass(kind, Tensor | UntypedStorage) or is_node_type(kind)


def python_referents(value: Any) -> list[Any]:
    """The objects that a value refers to, as far as `gc` knows."""
    if type(value) is numpy.ndarray:
        return [value.base]
    return gc.get_referents(value)


def native_links(value: Any) -> Iterator[tuple[str, Any]]:
    """What a tensor or a node refers to from C++, each with the text of the link."""
    if is_tensor(value):
        links = [(".grad_fn", node_of(value)), ("._base", base_of(value)), (".grad", gradient_of(value))]
        links.append(("._backward_hooks", gradient_hook_table(value)))
        yield from (link for link in links if link[1] is not None)
    elif is_node_type(type(value)):
        for saved in saved_by(value):
            yield f".{saved.name}{HOOK_LINK if saved.unpack_hook else ''}", saved.value
            if saved.unpack_hook is not None:
                yield f".{saved.name}.unpack_hook", saved.unpack_hook
        yield from ((".next_functions", node) for node in next_nodes(value) if node is not None)
        if type(value).__name__ == "AccumulateGrad":
            yield ".variable", value.variable


def gradient_of(tensor: Tensor) -> Tensor | None:
    """A tensor's `.grad`, read without torch's warning for one that has none."""
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def referents(value: Any) -> list[Any]:
    """The objects that a value refers to, from Python or from C++."""
    found = python_referents(value)
    if is_anchor_type(type(value)):
        found += [target for _, target in native_links(value)]
    return [target for target in found if type(target) not in ATOMS]


def own_storages(value: Any) -> list[UntypedStorage]:
    """The storages that a value holds directly."""
    if is_tensor(value):
        return storages_of(value)
    return [value] if type(value) is UntypedStorage else []


def closure(starts: Iterable[Any], explained: Container[int]) -> dict[int, Any]:
    """All that `starts` keep alive, by id, short of classes and of plain objects `explained` already."""
    found = {id(value): value for value in starts}
    queue = list(found.values())
    for value in queue:
        for target in referents(value):
            key, kind = id(target), type(target)
            if key not in found and (
                is_anchor_type(kind) if key in explained else not issubclass(kind, type)
            ):
                found[key] = target
                queue.append(target)
    return found


def with_graphs(starts: Iterable[Any]) -> dict[int, Any]:
    """The objects by id, with the tensors and nodes behind them and what those have saved."""
    found = {id(value): value for value in starts}
    queue = list(found.values())
    for value in queue:
        for _, target in native_links(value):
            if id(target) not in found:
                found[id(target)] = target
                queue.append(target)
    return found


def storage_keys(values: Iterable[Any]) -> list[int]:
    """The key of each storage among the values, once, in the order met."""
    return list({body_address(storage): None for value in values for storage in own_storages(value)})


def viewed_bytes(values: Iterable[Any]) -> dict[int, int]:
    """For each storage, how many bytes the elements of these tensors would take by themselves."""
    viewed: dict[int, int] = {}
    for value in {id(value): value for value in values}.values():
        for storage in own_storages(value):
            is_strided = is_tensor(value) and value.layout == strided
            size = value.numel() * value.element_size() if is_strided else storage.nbytes()
            viewed[body_address(storage)] = viewed.get(body_address(storage), 0) + size
    return viewed


def every_storage() -> Iterator[UntypedStorage]:
    """The storage of every tensor that Python knows, with its gradient's and its graph's."""
    everything = gc.get_objects()
    tensor_types = {kind for kind in set(map(type, everything)) if issubclass(kind, Tensor)}
    for value in with_graphs(value for value in everything if type(value) in tensor_types).values():
        yield from own_storages(value)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A frame's local variables, without the snapshot that `f_locals` leaves behind before Python 3.13.

    That snapshot would keep a tensor alive after the user's `del`.
    """
    snapshot = frame.f_locals
    variables = dict(snapshot)
    code = frame.f_code
    only_the_frame_has_it = sys.getrefcount(snapshot) <= 3
    if type(snapshot) is dict and code.co_flags & CO_OPTIMIZED and only_the_frame_has_it:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables
