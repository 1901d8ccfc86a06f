"""The kernels of the operators in `ir.fetching`, and the models of their time and scratch."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from math import prod
from typing import Any

import torch

from lastuse.devices.table import device_named
from lastuse.ir.devices import is_host
from lastuse.ir.fetching import (
    FETCH,
    FETCHING,
    GROUPED_PRODUCT,
    PUT_AWAY,
    READ,
    READ_ROWS,
    STREAMED_PRODUCT,
    DiskRates,
    adds_in_store,
    elements_read,
)
from lastuse.ir.nodes import Op
from lastuse.ir.operators import HeapReason
from lastuse.ir.sizes import Sizes, evaluate
from lastuse.ir.types import TensorType, itemsize
from lastuse.memory import access, decoding, link
from lastuse.memory.gradients import BLOCK_BYTES
from lastuse.memory.recipes import WINDOW_BYTES, Geometry, Recipe
from lastuse.memory.records import RecordRange
from lastuse.ops import streamed

HEAP_REASONS = {FETCH: HeapReason.FETCHED}
_CALL_SECONDS, _ROW_SECONDS = 40e-6, 15e-6
_MAPPED_BYTES, _COPIED_BYTES, _FLOPS = 12e9, 5e9, 140e9  # a second, from the page cache
_WRITTEN_BYTES = 5e9
_ROUND_TRIP_BYTES = 100e6  # to a slow disk and back, since a container pays for the page cache too
_WRITE_COST = 4  # of a byte, in reads: a disk that is written for long slows down, and wears

KERNELS: dict[str, Callable[..., Any]] = {
    FETCH: access.fetch,
    READ: access.read,
    READ_ROWS: access.read_rows,
    PUT_AWAY: access.copy_of,
    STREAMED_PRODUCT: streamed.streamed_product,
    GROUPED_PRODUCT: streamed.grouped_product,
}


def seconds(op: Op, sizes: Sizes) -> float:
    """Model the time of a fetch from the page cache. A tile pays for its gaps, since pages are read whole."""
    made = op.result.tensor.bytes_at(sizes)
    if not is_host(device := op.result.tensor.device):
        rates, ring_rate = device_named(device).rates, _ring_rate(device)
        if op.name == GROUPED_PRODUCT:
            each = _CALL_SECONDS + _matrix_bytes(op, sizes) / ring_rate
            rate = rates.product_flops[itemsize(op.result.tensor.dtype)]
            return rates.sync_seconds + _matrices(op, sizes) * each + _flops(op, sizes) / rate
        return _CALL_SECONDS + rates.sync_seconds * (op.name == READ_ROWS) + made / ring_rate
    if op.name == PUT_AWAY:
        return _CALL_SECONDS + made / _ROUND_TRIP_BYTES
    if op.name == READ_ROWS:
        return _CALL_SECONDS + _ROW_SECONDS * prod(op.args[1].tensor.sizes_at(sizes)) + made / _COPIED_BYTES
    if op.name in (STREAMED_PRODUCT, GROUPED_PRODUCT):
        reading = _matrices(op, sizes) * (_CALL_SECONDS + _matrix_bytes(op, sizes) / _MAPPED_BYTES)
        return reading + _flops(op, sizes) / _FLOPS
    spanned = _spanned_bytes(op, sizes)
    copied = made if op.name == READ or spanned > made else 0
    return _CALL_SECONDS + spanned / _MAPPED_BYTES + copied / _COPIED_BYTES


def seconds_with_disk(op: Op, sizes: Sizes, cached_seconds: float, disk: DiskRates) -> float:
    """Adjust a call's time for a store that bypasses the page cache.

    Reading overlaps with kernels, and writing does not.
    """
    is_written = op.name == PUT_AWAY or adds_in_store(op)
    if not (is_written or op.name in FETCHING) or not is_host(op.args[0].tensor.device):
        return cached_seconds
    if is_written and disk.scratch_bytes:
        spanned = _elements_read(op.args[0].tensor, sizes) * itemsize(op.args[0].tensor.dtype)
        round_trip = (1 + _WRITE_COST) * spanned / disk.scratch_bytes
        return round_trip + (_CALL_SECONDS if op.name == PUT_AWAY else cached_seconds)
    if is_written or not disk.weight_elements or op.name == READ_ROWS:
        return cached_seconds
    weight = op.args[op.name in (STREAMED_PRODUCT, GROUPED_PRODUCT)].tensor
    share = _matrices(op, sizes) / max(weight.sizes_at(sizes)[0], 1) if op.name == GROUPED_PRODUCT else 1
    return max(cached_seconds, share * _elements_read(weight, sizes) / disk.weight_elements)


def ranges_read(op: Op, recipe: Recipe, view: Geometry) -> list[RecordRange]:
    """List, in order, the parts of records that a call will read of a view of its stored input."""
    if op.name != STREAMED_PRODUCT:
        return recipe.ranges_of(view)
    _, _, _, dtype, is_transposed, natively = op.args
    matrix = view if is_transposed else view.permuted([1, 0])
    return streamed.ranges_read(recipe, matrix, getattr(torch, dtype.text), natively)


def hidden_scratch(op: Op, sizes: Sizes) -> int:
    """Bound what a fetch maps besides its result: windows to copy through, and partial pages."""
    ends = 2 * mmap.PAGESIZE
    if op.name in (STREAMED_PRODUCT, GROUPED_PRODUCT):
        return streamed.working_bytes(_matrix_bytes(op, sizes), op.result.tensor.bytes_at(sizes)) + ends
    weight = op.args[0].tensor
    if op.name == FETCH and _spanned_bytes(op, sizes) == op.result.tensor.bytes_at(sizes):
        return ends
    return min(WINDOW_BYTES, weight.bytes_at(sizes) if op.name != FETCH else _spanned_bytes(op, sizes)) + ends


def uploaded_bytes(product: Op, sizes: Sizes) -> int:
    """Return a grouped product's scratch on a GPU, which holds one group's matrix at a time."""
    if is_host(product.result.tensor.device):
        return 0
    return _matrix_bytes(product, sizes) + decoding_bytes(product, sizes)


def decoding_bytes(op: Op, sizes: Sizes) -> int:
    """Return a GPU's scratch for decoding a read, or one matrix of a grouped product."""
    shape = op.result.tensor.sizes_at(sizes) if op.name == READ else op.args[1].tensor.sizes_at(sizes)[-2:]
    return decoding.scratch_bytes(prod(shape)) if "decodes" in op.kwargs else 0


def adding_seconds(addition: Op, sizes: Sizes) -> float:
    """Return the extra time of an addition whose total is in a store."""
    total = addition.args[0].tensor
    rate = _WRITTEN_BYTES if is_host(total.device) else _ring_rate(total.device) / 2
    return _CALL_SECONDS + total.bytes_at(sizes) / rate


def mapped_bytes(addition: Op, sizes: Sizes) -> int:
    """Bound what an addition to a stored total maps: one block, and a window at each of its ends."""
    return min(addition.args[0].tensor.bytes_at(sizes) + 2 * mmap.PAGESIZE, BLOCK_BYTES + 2 * WINDOW_BYTES)


def adding_scratch(addition: Op, sizes: Sizes) -> int:
    """Return the scratch of an addition to a stored total.

    A GPU takes a block and a copy on its way back. An embedding's rows are picked out.
    """
    total, term = (var.tensor for var in addition.args[:2])
    staged = 0 if is_host(total.device) else 2 * min(total.bytes_at(sizes), BLOCK_BYTES)
    if addition.name != "lastuse.add_rows":
        return staged
    return (
        staged + (2 - term.is_contiguous) * term.bytes_at(sizes) + 4 * addition.args[2].tensor.bytes_at(sizes)
    )


def _ring_rate(device: str) -> float:
    """The bytes a second that reach a GPU: the host copies them into the ring, and the link carries them."""
    return min(device_named(device).rates.link_bytes, _COPIED_BYTES * link.fillers())


def _elements_read(weight: TensorType, sizes: Sizes) -> int:
    return elements_read(weight.sizes_at(sizes), [evaluate(stride, sizes) for stride in weight.strides])


def _spanned_bytes(op: Op, sizes: Sizes) -> int:
    weight = op.args[0].tensor
    pairs = zip(weight.sizes_at(sizes), weight.strides, strict=True)
    span = 1 + sum(max(size - 1, 0) * evaluate(stride, sizes) for size, stride in pairs)
    return int(span * itemsize(op.result.tensor.dtype))


def _matrix_bytes(product: Op, sizes: Sizes) -> int:
    """Return the bytes of one matrix of a product's weight, in the dtype of its blocks."""
    return prod(product.args[1].tensor.sizes_at(sizes)[-2:]) * itemsize(product.args[3].text)


def _matrices(product: Op, sizes: Sizes) -> int:
    """Bound the number of matrices that a product reads: no more than it has rows."""
    if product.name != GROUPED_PRODUCT:
        return 1
    return int(min(var.tensor.sizes_at(sizes)[0] for var in product.args[:2]))


def _flops(product: Op, sizes: Sizes) -> int:
    return int(2 * product.args[0].tensor.sizes_at(sizes)[-1] * prod(product.result.tensor.sizes_at(sizes)))
