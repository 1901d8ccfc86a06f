"""`tensor[index]` for an index with variable integers, whose values torch's own indexing would ask for."""

from __future__ import annotations

from typing import Any

import torch

from lastuse.internals import is_transforming


def indexed(tensor: torch.Tensor, index: Any) -> Any:
    """Compute `tensor[index]`, by slices and selections if the index has variable integers."""
    items = index if isinstance(index, tuple) else (index,)
    parts = [part for item in items for part in _parts(item)]
    is_basic = all(
        part is None or part is Ellipsis or type(part) is int or _is_variable(part) for part in parts
    )
    taken = sum(item is not None and item is not Ellipsis for item in items)
    if not is_basic or not any(map(_is_variable, parts)) or taken > tensor.dim():
        return tensor[index]
    dim = 0
    for item in items:
        if item is None:
            tensor, dim = tensor.unsqueeze(dim), dim + 1
        elif item is Ellipsis:
            dim = tensor.dim() - taken
        elif isinstance(item, slice):
            start, stop, step = map(_number, _parts(item))
            if not (start is None and stop is None and step is None):
                tensor = torch.ops.aten.slice.Tensor(tensor, dim, start, stop, 1 if step is None else step)
            dim, taken = dim + 1, taken - 1
        else:
            tensor, taken = tensor.select(dim, _number(item)), taken - 1
    return tensor


def _parts(item: Any) -> tuple[Any, ...]:
    return (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)


def _is_variable(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.dim() == 0 and part.dtype in (torch.int64, torch.int32) and not is_transforming()
    return isinstance(part, torch.SymInt)


def _number(part: Any) -> Any:
    return part.item() if isinstance(part, torch.Tensor) else part
