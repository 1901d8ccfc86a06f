"""The runtime's tests of tensors: whether one may be overwritten, and whether it is as annotated."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lastuse.errors import ProgramError
from lastuse.internals import (
    DispatchKey,
    DispatchKeySet,
    body_address,
    excluded_keys,
    excluding,
    storage_holders,
    tensor_holders,
)
from lastuse.ops.resolve import name_of

# Below this many elements, proving that a tensor is unique takes longer than allocating another.
MIN_TO_OVERWRITE = 1024

_AUTOGRAD_KEYS = DispatchKeySet(DispatchKey.ADInplaceOrView)
for _name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"):
    _AUTOGRAD_KEYS = _AUTOGRAD_KEYS.add(getattr(DispatchKey, _name))


def tracked(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that autograd tracks views and versions in it, as Python code needs."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        excluded = excluded_keys() - _AUTOGRAD_KEYS
        with excluding(excluded):
            return function(*args, **kwargs)

    return run


def overwriter(
    plain: Callable[..., Any], in_place: Callable[..., Any], integers: bool, swapped: bool = False
) -> Callable[[list[Any]], Any]:
    """Make a kernel that runs `in_place` where nobody could tell, and `plain` otherwise.

    `swapped` says that the two arguments were exchanged to bring the dying one to the front.
    """

    def overwrite(args: list[Any]) -> Any:
        if _is_large(args[0]) and _is_unique(args) and _holds_result(args[0], args[1:], integers):
            return in_place(*args)
        return plain(args[1], args[0]) if swapped else plain(*args)

    return overwrite


def _is_large(value: Any) -> bool:
    return type(value) is Tensor and value.numel() >= MIN_TO_OVERWRITE and value.layout is torch.strided


def _references(args: list[Any]) -> tuple[int, int, int]:
    """How often Python refers to the first argument outside `args`, and torch to it and to its storage."""
    repeats = sum([arg is args[0] for arg in args])
    in_python = sys.getrefcount(args[0]) - repeats
    storage = args[0].untyped_storage()
    return (
        in_python,
        tensor_holders(args[0]),
        storage_holders(body_address(storage)) + sys.getrefcount(storage),
    )


_WHEN_UNIQUE = _references([torch.empty(1, device="cpu")])


def _is_unique(args: list[Any]) -> bool:
    """Storage that cannot be resized is someone else's memory, and shared storage is another process's."""
    if _references(args) != _WHEN_UNIQUE or args[0].requires_grad:
        return False
    storage = args[0].untyped_storage()
    is_private = storage.resizable() and not (args[0].is_cpu and storage.is_shared())
    return is_private and args[0].is_inference() == torch.is_inference_mode_enabled()


def _holds_result(target: Tensor, others: Sequence[Any], integers: bool) -> bool:
    """Whether the result has the dtype, shape and layout of `target`, and `target` is all of its storage."""
    floating = target.is_floating_point()
    if not (floating or (integers and target.dtype in (torch.int32, torch.int64))):
        return False
    if not target.is_contiguous() or target.untyped_storage().nbytes() != target.nbytes:
        return False
    numbers = (int, float, type(None)) if floating else (int, type(None))
    return all(type(other) in numbers or _fits_in(other, target) for other in others)


def _fits_in(other: Any, target: Tensor) -> bool:
    if not isinstance(other, Tensor) or other.layout is not torch.strided:
        return False
    if (other.dtype, other.device) != (target.dtype, target.device) or other.dim() > target.dim():
        return False
    pairs = zip(reversed(other.shape), reversed(target.shape), strict=False)
    return other.is_contiguous() and all(size in (1, whole) for size, whole in pairs)


def check_annotation(tensor: Tensor, dtype: str, sizes: Sequence[int | str], named: dict[str, int]) -> None:
    """Check a tensor against its written type.

    A size that is a name stands for the first size that it meets, which `named` remembers.
    """
    pairs = zip(sizes, tensor.shape, strict=False)
    wanted = tuple(named.setdefault(size, real) if isinstance(size, str) else size for size, real in pairs)
    if len(sizes) != tensor.dim() or wanted != tensor.shape or name_of(tensor.dtype) != dtype:
        shown = ", ".join(f"{size}={named[size]}" if size in named else str(size) for size in sizes)
        found = f"Tensor[{tuple(tensor.shape)}, {name_of(tensor.dtype)}]"
        raise ProgramError(f"expected Tensor[({shown}), {dtype}], but got {found}")


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the dense tensors in a kernel's result."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Tensor) and value.layout is torch.strided:
        yield value
