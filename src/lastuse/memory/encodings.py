"""How the elements of a record lie in its store: in blocks, of which a plain dtype has one element each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from lastuse.devices.cpu.kernels import kernel_library
from lastuse.memory.mappings import outside_arena

# The encodings that `cpp/encodings.h` decodes, and the dtypes that it can give.
NATIVE = frozenset({"Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "F32", "BF16", "F16"})
NATIVE |= {"INT4/32", "INT4/128", "INT8/64", "ABSMAX8/64", "E4M3/64", "NF4/64", "FP4/64", "E2M1/32"}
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
    name: str = ""  # as GGUF has it, or `scaled.py`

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


@dataclass(frozen=True, kw_only=True)
class Reordered(Encoding):
    """A block is a row of a matrix, whose columns were sorted so that each group is blocks of `inner`."""

    inner: Encoding
    order: Tensor = field(compare=False)  # the column of each of a row's codes
    places: Tensor = field(compare=False)  # the inverse

    @staticmethod
    def of(inner: Encoding, order: Tensor) -> Reordered:
        places, length = order.argsort(), len(order)

        def decode(rows: Tensor) -> Tensor:
            assert inner.decode is not None
            return inner.decode(rows.view(-1, inner.block_bytes)).view(-1, length).index_select(1, places)

        return Reordered(
            inner.dtype, length, inner.bytes_of(length), decode, inner=inner, order=order, places=places
        )

    def decode_into(self, target: Tensor, blocks: Tensor) -> None:
        step = max(_DECODED_AT_ONCE // self.block_elements, 1)
        rows, matrix = target.view(-1, self.block_elements), blocks.view(-1, self.block_bytes)
        for place, some in zip(rows.split(step), matrix.split(step), strict=True):
            self.inner.decode_into(
                (in_order := outside_arena(place.shape, place.dtype)).view(-1), some.view(-1)
            )
            torch.gather(in_order, 1, self.places.expand_as(place), out=place)
