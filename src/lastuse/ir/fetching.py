"""The operators through which a program reads an input that lives in a file.

Such an input is a handle: views of it can be taken, but only these operations read it. All are pure, so
release drops what they give at its last use, recomputation fetches it again, and tiling cuts it.

    fetch(weight, dtype)                 the weight as its file has it, in a window that is not to be written
    read(weight, dtype)                  a copy of that, which is the program's own
    read_rows(weight, indices, dtype, wraps)   `weight[indices]`; with `wraps`, an index may be negative
    streamed_product(input, weight, bias, dtype, transposed, natively)   a linear layer, block by block
    grouped_product(input, weight, ends, dtype, natively)   `_grouped_mm`, of only the groups that have rows

With `decodes=True`, a read or a grouped product has a GPU decode the weight, which takes scratch there.

Two things go the other way. `put_away(value)` copies an activation to a store, and gives a handle to `read`
it by. `stored_gradient(host, index)` is a `.grad` that lives in a store; the operations that add to a total
do so block by block if they are given `stored=True`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lastuse.ir.nodes import Op
from lastuse.ir.types import itemsize

FETCH, READ, READ_ROWS = "lastuse.fetch", "lastuse.read", "lastuse.read_rows"
STREAMED_PRODUCT, GROUPED_PRODUCT = "lastuse.streamed_product", "lastuse.grouped_product"
PUT_AWAY, STORED_GRADIENT = "lastuse.put_away", "lastuse.stored_gradient"
FETCHING = frozenset({FETCH, READ, READ_ROWS, STREAMED_PRODUCT, GROUPED_PRODUCT})
ENCODED_ROW_STEP = 32  # the kernel that decodes a weight takes rows that are a multiple of this long
_NEAR_ELEMENTS = 1 << 19  # parts of a view that start nearer to each other are read as one


class Stored(NamedTuple):
    """The format of an input in its file."""

    dtype: str
    is_mappable: bool  # it is one aligned run of bytes, so a window can stand for it
    encoded_size: float | None = None  # the bytes of an element on average, if it is decoded to `dtype`

    @property
    def element_bytes(self) -> float:
        """The bytes that an element takes in the file, on average."""
        return self.encoded_size or itemsize(self.dtype)


class DiskRates(NamedTuple):
    """The read speeds of stores that bypass the page cache. None means that the page cache is used."""

    weight_elements: float | None = None  # a second, of the stored inputs
    scratch_bytes: float | None = None  # a second


def elements_read(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements that reading a view takes from its file: its own, and those in small gaps."""
    count = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        count = count + (size - 1) * stride if stride <= _NEAR_ELEMENTS else count * size
    return count if all(shape) else 0


def adds_in_store(op: Op) -> bool:
    """Return whether a call accumulates into a gradient that lives in a store."""
    return "stored" in op.kwargs and op.name.startswith("lastuse.add_")
