"""Put values in the place of size symbols, throughout a block.

Torch may find out that a size equals another, or a number, only after operations have been recorded with it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from lastuse.ir.nodes import Argument, Block, Op, Var
from lastuse.ir.sizes import Size, is_symbolic, normal
from lastuse.ir.types import SizeType, TensorType, Type


class Substitution:
    """The rewriter that puts `values` in the place of symbols. `renamed` has each variable's new one."""

    def __init__(self, values: Mapping[Size, Size]) -> None:
        self._values = values
        self._type = cache(self._substituted_type)
        self.renamed: dict[Var, Var] = {}

    def block(self, block: Block) -> Block:
        """Rewrite a block, and the blocks inside it."""
        return Block(
            self._argument(block.params), tuple(map(self._op, block.ops)), self._argument(block.results)
        )

    def _op(self, op: Op) -> Op:
        kwargs = {key: self._argument(value) for key, value in op.kwargs.items()}
        blocks = tuple(map(self.block, op.blocks))
        return Op(
            op.name, self._argument(op.args), kwargs, self._argument(op.results), op.source, blocks, op.unpack
        )

    def _argument(self, item: Argument) -> Argument:
        if type(item) is Var:
            if item not in self.renamed:
                self.renamed[item] = item.with_type(self._type(item.type))
            return self.renamed[item]
        if type(item) is tuple:
            return tuple([self._argument(part) for part in item])
        return normal(item.xreplace(self._values)) if is_symbolic(item) else item

    def _substituted_type(self, type_: Type) -> Type:
        if isinstance(type_, TensorType):
            return replace(type_, shape=self._argument(type_.shape), strides=self._argument(type_.strides))
        return SizeType(self._argument(type_.size)) if isinstance(type_, SizeType) else type_
