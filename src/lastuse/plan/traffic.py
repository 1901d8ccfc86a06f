"""The traffic of one call: what it reads from its stores, and writes to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from lastuse.analysis.profile import iteration, loop_bounds
from lastuse.ir.caches import APPEND_IN_STORE, BLOCKWISE_ATTENTION, PUT_IN_STORE
from lastuse.ir.cut import CUT
from lastuse.ir.fetching import (
    FETCHING,
    GROUPED_PRODUCT,
    PUT_AWAY,
    READ,
    READ_ROWS,
    adds_in_store,
    elements_read,
)
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.sizes import Sizes, evaluate, is_symbolic, symbols_of

_SPARSE = (READ_ROWS, GROUPED_PRODUCT)
_CUTTING = (
    "aten.narrow.default",
    "aten.slice.Tensor",
    "aten.select.int",
)  # of a tensor, a dimension, a start


class Read(NamedTuple):
    """One instruction's reading of a stored input, over all the trips of the loops around it."""

    op: Op
    input: Var
    bytes: int
    is_sparse: bool  # which parts it reads depends on data


@dataclass
class Traffic:
    """The reads of a program in their order, and the bytes that it puts away."""

    reads: list[Read] = field(default_factory=list)
    added_bytes: int = 0  # of stored gradients, once for each addition
    activations: list[int] = field(default_factory=list)  # the bytes of each that is put away and read back
    cache_read_bytes: int = 0  # of caches that live in a store
    cache_written_bytes: int = 0  # likewise, and of results that go there

    @property
    def spilled_bytes(self) -> int:
        """The bytes that the call writes to stores, and reads back."""
        return self.added_bytes + sum(self.activations)

    def by_input(self) -> Counter[Var]:
        """Add up the bytes read of each input."""
        totals: Counter[Var] = Counter()
        for read in self.reads:
            totals[read.input] += read.bytes
        return totals


def traffic_of(body: Block, sizes: Sizes, stored: Mapping[Var, float], caches: Iterable[Var]) -> Traffic:
    """Count a program's reads and writes, with both arms of each branch.

    `stored` has the bytes of an element of each stored input, apart from the `caches`.
    """
    in_cache = set(caches)  # and their views
    traffic, inputs = Traffic(), {var: var for var in stored}  # the input that each handle is a view of

    def walk(block: Block, sizes: Sizes, trips: float) -> None:
        for op in block.ops:
            handle = next((var for var in op.operands if var in inputs), None)
            if op.name == "for":
                extent, step = loop_bounds(op, sizes)
                if count := min(step, extent):
                    walk(op.blocks[0], iteration(op, sizes, count), trips * extent / count)
            elif op.blocks:
                for arm in op.blocks:
                    walk(arm, sizes, trips)
            elif op.name == PUT_AWAY:
                traffic.activations.append(op.result.tensor.bytes_at(sizes))
            elif adds_in_store(op):
                traffic.added_bytes += round(op.args[0].tensor.bytes_at(sizes) * trips)
            elif handle is not None and op.name in FETCHING:
                amount = _elements(op, handle, sizes) * stored[inputs[handle]]
                traffic.reads.append(Read(op, inputs[handle], round(amount * trips), op.name in _SPARSE))
            elif handle is not None:
                inputs.update(dict.fromkeys(op.results, inputs[handle]))
            elif op.name in (APPEND_IN_STORE, PUT_IN_STORE):
                new = op.args[1 if op.name == APPEND_IN_STORE else 0]
                traffic.cache_written_bytes += new.tensor.bytes_at(sizes)
                in_cache.add(op.result)
            elif op.name in (READ, BLOCKWISE_ATTENTION):
                read = (var.tensor.bytes_at(sizes) for var in op.operands if var in in_cache)
                traffic.cache_read_bytes += round(sum(read) * trips)
            elif op.operands and op.operands[0] in in_cache:
                in_cache.update(op.results)

    walk(body, sizes, 1)
    return traffic


def _elements(op: Op, handle: Var, sizes: Sizes) -> float:
    """The most that a call reads: no more rows or groups than it has indices or rows."""
    whole = prod(handle.tensor.sizes_at(sizes))
    if op.name == READ_ROWS:
        return min(whole, prod(op.result.tensor.sizes_at(sizes)))
    if op.name == GROUPED_PRODUCT:
        return whole * min(op.args[0].tensor.sizes_at(sizes)[0] / max(handle.tensor.sizes_at(sizes)[0], 1), 1)
    return elements_read(handle.tensor.sizes_at(sizes), _strides(handle, sizes))


def _strides(var: Var, sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluate(stride, sizes) for stride in var.tensor.strides)


class Fetch(NamedTuple):
    """One trip's reading of a view of a stored input, whose `offset` counts from the input's start."""

    op: Op
    input: Var
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_backward: bool  # it comes after the program's cut


def fetches_of(body: Block, sizes: Sizes, stored: Iterable[Var]) -> Iterator[Fetch]:
    """Yield a call's fetches in order, trip by trip, except those that data decides or whose input grows."""
    views = {var: (var, 0) for var in stored if var.tensor.is_static}  # each with its input and its offset
    is_backward = False

    def walk(block: Block, sizes: Sizes) -> Iterator[Fetch]:
        nonlocal is_backward
        for op in block.ops:
            handle = next((var for var in op.uses if var in views), None)
            is_backward |= op.name == CUT
            if handle is None or op.name in _SPARSE:
                continue
            input, offset = views[handle]
            if op.name == "for":
                extent, step = loop_bounds(op, sizes)
                for index in range(0, extent, max(step, 1)):
                    yield from walk(op.blocks[0], iteration(op, sizes, min(step, extent - index), index))
            elif op.name in FETCHING:
                shape = tuple(handle.tensor.sizes_at(sizes))
                yield Fetch(op, input, offset, shape, _strides(handle, sizes), is_backward)
            elif (
                op.name.startswith("aten.") and not op.unpack and (skipped := _skipped(op, sizes)) is not None
            ):
                views[op.result] = input, offset + skipped

    return walk(body, sizes)


def _skipped(view: Op, sizes: Sizes) -> int | None:
    """The elements from an operand's first to its view's. None if only the running program knows."""
    if view.name not in _CUTTING or len(view.args) < 3 or (start := view.args[2]) is None:
        return 0
    if not isinstance(start, int) and not (is_symbolic(start) and symbols_of(start) <= sizes.keys()):
        return None
    whole, dim = view.args[:2]
    return evaluate(start, sizes) % max(whole.tensor.sizes_at(sizes)[dim], 1) * _strides(whole, sizes)[dim]
