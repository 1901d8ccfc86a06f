"""The streamed products that the native driver can run without Python while their weights are pinned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lastuse.ir.fetching import STREAMED_PRODUCT
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.sizes import is_symbolic
from lastuse.memory import access
from lastuse.memory.net import EVERYTHING
from lastuse.memory.recipes import Geometry
from lastuse.memory.source import view_of
from lastuse.ops.encoded import parts_of
from lastuse.ops.resolve import kernel
from lastuse.passes.fetch import is_handle_view


class PinnedProducts:
    """The location in its records of each streamed product's weight, for one call's inputs.

    `parts` has it for each product, as the numbers that the kernel takes.
    """

    def __init__(self, body: Block, inputs: Sequence[Any]) -> None:
        self.parts: dict[Op, tuple[int, ...]] = {}
        self._producers = {var: op for op in body.walk() for var in op.results}
        self._positions = {var: at for at, var in enumerate(body.params)}
        self._used: dict[int, tuple[object, Geometry]] = {}  # each input's recipe and geometry, by position
        for op in body.walk():
            if op.name == STREAMED_PRODUCT and op.args[5] and (numbers := self._numbers(op, inputs)):
                self.parts[op] = numbers

    def holds_for(self, inputs: Sequence[Any]) -> bool:
        """Return whether another call's weights lie in the same places.

        Its guards have checked their shapes.
        """
        for position, (recipe, geometry) in self._used.items():
            weight = inputs[position]
            if access.recipe_of(weight) is not recipe or weight.storage_offset() != geometry.offset:
                return False
        return True

    def _numbers(self, product: Op, inputs: Sequence[Any]) -> tuple[int, ...]:
        *views, root = self._chain(product.args[1])
        if (
            root not in self._positions
            or (recipe := access.recipe_of(weight := inputs[self._positions[root]])) is None
        ):
            return ()
        if recipe.is_writable:  # its pins are not in the kernel's table
            return ()
        whole = Geometry.of(weight)
        handle = view_of(storage := torch.empty(whole.offset + whole.span, device="meta"), whole)
        for var in reversed(views):
            op = self._producers[var]
            made = kernel(op.name)(handle, *op.args[1:], **op.kwargs)
            handle = made[op.results.index(var)] if op.unpack else made
        if handle.untyped_storage() is not storage.untyped_storage():  # a reshape had to copy
            return ()
        view = Geometry.of(handle) if product.args[4] else Geometry.of(handle).permuted([1, 0])
        self._used[self._positions[root]] = recipe, whole
        return tuple(number for part in parts_of(recipe, view, EVERYTHING) for number in part.numbers)

    def _chain(self, var: Var) -> Iterator[Var]:
        """A handle, and then what it is a view of, as far as the views are the same in every call."""
        yield var
        while (op := self._producers.get(var)) and is_handle_view(op) and _is_constant(op.args[1:]):
            yield (var := op.args[0])


def _is_constant(argument: Any) -> bool:
    if type(argument) is tuple:
        return all(map(_is_constant, argument))
    return not isinstance(argument, Var) and not is_symbolic(argument)
