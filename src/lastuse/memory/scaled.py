"""Encodings in which an element is a small code times its block's scale, and their decoders in torch.

A block is a header and then the codes. Two codes of four bits share a byte. `cpp/encodings.h` has a twin
of each decoder for the usual sizes of block.

| Kind | Header | Element |
|---|---|---|
| INT4, INT8 | A float32 scale, and a float16 zero point | (code - zero) * scale. INT8's codes are signed |
| ABSMAX8 | A float32 scale | code * scale / 127, as bitsandbytes rounds it |
| E4M3, E5M2 | A float32 scale | A float of 8 bits, times the scale |
| NF4, FP4 | A float32 scale | One of bitsandbytes' 16 values, times the scale. The high nibble is first |
| E2M1 | A byte: the scale's exponent + 127 | A float of 4 bits, times the scale |
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from lastuse.memory.encodings import Encoding

_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip
_FP4 = tuple(number / 12 for number in (0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3))
_TWICE_E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 1, 2, 3, 4, 6, 8, 12))


class BlockKind(NamedTuple):
    """How the blocks of one kind are made up."""

    header_bytes: int
    bits: int
    decode: Callable[[Tensor, Tensor], Tensor]  # from the bytes of the headers and of the codes


@cache
def scaled_encoding(kind: str, elements: int) -> Encoding:
    """Return the encoding with blocks of this kind and this many elements, which must fill whole bytes."""
    header_bytes, bits, decode = KINDS[kind]
    if elements <= 0 or elements * bits % 8:
        raise ValueError(f"{elements} codes of {kind} are not whole bytes")

    def decoded(blocks: Tensor) -> Tensor:
        return decode(blocks[:, :header_bytes], blocks[:, header_bytes:])

    size = header_bytes + elements * bits // 8
    return Encoding(torch.float32, elements, size, decoded, f"{kind}/{elements}", decode_anywhere=decoded)


def _field(blocks: Tensor, start: int, dtype: torch.dtype) -> Tensor:
    """One number of each block, as a column."""
    return blocks[:, start : start + dtype.itemsize].clone(memory_format=torch.contiguous_format).view(dtype)


@cache
def _table(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Made once, since a copy to a GPU would make the host wait."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def _looked_up(values: tuple[float, ...], codes: Tensor) -> Tensor:
    return _table(values, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def _nibbles(codes: Tensor, high_first: bool = False) -> Tensor:
    low, high = codes & 15, codes >> 4
    return torch.stack((high, low) if high_first else (low, high), -1).flatten(1)


def _affine(headers: Tensor, codes: Tensor) -> Tensor:
    return codes.float().sub_(_field(headers, 4, torch.float16)).mul_(_field(headers, 0, torch.float32))


def _scaled(dtype: torch.dtype, headers: Tensor, codes: Tensor) -> Tensor:
    return codes.view(dtype).float().mul_(_field(headers, 0, torch.float32))


def _from_table(values: tuple[float, ...], headers: Tensor, codes: Tensor) -> Tensor:
    return _looked_up(values, _nibbles(codes, high_first=True)).mul_(_field(headers, 0, torch.float32))


def _microscaled(headers: Tensor, codes: Tensor) -> Tensor:
    """Twice the code times half the scale, since the greatest scale is no float32."""
    half_scales = _looked_up(tuple(2.0 ** (exponent - 128) for exponent in range(256)), headers)
    return _looked_up(_TWICE_E2M1, _nibbles(codes)).mul_(half_scales)


KINDS = {
    "INT4": BlockKind(6, 4, lambda headers, codes: _affine(headers, _nibbles(codes))),
    "INT8": BlockKind(6, 8, lambda headers, codes: _affine(headers, codes.view(torch.int8))),
    "ABSMAX8": BlockKind(4, 8, lambda headers, codes: _scaled(torch.int8, headers, codes).mul_(1 / 127)),
    "E4M3": BlockKind(4, 8, partial(_scaled, torch.float8_e4m3fn)),
    "E5M2": BlockKind(4, 8, partial(_scaled, torch.float8_e5m2)),
    "NF4": BlockKind(4, 4, partial(_from_table, _NF4)),
    "FP4": BlockKind(4, 4, partial(_from_table, _FP4)),
    "E2M1": BlockKind(1, 4, _microscaled),
}
