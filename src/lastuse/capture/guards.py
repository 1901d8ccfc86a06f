"""Whether a capture holds for a call's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import torch

from lastuse.analysis.aliases import Aliases
from lastuse.capture.capture import Capture
from lastuse.capture.survey import is_ordinary
from lastuse.errors import UsageError
from lastuse.ir.checker import size_bindings
from lastuse.ir.sizes import Sizes, evaluate, holds
from lastuse.ir.types import SizeType
from lastuse.memory.overlap import overlapping
from lastuse.ops.table import TorchOperators
from lastuse.passes.appends import extended_inputs

FEW_ELEMENTS = 4096  # whose strides make no difference to memory, as in the last column of some tokens


class TensorKind(NamedTuple):
    """What never varies about a tensor argument within one capture."""

    dtype: torch.dtype
    device: torch.device
    rank: int
    requires_grad: bool


class ShapeAndStrides(NamedTuple):
    """What may vary about a tensor argument within one capture."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


Measure: TypeAlias = ShapeAndStrides | int  # an integer argument is its own


def kinds(leaves: Sequence[Any]) -> tuple[TensorKind | None, ...]:
    """Give the kind of each leaf of a call's arguments, which is None for an integer."""
    for leaf in leaves:
        if type(leaf) is not int and not is_ordinary(leaf):
            raise UsageError(
                "an argument is a sparse, nested, quantised or lazily conjugated tensor, or a tensor "
                "subclass; pass ordinary tensors"
            )
    return tuple(
        [
            None if type(leaf) is int else TensorKind(leaf.dtype, leaf.device, leaf.dim(), leaf.requires_grad)
            for leaf in leaves
        ]
    )


def measures(leaves: Sequence[Any]) -> tuple[Measure, ...]:
    """Give each leaf's shape and strides, or its value if it is an integer."""
    return tuple(
        [leaf if type(leaf) is int else ShapeAndStrides(leaf.shape, leaf.stride()) for leaf in leaves]
    )


class ArgumentGuard:
    """The check of a call's sizes, strides and integers against those that a capture holds for.

    A tensor whose sizes vary may have any strides, unless the program's meaning could rest on them. Where
    memory `is_bounded`, a large one must have those expected, or be such that a dense copy has and will do.
    """

    def __init__(self, capture: Capture, leaves: Sequence[Any], is_bounded: bool = False) -> None:
        block = capture.block
        aliases = Aliases(block, TorchOperators(measure=False))
        arguments = dict(zip(block.params, capture.passed, strict=False))
        self._types = {leaf: var.type for var, leaf in arguments.items()}
        self._bindings = {
            name: (arguments[var], dim) for name, (var, dim) in size_bindings(arguments).items()
        }
        self._conditions = list(capture.symbols.conditions)
        self.example = measures(leaves)
        self.written = [at for at, var in enumerate(block.params) if var in aliases.writers]
        self._names = [var.name for var in block.params]
        questions = capture.questions
        tensors = {var: leaf for var, leaf in arguments.items() if not isinstance(var.type, SizeType)}
        seen = [leaf for var, leaf in tensors.items() if questions.offsets or aliases.has_escaped(var)]
        self.offsets = {leaf: leaves[leaf].storage_offset() for leaf in seen}
        self.absent = [(capture.passed[at], name) for at, name in questions.attributes]
        sees_strides = seen or questions.strides or any("as_strided" in op.name for op in block.walk())
        # With other strides a view could be a copy, or a copy a view, and a write would tell them apart.
        copies = {op.result for op in block.ops if op.name == "aten.clone.default"}
        self._any_strides = not sees_strides and aliases.writers.keys().isdisjoint({*copies, *arguments})
        self._is_bounded = is_bounded
        extended = extended_inputs(block) if capture.donations and not sees_strides else {}
        self.extended = {arguments[var] for var in extended if var in arguments}  # these may have any strides
        self._returned = {arguments[var] for var in aliases.roots_of(block.returned) if var in arguments}

    def sizes(self, leaves: Sequence[Any], found: tuple[Measure, ...]) -> Sizes | None:
        """Find the value of each symbol, or None if the capture does not hold. `found` are the `measures`."""
        if any(leaves[leaf].storage_offset() != offset for leaf, offset in self.offsets.items()):
            return None
        if any(name in vars(leaves[leaf]) for leaf, name in self.absent):
            return None
        if not self._bindings and found == self.example:
            return {}
        sizes = {
            name: leaves[leaf] if dim is None else leaves[leaf].size(dim)
            for name, (leaf, dim) in self._bindings.items()
        }
        if any(sizes[name] < (dim is not None) for name, (_, dim) in self._bindings.items()):
            return None
        fits = all(self._fits(leaf, measure, sizes) for leaf, measure in enumerate(found))
        return sizes if fits and all(holds(condition, sizes) for condition in self._conditions) else None

    def _fits(self, leaf: int, measure: Any, sizes: Sizes) -> bool:
        type_: Any = self._types.get(leaf)
        if type_ is None or isinstance(type_, SizeType):
            return bool(measure == (self.example[leaf] if type_ is None else evaluate(type_.size, sizes)))
        shape, strides = measure
        if shape != type_.sizes_at(sizes):
            return False
        if leaf in self.extended:
            return True
        if self._any_strides and self._bindings:
            if not self._is_bounded or prod(shape) <= FEW_ELEMENTS:
                return True
            if type_.is_contiguous and leaf not in self._returned and _is_in_order(measure):
                return True
        pairs = zip(shape, strides, type_.strides, strict=True)
        return all(size == 1 or stride == evaluate(expected, sizes) for size, stride, expected in pairs)

    def check_overlap(self, inputs: Sequence[Any]) -> None:
        """Refuse inputs that share memory if the plan writes to one, since it takes them to be apart."""
        for at, other in overlapping(inputs, self.written).items():
            raise UsageError(
                f"the model changes {self._names[at]} in place, and {self._names[other]} shares its "
                "memory; pass a clone() of one of them"
            )


def _is_in_order(geometry: ShapeAndStrides) -> bool:
    """Whether it is a slice or an expansion of a contiguous tensor."""
    steps = [stride for size, stride in zip(*geometry, strict=True) if size > 1 and stride]
    return steps == sorted(steps, reverse=True)
