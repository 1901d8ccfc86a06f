"""How the elements of a record lie in its store: in blocks, of which a plain dtype has one element each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lastuse.devices.cpu.kernels import kernel_library
from lastuse.internals import kernel_of
from lastuse.ir.fetching import ENCODED_ROW_STEP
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
    `decode_anywhere` does so on any device, where there is such a decoder.
    """

    dtype: torch.dtype
    block_elements: int
    block_bytes: int
    decode: Callable[[Tensor], Tensor] | None = None
    name: str = ""  # as GGUF has it, or `scaled.py`
    decode_anywhere: Callable[[Tensor], Tensor] | None = None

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
            kernel_of(library.operators.decode_.default)(target, blocks, self.name)
            return
        step = max(_DECODED_AT_ONCE // self.block_elements, 1)
        places, matrix = target.view(-1, self.block_elements), blocks.view(-1, self.block_bytes)
        for place, some in zip(places.split(step), matrix.split(step), strict=True):
            place.copy_(self.decode(some).view(place.shape))


@dataclass(frozen=True, kw_only=True)
class Reordered(Encoding):
    """A block is a row of a matrix, whose columns lie in another order, in blocks of `inner`.

    `decode_anywhere` leaves them in that order, since `places` is on the host.
    """

    inner: Encoding
    order: Tensor = field(compare=False)  # the column of each of a row's codes
    places: Tensor = field(compare=False)  # the inverse

    @staticmethod
    def of(inner: Encoding, order: Tensor) -> Reordered:
        places, length = order.argsort(), len(order)
        if inner.decode is None:  # its kernel takes whole steps
            as_they_are = partial(Tensor.view, dtype=inner.dtype)
            name = "" if length % ENCODED_ROW_STEP else inner.name
            inner = replace(inner, decode=as_they_are, name=name, decode_anywhere=as_they_are)

        def still_sorted(decode: Any, rows: Tensor) -> Tensor:
            values: Tensor = decode(rows.view(-1, inner.block_bytes))
            return values.view(-1, length)

        return Reordered(
            inner.dtype,
            length,
            inner.bytes_of(length),
            lambda rows: still_sorted(inner.decode, rows).index_select(1, places),
            decode_anywhere=inner.decode_anywhere and partial(still_sorted, inner.decode_anywhere),
            inner=inner,
            order=order,
            places=places,
        )

    def decode_into(self, target: Tensor, blocks: Tensor) -> None:
        step = max(_DECODED_AT_ONCE // self.block_elements, 1)
        rows, matrix = target.view(-1, self.block_elements), blocks.view(-1, self.block_bytes)
        for place, some in zip(rows.split(step), matrix.split(step), strict=True):
            self.inner.decode_into(
                (in_order := outside_arena(place.shape, place.dtype)).view(-1), some.view(-1)
            )
            torch.gather(in_order, 1, self.places.expand_as(place), out=place)
