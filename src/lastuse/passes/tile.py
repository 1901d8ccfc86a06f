"""Turn a region into a loop over tiles.

The loop reads its inputs by `narrow`, and writes its results by slices or accumulates them, in float32
at least. A result goes over an input that dies in the region if both are cut alike. A view that is needed
afterwards is taken again from its whole base, so results share storage as they did.

An extent that depends on data is read from one of the inputs, just before the loop. The tiles' own sizes
then depend on nothing but the step.

For example,

    def @main(%x: Tensor[(512, 8), float32], %w: Tensor[(8, 999), float32]) {
      let %wide: Tensor[(512, 999), float32] = aten.mm.default(%x, %w);
      let %top: Tensor[(512,), float32] = aten.amax.default(%wide, [1], false);
      %top
    }

becomes, in tiles of 64 rows,

      let %top: Tensor[(512,), float32] = lastuse.empty([512], [0], float32, "cpu");
      for(512, 64) { |%index: Size[i0], %count: Int|
        let %x_1: Tensor[(64, 8), float32] = aten.narrow.default(%x, 0, ${i0}, 64);
        let %wide: Tensor[(64, 999), float32] = aten.mm.default(%x_1, %w);
        let %top_1: Tensor[(64,), float32] = aten.amax.default(%wide, [1], false);
        let %top_2: Tensor[(64,), float32] = aten.narrow.default(%top, 0, ${i0}, 64);
        aten.copy_.default(%top_2, %top_1, false);
        ()
      };
      %top
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from lastuse.analysis.dependence import Dependence
from lastuse.analysis.liveness import Liveness
from lastuse.analysis.outline import Outline
from lastuse.analysis.regions import Region
from lastuse.analysis.splits import Cut, Part, Split, is_half, spoiled_rows
from lastuse.ir.builder import Builder, dense, narrowed, resized
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import ADD_TO, SUM, UPDATED, Window
from lastuse.ir.sizes import Size, depends_on_data, floor_divide, least, normal, symbol
from lastuse.ir.types import INT, SizeType
from lastuse.passes.accumulate import distribute_sums
from lastuse.passes.dead_code import remove_dead_code
from lastuse.passes.precision import converted, widened


@dataclass(frozen=True)
class Tiled:
    """The loop that replaces the operations in `span`, with the operations before and after it."""

    span: range
    before: tuple[Op, ...]
    loop: Op
    after: tuple[Op, ...]

    @property
    def ops(self) -> tuple[Op, ...]:
        """All the new operations, in order."""
        return (*self.before, self.loop, *self.after)

    @property
    def body(self) -> Block:
        """The loop's block."""
        return self.loop.blocks[0]

    def with_loop(self, step: int, body: Block) -> Tiled:
        """Return the same tiling with another step and body."""
        return replace(self, loop=replace(self.loop.with_arg(1, step), blocks=(body,)))


def tile(
    liveness: Liveness, dependence: Dependence, region: Region, depth: int, count: int | None = None
) -> Tiled:
    """Build a region's loop, with a step of `count`, which must divide the extent, or else for any step.

    `depth` is the number of enclosing loops, and makes the names of the loop's symbols unique.
    """
    return _Tiler(liveness, dependence, region).build(depth, count)


class _Tiler:
    """The builder of one region's loop, and of what goes before and after it."""

    def __init__(self, liveness: Liveness, dependence: Dependence, region: Region) -> None:
        self._operators, self._dependence, self._region = liveness.operators, dependence, region
        self._ops, self._facts, self._splits = liveness.block.ops, liveness.aliases.facts, region.splits
        self._outline = Outline(liveness, dependence, region)
        self._extent: Size
        self._extent, self._halo = (region.extent, 0) if region.extent is not None else self._overlap()
        self._overlaps = region.extent is None

    def _overlap(self) -> tuple[int, int]:
        """The extent, and the units by which a tile is widened at each end."""
        cuts = [item for at, split in self._splits.items() for item in split.cuts(self._ops[at])]
        extent = min(var.tensor.shape[cut.dim] // cut.rows for var, cut in cuts if isinstance(cut, Cut))
        spoiled, parts = spoiled_rows(self._ops, self._splits), self._outline.parts
        leaving = [(var, parts[var]) for var in self._outline.outputs]
        for position, split in self._splits.items():
            op, window = self._ops[position], split.axis.window
            if split.reduces:
                leaving += split.cuts(op)
            if split.reduces and window and window.counted is not None:
                leaving += [(var, split.operands[window.counted]) for var in op.results]
        halos = [-(-max(spoiled.get(var, (0,))) // cut.rows) for var, cut in leaving if isinstance(cut, Cut)]
        return extent, max(halos, default=0)

    def build(self, depth: int, count: int | None) -> Tiled:
        self._index, self._count = symbol(f"i{depth}"), count or symbol(f"n{depth}")
        self._first, self._width = self._index, self._count
        if self._halo:
            self._width = least(self._count + 2 * self._halo, self._extent)
            self._first = least(self._index - least(self._index, self._halo), self._extent - self._width)
        source = self._ops[self._outline.span.start].source
        self._before = Builder(source, self._outline.before)
        self._body, self._after = Builder(source), Builder(source)
        self._bound = self._measured_extent() if depends_on_data(self._extent) else self._extent
        self._tiles: dict[tuple[Var, Part | None], Var] = {}
        self._emitted: set[int] = set()
        self._emit_body()
        params = (Var("index", SizeType(self._index)), Var("count", INT if count else SizeType(self._count)))
        body = Block(params, tuple(self._body.ops))
        if any(op.name == ADD_TO for op in body.ops):
            body = distribute_sums(body, self._operators)
        body = remove_dead_code(body, self._operators)
        loop = Op("for", (self._bound, count or 1), source=source, blocks=(body,))
        return Tiled(
            self._outline.span, tuple(self._before.ops), loop, (*self._after.ops, *self._outline.after)
        )

    def _measured_extent(self) -> Var:
        gauge = self._region.gauge(self._ops)
        assert gauge is not None
        return self._before.call("aten.sym_size.int", SizeType(self._extent), *gauge)

    def _emit_body(self) -> None:
        outline = self._outline
        reusable = [item for item in outline.reusable_inputs() if not self._shares_rows(*item)]
        overwrites: list[tuple[Var, Cut, Var]] = []
        for position, split in self._splits.items():
            op = self._ops[position]
            self._before.source = self._body.source = self._after.source = op.source
            if UPDATED in split.results:
                self._update(op, split)
                continue
            self._emit(op, split, self._facts[position].is_view)
            for var in filter(outline.outputs.__contains__, op.results):
                part = outline.parts[var]
                if isinstance(part, str):
                    self._accumulate(var, part, op, split)
                elif part and (old := next((item for item in reusable if _alike(item, (var, part))), None)):
                    reusable.remove(old)
                    overwrites.append((var, part, old[0]))
                    self._after.define(var, "aten.alias.default", old[0])
                elif part:
                    self._write(var, part, self._allocate(var, part))
        for var, part, whole in overwrites:  # last, when the tile of the input has been read
            self._write(var, part, whole)

    def _allocate(self, var: Var, cut: Cut) -> Var:
        self._before.allocate(var)
        if isinstance(self._bound, Var):
            rows = self._bound if cut.rows == 1 else self._before.call("py.mul", INT, self._bound, cut.rows)
            shape = (*var.tensor.shape[: cut.dim], rows, *var.tensor.shape[cut.dim + 1 :])
            self._before.ops[-1] = self._before.ops[-1].with_arg(0, shape)
        return var

    def _spare_rows(self, var: Var, cut: Cut) -> Size:
        """Where tiles overlap, the rows of `var` beyond those of the loop's units. Each tile has them too."""
        return var.tensor.shape[cut.dim] - self._extent * cut.rows if self._overlaps else 0

    def _shares_rows(self, var: Var, part: Part | None) -> bool:
        """Whether two tiles read some of the same rows of `var`, so that neither may overwrite them."""
        return not isinstance(part, Cut) or bool(self._halo or self._spare_rows(var, part))

    def _rows(self, var: Var, cut: Cut, units: Size) -> Size:
        """The rows of `var` in a tile of `units`."""
        return normal(units * cut.rows + self._spare_rows(var, cut))

    def _own_rows(self, var: Var, cut: Cut) -> Size:
        """The rows that a tile brings to a reduction. The spare ones are the last tile's."""
        is_last = floor_divide(self._index + self._count, self._extent) if self._spare_rows(var, cut) else 0
        return normal(self._count * cut.rows + is_last * self._spare_rows(var, cut))

    def _without_halo(self, tile: Var, cut: Cut, rows: Size) -> Var:
        return narrowed(self._body, tile, cut.dim, (self._index - self._first) * cut.rows, rows)

    def _own_part(self, var: Var, cut: Cut, window: Window | None) -> Var:
        """What a reduction reads of `var`. Under a window the halo stays, as zeros, to keep rows in line."""
        tile, rows = self._read(var, cut), self._own_rows(var, cut)
        own = self._without_halo(tile, cut, rows)
        if window is None:
            return own
        before = (self._index - self._first) * cut.rows
        ends = (*[0, 0] * (var.tensor.rank - 1 - cut.dim), before, tile.tensor.shape[cut.dim] - before - rows)
        return self._body.call(
            "aten.constant_pad_nd.default", dense(tile.tensor), own, tuple(map(normal, ends)), 0
        )

    def _emit(self, op: Op, split: Split, is_view: bool) -> None:
        operands, window = [], split.axis.window
        for place, (var, part) in enumerate(zip(op.operands, split.operands, strict=True)):
            is_counted = self._overlaps and split.reduces and (window is None or place == window.counted)
            operands.append(
                self._own_part(var, part, window)
                if is_counted and isinstance(part, Cut)
                else self._read(var, part)
            )
        for var, part in zip(op.results, split.results, strict=True):
            type_ = var.type
            if isinstance(part, Cut):
                type_ = resized(var.tensor, part.dim, self._rows(var, part, self._width), is_view)
            self._tiles[var, part] = var.with_type(type_)
        results = tuple(self._tiles[item] for item in zip(op.results, split.results, strict=True))
        cuts = [part for part in (*split.results, *split.operands) if isinstance(part, Cut)]
        start = self._first * cuts[0].rows if cuts else 0
        call = op.with_operands(operands, results)
        if not split.rounds_partial_sums(op):
            self._body.ops += self._operators.resize(call, split.axis, start)
            return
        wide = widened(call, self._body, self._operators)
        self._body.ops += self._operators.resize(wide, split.axis, start)
        for var, part, narrow, made in zip(op.results, split.results, results, wide.results, strict=True):
            if isinstance(part, str):
                self._tiles[var, part] = made
            elif made is not narrow:
                converted(self._body, made, narrow.tensor.dtype, narrow)

    def _update(self, op: Op, split: Split) -> None:
        """Have each tile change one copy of the first operand, or that operand itself if it dies here."""
        first, result = op.operands[0], op.result
        total = result.with_type(dense(result.tensor, "float32" if is_half(result) else None))
        if total.type == first.type and self._outline.is_last_reader(op, first):
            total = first
        else:
            self._before.do("aten.copy_.default", self._before.allocate(total), first, False)
        rest = [self._read(var, part) for var, part in zip(op.operands[1:], split.operands[1:], strict=True)]
        rest = [converted(self._body, var, "float32") if is_half(var) else var for var in rest]
        self._body.ops += self._operators.resize(op.with_operands([total, *rest], ()), split.axis, 0)
        if is_half(result):
            converted(self._after, total, result.tensor.dtype, result)
        else:
            self._after.define(result, "aten.alias.default", total)

    def _read(self, var: Var, part: Part | None) -> Var:
        if self._dependence.producer.get(var) in self._outline.sunk:
            self._sink(self._dependence.producer[var])
        if isinstance(part, Cut) and (var, part) not in self._tiles:
            rows = self._rows(var, part, self._width)
            self._tiles[var, part] = narrowed(self._body, var, part.dim, self._first * part.rows, rows)
        return self._tiles.get((var, part), var)

    def _sink(self, position: int) -> None:
        if position not in self._emitted:
            self._emitted.add(position)
            for var in self._ops[position].operands:
                self._read(var, None)
            self._body.ops.append(self._ops[position])

    def _write(self, var: Var, cut: Cut, whole: Var) -> None:
        part, rows = self._tiles[var, cut], self._rows(var, cut, self._count)
        if self._halo:
            part = self._without_halo(part, cut, rows)
        target = narrowed(self._body, whole, cut.dim, self._index * cut.rows, rows)
        self._body.do("aten.copy_.default", target, part, False)

    def _accumulate(self, var: Var, how: str, op: Op, split: Split) -> None:
        total = var.with_type(dense(var.tensor, "float32")) if is_half(var) else var
        self._before.allocate(total, zeroed=True)
        if how == SUM:
            self._body.do(ADD_TO, total, self._tiles[var, how])
        else:
            reduced, cut = next((item, part) for item, part in split.cuts(op) if isinstance(part, Cut))
            share = self._own_rows(reduced, cut), reduced.tensor.shape[cut.dim]
            self._body.do("lastuse.combine", total, self._tiles[var, how], how, self._index, *share)
        if total is not var:
            converted(self._after, total, var.tensor.dtype, var)


def _alike(first: tuple[Var, Part | None], second: tuple[Var, Part]) -> bool:
    return first[1] == second[1] and first[0].type == second[0].type
