"""A `range` over variable sizes, which depends on its number of items and not on the sizes themselves.

Python's own would fix `n` in `range(0, n, 4096)`, so that a loop over blocks needed a capture for each `n`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lastuse.capture.containers import Transparent


class _Steps(Sequence[Any]):
    """The items of one such range. What is not a walk over them is left to a real one, at fixed sizes."""

    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        self.start, self.stop, self.step = start, stop, step
        self._length = len(range(*map(_at_example, (start, stop, step))))
        # Each comparison becomes a condition of the capture.
        sign = 1 if step > 0 else -1
        distance, stride = sign * (stop - start), sign * step
        bool(stride > 0), bool(distance <= self._length * stride)
        if self._length:
            bool(distance > (self._length - 1) * stride)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter([self.start + index * self.step for index in range(self._length)])

    def __getitem__(self, index: Any) -> Any:
        return self._fixed()[index] if isinstance(index, slice) else list(self)[index]

    def __eq__(self, other: object) -> bool:
        return self._fixed() == other

    def __hash__(self) -> int:
        return hash(self._fixed())

    def __repr__(self) -> str:
        return repr(self._fixed())

    def _fixed(self) -> range:
        return range(self.start, self.stop, self.step)


class _TypeOfRange(Transparent, type):
    """The metaclass that makes `SymbolicRange` act as `range` does."""

    def __call__(cls, *args: Any) -> Any:
        values = list(map(_at_example, args))
        is_variable = any(type(arg) is torch.SymInt for arg in args)
        # With a step of 1 the number of items is as good as the size.
        if (
            is_variable
            and len(args) == 3
            and all(type(item) is int for item in values)
            and abs(values[2]) > 1
        ):
            return _Steps(*args)
        return range(*args)

    def __instancecheck__(cls, item: object) -> bool:
        return isinstance(item, range | _Steps)

    def __subclasscheck__(cls, other: type) -> bool:
        return other in (range, _Steps)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is range

    def __hash__(cls) -> int:
        return hash(range)


class SymbolicRange(metaclass=_TypeOfRange):
    """What the model's code finds under the name `range` while sizes are variable."""


def _at_example(number: Any) -> Any:
    """None for a number that depends on data."""
    return number.node.hint if type(number) is torch.SymInt else number
