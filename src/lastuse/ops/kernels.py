"""The few kernels that passes add to programs. Each is right for any strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

KERNELS: dict[str, Callable[..., Any]] = {}


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    KERNELS[f"lastuse.{function.__name__}"] = function
    return function


@_kernel
def empty(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: str) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=dtype, device=device)


@_kernel
def zeros(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: str) -> Tensor:
    return empty(shape, order, dtype, device).zero_()
