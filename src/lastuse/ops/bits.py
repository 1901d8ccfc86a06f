"""The kernels for dropout's mask at one bit an element, packed along its last dimension."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

_PIECE_BYTES = 64 << 10  # of a mask, drawn at a time
_GATHER = 0x0102040810204080  # multiplying by it moves the lowest bit of each byte into the highest byte
_SPREAD, _DIAGONAL = 0x0101010101010101, 0x8040201008040201 - (1 << 64)


@cache
def draws_in_pieces() -> bool:
    """Return whether masks that are drawn one after another make up the mask that is drawn at once.

    They do unless torch was built to take one seed for a mask, and to leave the rest to a library.
    """

    def drawn(*counts: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        masks = (torch.empty(count, dtype=torch.bool, device="cpu") for count in counts)
        return torch.cat([mask.bernoulli_(0.5, generator=generator) for mask in masks])

    return torch.equal(drawn(1000), drawn(1, 333, 666))


def _piece_rows(rows: int, columns: int) -> int:
    return max(min(_PIECE_BYTES // max(columns, 1), rows) if draws_in_pieces() else rows, 1)


def draw_scratch(shape: Sequence[int]) -> int:
    """Return the scratch of `draw_bits`: a piece of the mask, its words, and a library's 32-bit draws."""
    columns = 8 * shape[-1]
    return (2 if draws_in_pieces() else 6) * columns * _piece_rows(prod(shape[:-1]), columns)


def draw_bits(
    shape: Sequence[int],
    columns: int,
    probability: float,
    device: str,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw a packed mask of this `shape`, taking the same numbers from the generator as a float mask
    would.
    """
    bits = torch.empty(prod(shape[:-1]), shape[-1], dtype=torch.uint8, device=device)
    rows = _piece_rows(len(bits), columns)
    mask = bits.new_zeros(rows, 8 * shape[-1], dtype=torch.bool)
    words = torch.empty_like(mask.view(torch.int64))
    for piece in bits.split(rows):
        count = len(piece)
        mask[:count, :columns].bernoulli_(probability, generator=generator)
        torch.mul(mask[:count].view(torch.int64), _GATHER, out=words[:count])
        piece.copy_(words[:count].view(torch.uint8)[:, 7::8])
    return bits.view(tuple(shape))


def unpack_bits(self: Tensor) -> Tensor:
    """Expand each byte of a packed mask into eight booleans, the lowest bit first."""
    words = self.to(torch.int64, memory_format=torch.contiguous_format)
    return words.mul_(_SPREAD).bitwise_and_(_DIAGONAL).view(torch.uint8).clamp_max_(1).view(torch.bool)


KERNELS: dict[str, Callable[..., Any]] = {"lastuse.draw_bits": draw_bits, "lastuse.unpack_bits": unpack_bits}
