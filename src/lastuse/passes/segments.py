"""Split a buffer that sliding windows are added into, and free each segment as soon as it is final.

The buffer is cut where the windows start. That is done if its readers work row by row until they have made
something much smaller. Buffers that are written at the same rows, as a sum and its count are, are cut
together.

For example,

    def @main(%x: Tensor[(6, 65536), float32]) {
      let %scores: Tensor[(14, 65536), float32] = aten.zeros.default([14, 65536]);
      let %first: Tensor[(6, 65536), float32] = aten.narrow.default(%scores, 0, 0, 6);
      aten.add_.Tensor(%first, %x);
      let %second: Tensor[(6, 65536), float32] = aten.narrow.default(%scores, 0, 4, 6);
      aten.add_.Tensor(%second, %x);
      let %third: Tensor[(6, 65536), float32] = aten.narrow.default(%scores, 0, 8, 6);
      aten.add_.Tensor(%third, %x);
      let %labels: Tensor[(14,), int64] = aten.argmax.default(%scores, 1, false);
      %labels
    }

becomes

      ...
      let %scores: Tensor[(4, 65536), float32] = aten.zeros.default([4, 65536]);
      aten.add_.Tensor(%scores, %x_1);
      let %labels_4: Tensor[(4,), int64] = aten.argmax.default(%scores, 1, false);
      aten.copy_.default(%labels_1, %labels_4, false);
      let %scores_1: Tensor[(4, 65536), float32] = aten.zeros.default([4, 65536]);
      let %scores_2: Tensor[(2, 65536), float32] = aten.narrow.default(%scores_1, 0, 0, 2);
      aten.add_.Tensor(%scores_2, %x_2);
      aten.add_.Tensor(%scores_1, %x_3);
      let %labels_5: Tensor[(4,), int64] = aten.argmax.default(%scores_1, 1, false);
      aten.copy_.default(%labels_2, %labels_5, false);
      ...
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from lastuse.analysis.aliases import Aliases, aliases_in
from lastuse.analysis.dependence import Dependence
from lastuse.ir.builder import Builder, dense, narrowed, resized
from lastuse.ir.nodes import Block, Op, Source, Var
from lastuse.ir.operators import Axis, Operators
from lastuse.passes.slices import axis_along, on_any_rows, row_axes

_LEAST_BYTES = 1 << 20
_LEAST_WINDOWS = 3
_SMALL_SHARE = 8  # what is made from values of at most one such part of the buffer is made whole
_MOST_READERS = 32  # of all rows; each is repeated for every segment
_COPY = "aten.copy_.default"
_PLAIN_FORMS = {_COPY: "aten.copy.default", "aten.add_.Tensor": "aten.add.Tensor"}  # for any dtype
_NEVER_COPY = frozenset("slice narrow select permute alias".split())


class _Windows(NamedTuple):
    """The length of a buffer along one dimension, and the rows at which writes to it start."""

    length: int
    starts: tuple[int, ...]


@dataclass(frozen=True)
class _Segmented:
    """A tensor that exists only in segments along `dim`."""

    dim: int
    offset: int  # of its first row, in the buffer
    rows: Callable[[int, int], Var]  # a view from one of its rows up to another, within one segment


class _NotPossible(Exception):
    """The signal that some operation needs a segmented tensor whole."""


def segment_buffers(block: Block, operators: Operators) -> Block:
    """Segment each large buffer that is written through at least three windows, where possible."""
    aliases = aliases_in(block, operators)
    groups: dict[_Windows, dict[Var, int]] = defaultdict(dict)
    for op, facts in zip(block.ops, aliases.facts, strict=True) if aliases.writers else ():
        if len(op.results) == 1 and op.is_kernel and facts.is_pure and _is_buffer(op, aliases):
            found = {dim: _windows(block, op.result, dim, operators) for dim in range(op.result.tensor.rank)}
            dim = max(found, key=lambda dim: len(found[dim].starts))
            if len(found[dim].starts) >= _LEAST_WINDOWS and axis_along(op, dim, operators):
                groups[found[dim]][op.result] = dim
    for windows, buffers in groups.items():
        if max(var.tensor.bytes_at({}) for var in buffers) >= _LEAST_BYTES:
            try:
                block = _Segmenter(block, operators, windows, buffers).run()
            except _NotPossible:
                continue
    return block


def _is_buffer(op: Op, aliases: Aliases) -> bool:
    """Whether it makes a tensor that is written again and again, and could as well make it later."""
    if len(aliases.writers.get(op.result, ())) < _LEAST_WINDOWS or aliases.has_escaped(op.result):
        return False
    return (
        op.result.tensor.is_static and op.result.tensor.rank > 0 and all(map(aliases.is_plain, op.operands))
    )


def _windows(block: Block, buffer: Var, dim: int, operators: Operators) -> _Windows:
    places, starts = {buffer: (dim, 0)}, {0}  # of each view, its dimension and its first row
    for op in block.ops:
        if op.is_kernel and op.operands and (base := op.operands[0]) in places:
            facts, (along, offset) = operators.facts(op), places[base]
            if facts.writes:
                starts.add(offset)
            elif facts.is_view and (start := _slice_start(op, along)) is not None:
                places[op.result] = along, offset + start
            elif facts.is_view and (axis := _axis_through(op, {base: along}, operators)):
                places[op.results[0]] = _result_dim(axis), offset
    length = buffer.tensor.shape[dim]
    return _Windows(length, tuple(sorted(start for start in starts if start < length)))


def _slice_start(op: Op, dim: int) -> int | None:
    """The first of the consecutive rows that a view takes along `dim`, if it is such a view."""
    if op.name not in ("aten.slice.Tensor", "aten.narrow.default") or len(op.operands) != 1:
        return None
    whole, start = op.args[0].tensor, op.args[2]
    is_strided = op.name == "aten.slice.Tensor" and op.args[4] != 1
    if op.args[1] % whole.rank != dim or is_strided or not op.result.tensor.is_static:
        return None
    return range(whole.shape[dim])[start:].start if isinstance(start, int | None) else None


def _axis_through(op: Op, dims: dict[Var, int], operators: Operators) -> Axis | None:
    """An axis that runs along the given dimension of each of those operands."""
    for axis in row_axes(op, operators):
        if all(dims.get(var, dim) == dim for var, dim in zip(op.operands, axis.operands, strict=True)):
            return axis
    return None


def _result_dim(axis: Axis, place: int = 0) -> int:
    dim = axis.results[place]
    assert isinstance(dim, int)
    return dim


class _Segmenter:
    """One walk over a block, for the `buffers` that have the same windows, each along its dimension."""

    def __init__(
        self, block: Block, operators: Operators, windows: _Windows, buffers: dict[Var, int]
    ) -> None:
        self._block, self._operators, self._windows, self._buffers = block, operators, windows, buffers
        self._aliases = aliases_in(block, operators)
        self._buffer_bytes = max(var.tensor.bytes_at({}) for var in buffers)
        self._segmented: dict[Var, _Segmented] = {}
        self._small: set[Var] = set()
        self._builder = Builder(Source())
        self._staying: set[Op] = set()  # all others move up as far as they can
        self._readers = 0

    def run(self) -> Block:
        for op, facts in zip(self._block.ops, self._aliases.facts, strict=True):
            self._builder.source = op.source
            self._settle(op.uses)
            if op.results and op.results[0] in self._buffers:
                self._cut(op)
            elif self._segmented.keys().isdisjoint(op.uses):
                self._keep(op, is_view=facts.is_view)
            elif not op.is_kernel or facts.escapes or facts.ordered or (facts.views and facts.allocates):
                raise _NotPossible
            elif facts.is_view:
                self._view(op)
            elif not self._segmented.keys().isdisjoint(facts.writes):
                self._write(op)
            elif not self._read_by_rows(op):
                self._keep(
                    op.substitute({var: self._joined(var) for var in op.uses if var in self._segmented})
                )
        returned = [var for var in dict.fromkeys(self._block.returned) if var in self._segmented]
        if not self._readers or len(self._aliases.roots_of(returned)) < len(returned):
            raise _NotPossible
        results = Block((), (), self._block.results).substitute({var: self._joined(var) for var in returned})
        return self._moved_up(Block(self._block.params, tuple(self._builder.ops), results.results))

    def _keep(self, op: Op, is_view: bool = False) -> None:
        self._builder.ops.append(op)
        if not is_view:
            self._staying.add(op)

    def _stretches(self, var: Var) -> list[tuple[int, int]]:
        """The rows of a segmented tensor that lie in each segment."""
        offset, length = self._segmented[var].offset, var.tensor.shape[self._segmented[var].dim]
        cuts = (start - offset for start in self._windows.starts if 0 < start - offset < length)
        return list(pairwise([0, *cuts, length])) if length else []

    def _rows(self, var: Var, dim: int | None, start: int, stop: int) -> Var:
        if var in self._segmented:
            return self._segmented[var].rows(start, stop)
        return var if dim is None else narrowed(self._builder, var, dim, start, stop - start)

    def _on_rows(self, op: Op, axis: Axis, start: int, stop: int) -> Op:
        """Return the call on some rows, before `Operators.resize` adjusts its other arguments."""
        operands = [self._rows(*pair, start, stop) for pair in zip(op.operands, axis.operands, strict=True)]
        is_view = self._operators.facts(op).is_view
        results = tuple(
            var.with_type(resized(var.tensor, _result_dim(axis, place), stop - start, is_view))
            for place, var in enumerate(op.results)
        )
        return op.with_operands(operands, results)

    def _made(self, op: Op, axis: Axis, start: int, stop: int) -> tuple[Var, ...]:
        call = self._on_rows(op, axis, start, stop)
        self._builder.ops += self._operators.resize(call, axis, start)
        return call.results

    def _from_segments(
        self, dim: int, offset: int, starts: list[int], segment: Callable[[int], Var]
    ) -> _Segmented:
        def rows(start: int, stop: int) -> Var:
            whole = segment(rank := bisect_right(starts, start) - 1)
            if stop - start == whole.tensor.shape[dim]:
                return whole
            return narrowed(self._builder, whole, dim, start - starts[rank], stop - start)

        return _Segmented(dim, offset, rows)

    def _cut(self, op: Op) -> None:
        """Each segment of a buffer is made when it is first needed."""
        dim, bounds = self._buffers[op.result], [*self._windows.starts, self._windows.length]
        axis = axis_along(op, dim, self._operators)
        if axis is None or not self._segmented.keys().isdisjoint(op.uses):
            raise _NotPossible

        @cache
        def segment(rank: int) -> Var:
            (made,) = self._made(op, axis, bounds[rank], bounds[rank + 1])
            self._staying.add(self._builder.ops[-1])
            return made

        self._segmented[op.result] = self._from_segments(dim, 0, bounds, segment)

    def _view(self, op: Op) -> None:
        """A view is taken of each segment when that is needed."""
        base = self._segmented.get(op.args[0])
        may_copy = op.name.split(".")[1] not in _NEVER_COPY and self._is_written_after(op)
        if base is None or len(op.results) != 1 or may_copy:
            raise _NotPossible
        if (first := _slice_start(op, base.dim)) is not None:
            made = _Segmented(
                base.dim, base.offset + first, lambda start, stop: base.rows(start + first, stop + first)
            )
        elif axis := self._axis(op):
            made = _Segmented(_result_dim(axis), base.offset, lambda *rows: self._made(op, axis, *rows)[0])
        else:
            raise _NotPossible
        self._segmented[op.result] = made

    def _is_written_after(self, op: Op) -> bool:
        writers = self._aliases.writers.get(self._aliases.roots(op.args[0])[0])
        return bool(writers and writers[-1] > self._block.ops.index(op))

    def _axis(self, op: Op) -> Axis | None:
        """One along which the segmented operands have their segments at the same rows."""
        found = {var: self._segmented[var] for var in op.operands if var in self._segmented}
        is_static = all(getattr(var.type, "is_static", False) for var in op.results)
        if not is_static or len({item.offset for item in found.values()}) > 1:
            return None
        return _axis_through(op, {var: item.dim for var, item in found.items()}, self._operators)

    def _write(self, op: Op) -> None:
        target = op.args[0]
        plain = (
            replace(op, name=_PLAIN_FORMS[op.name])
            if op.name in _PLAIN_FORMS
            else self._operators.plain_form(op)
        )
        if op.results or plain is None or target not in self._segmented:
            raise _NotPossible
        plain = replace(plain, results=(target.with_type(dense(target.tensor)),))
        if (axis := self._axis(plain)) is None:
            raise _NotPossible
        for start, stop in self._stretches(target):
            call = self._on_rows(plain, axis, start, stop)
            if on_any_rows(call, axis, self._operators) is None:
                raise _NotPossible
            self._builder.ops.append(op.with_operands(call.operands))

    def _read_by_rows(self, op: Op) -> bool:
        """Make a call for each segment, if it can be."""
        first = next(var for var in op.operands if var in self._segmented)
        axis, stretches = self._axis(op), self._stretches(first)
        if axis is None or not stretches:
            return False
        self._readers += len(stretches) == len(self._windows.starts)
        if self._readers > _MOST_READERS:
            raise _NotPossible
        made = [self._made(op, axis, *rows) for rows in stretches]
        offset, starts = self._segmented[first].offset, [start for start, _ in stretches]
        for place, (var, parts) in enumerate(zip(op.results, zip(*made, strict=True), strict=True)):
            self._segmented[var] = self._from_segments(
                _result_dim(axis, place), offset, starts, parts.__getitem__
            )
            if var.tensor.bytes_at({}) * _SMALL_SHARE <= self._buffer_bytes:
                self._small.add(var)
        return True

    def _settle(self, values: Iterable[Var]) -> None:
        """Put the segmented ones among them together for good, if all of those are small."""
        found = [var for var in dict.fromkeys(values) if var in self._segmented]
        for var in found if self._small.issuperset(found) else ():
            self._join(var, var)
            del self._segmented[var]

    def _joined(self, var: Var) -> Var:
        """A copy of a segmented tensor as it is now."""
        if 2 * var.tensor.bytes_at({}) > self._buffer_bytes:
            raise _NotPossible
        return self._join(var, var.with_type(dense(var.tensor)))

    def _join(self, var: Var, whole: Var) -> Var:
        builder, found = self._builder, self._segmented[var]
        builder.allocate(whole)
        if len(self._stretches(var)) < len(self._windows.starts):  # a window's, not needed before its turn
            self._staying.add(builder.ops[-1])
        for start, stop in self._stretches(var):
            part = found.rows(start, stop)
            builder.do(_COPY, narrowed(builder, whole, found.dim, start, stop - start), part, False)
        return whole

    def _moved_up(self, block: Block) -> Block:
        """Move each call on a segment up to just after the last call that it depends on."""
        dependence, places = Dependence(block, Aliases(block, self._operators)), list[int]()
        for position, op in enumerate(block.ops):
            needed = max((places[at] for at in dependence.predecessors(position)), default=-1)
            places.append(position if op in self._staying else needed)
        return block.with_ops(block.ops[at] for at in sorted(range(len(places)), key=places.__getitem__))
