"""How the elements of a record lie in its store: in blocks, of which a plain dtype has one element each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class Encoding:
    """Each `block_bytes` bytes stand for `block_elements` elements of `dtype`.

    `decode` turns a matrix of bytes, with a row for each block, into one of elements. A plain dtype has none.
    """

    dtype: torch.dtype
    block_elements: int
    block_bytes: int
    decode: Callable[[Tensor], Tensor] | None = None

    @staticmethod
    @cache
    def plain(dtype: torch.dtype) -> Encoding:
        return Encoding(dtype, 1, dtype.itemsize)

    def blocks_of(self, start: int, count: int) -> range:
        """The blocks that hold `count` elements from the `start`th on."""
        return range(start // self.block_elements, -(-(start + count) // self.block_elements))
