"""The matrices of a mixture's weight as records of their own, so that each can be pinned by its use."""

from __future__ import annotations

from lastuse.memory.recipes import Extent, Geometry, Recipe
from lastuse.memory.records import Record


def experts_of(recipe: Recipe, step: int) -> list[Recipe]:
    """Split a recipe into one for each `step` elements. A writable one gives none, and is pinned whole."""
    if (key := ("experts", step)) not in recipe.blocks:
        starts = range(0, recipe.count, step) if step and not recipe.is_writable else ()
        recipe.blocks[key] = [_part(recipe, start, min(step, recipe.count - start)) for start in starts]
    found: list[Recipe] = recipe.blocks[key]
    return found


def expert_at(recipe: Recipe, view: Geometry, index: int) -> tuple[Recipe, Geometry]:
    """Where one matrix of a view with three dimensions lies."""
    matrix, step = view.row(index), step_of(view)
    if (experts := experts_of(recipe, step)) and matrix.offset % step + matrix.span <= step:
        return experts[matrix.offset // step], matrix._replace(offset=matrix.offset % step)
    return recipe, matrix


def step_of(view: Geometry) -> int:
    """The elements from one matrix to the next. It is 0 where they lie among each other."""
    return view.strides[0] if view.numel and view.row(0).span <= view.strides[0] else 0


def _part(recipe: Recipe, start: int, count: int) -> Recipe:
    view = Geometry.run(start, count)
    narrowed = {record: _narrowed(record, held) for record, held in recipe.ranges_of(view)}
    extents = []
    for record, geometry in recipe.extents_of(view):
        own, first = narrowed[record]
        extents.append(Extent(own, geometry._replace(offset=geometry.offset - first)))
    return Recipe(extents)


def _narrowed(record: Record, elements: range) -> tuple[Record, int]:
    """A record of the blocks that hold these elements, and the element with which it starts."""
    if 2 * len(elements) > record.count:
        return record, 0
    first = elements.start - elements.start % record.encoding.block_elements
    offset = record.offset + record.encoding.bytes_of(first)
    return Record(record.store, offset, record.encoding, elements.stop - first), first
