"""How the elements of a record lie in its store: in blocks, of which a plain dtype has one element each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from lastuse.devices.cpu.kernels import kernel_library

# The encodings that `cpp/encodings.h` decodes, and the dtypes that it can give.
NATIVE = frozenset({"Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "F32", "BF16", "F16"})
DECODED_TO = frozenset({torch.float32, torch.bfloat16, torch.float16})
_DECODED_AT_ONCE = 1 << 16  # elements, for a decoder in Python, which has several temporaries
_PLAIN_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


@dataclass(frozen=True)
class Encoding:
    """Each `block_bytes` bytes stand for `block_elements` elements of `dtype`.

    `decode` turns a matrix of bytes, with a row for each block, into one of elements. A plain dtype has none.
    """

    dtype: torch.dtype
    block_elements: int
    block_bytes: int
    decode: Callable[[Tensor], Tensor] | None = None
    name: str = ""  # as GGUF has it

    @staticmethod
    @cache
    def plain(dtype: torch.dtype) -> Encoding:
        return Encoding(dtype, 1, dtype.itemsize, name=_PLAIN_NAMES.get(dtype, ""))

    @property
    def is_native(self) -> bool:
        return self.name in NATIVE

    def bytes_of(self, count: int) -> int:
        """Of the blocks that hold this many elements."""
        return -(-count // self.block_elements) * self.block_bytes

    def decode_into(self, target: Tensor, blocks: Tensor) -> None:
        """Fill a dense vector of any dtype from the bytes of as many elements."""
        assert self.decode is not None
        if self.is_native and target.dtype in DECODED_TO and (library := kernel_library()):
            library.operators.decode_.default._op(target, blocks, self.name)
            return
        step = max(_DECODED_AT_ONCE // self.block_elements, 1)
        places, matrix = target.view(-1, self.block_elements), blocks.view(-1, self.block_bytes)
        for place, some in zip(places.split(step), matrix.split(step), strict=True):
            place.copy_(self.decode(some).view(place.shape))
