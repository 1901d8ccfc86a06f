"""Which sizes and integers a capture leaves variable, and which of those share a symbol.

Any choice here is safe, since guards check what the capture assumed. A poor one costs another capture.
Arguments are known by their paths, so what one kind of call shows (a prompt) serves another (a token).
"""

from __future__ import annotations

from collections import Counter, UserDict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from lastuse.capture.capture import Ties, Varying
from lastuse.capture.specs import leaf_paths
from lastuse.capture.trees import Flattened

_SHORT = 512  # tokens in a first prompt, below which a plan for its very length is not worth a capture
_ROUND = 16  # a length that is a multiple of this has probably been chosen
_LARGEST_MASK = 1 << 20  # in elements, of those that are looked at
_REMEMBERED = 4096  # arguments, and kinds of call


class Variation:
    """What one model's calls have shown so far about which of their sizes vary."""

    def __init__(self, dynamic: bool | None, is_training: bool) -> None:
        self._dynamic, self._is_training = dynamic, is_training
        self._first: dict[str, Any] = {}  # each argument's shape, or its value if an integer
        self._last: dict[str, Any] = {}  # the same, at its last capture
        self._varied: dict[str, frozenset[int]] = {}
        self._hinted: dict[str, frozenset[int]] = {}
        self._shapes: dict[Hashable, list[list[Any]]] = {}  # the leaves' in each capture of a kind of call

    def take_hints(self, other: Variation) -> None:
        """Expect the lengths to vary that have varied in other calls of the model, as in generation."""
        self._hinted = dict(other._varied)

    def expect(self, path: str, dims: Iterable[int] = ()) -> None:
        """Let these dimensions of an argument vary from the start, or the argument if it is an integer."""
        self._varied[path] = frozenset(dims)

    def observe(self, family: Hashable, arguments: Flattened) -> tuple[Varying, Ties]:
        """Decide which sizes vary, and which are tied, for a call that needs a capture.

        Sizes of 0 and 1 stay fixed, since code treats those apart.
        """
        if self._dynamic is False:
            return {}, []
        if len(self._first) + len(self._shapes) > _REMEMBERED:
            self._first, self._last, self._shapes = {}, {}, {}
        paths = dict(leaf_paths(arguments.spec))
        shapes = [leaf if type(leaf) is int else tuple(leaf.shape) for leaf in arguments.leaves]
        lengths = _padded_lengths(arguments) if self._is_training else _short_lengths(arguments)
        by_path = {paths[at]: shape for at, shape in enumerate(shapes)}
        self._learn(by_path, lengths | self._hinted_lengths(by_path))
        varying: dict[int, frozenset[int]] = {}
        for at, shape in enumerate(shapes):
            if (dims := self._varied.get(paths[at])) is None:
                continue
            if isinstance(shape, int):
                if shape >= 0:
                    varying[at] = frozenset()
            elif dims := frozenset(dim for dim in dims if dim < len(shape) and shape[dim] > 1):
                varying[at] = dims
        history = self._shapes.setdefault(family, [])
        history[:] = [*(other for other in history if other != shapes), shapes]
        return varying, _ties(arguments.leaves, varying, history)

    def _hinted_lengths(self, shapes: dict[str, Any]) -> set[int]:
        rows = {path: shape for path, shape in shapes.items() if type(shape) is tuple and len(shape) == 2}
        return {shape[1] for path, shape in rows.items() if 1 in self._hinted.get(path, ())}

    def _learn(self, shapes: dict[str, Any], lengths: set[int]) -> None:
        """A new argument is taken to vary where it has one of `lengths`, or a size that has varied.

        A first dimension is mostly a batch, so it is likened only to other first dimensions.
        """
        new = {path: shape for path, shape in shapes.items() if not _is_like(self._first.get(path), shape)}
        passed = {(False, length) for length in lengths}
        for path in shapes.keys() - new.keys():
            first, now = self._first[path], shapes[path]
            if type(now) is int:
                if now != first:
                    self._varied[path] = frozenset()
                continue
            self._add(path, (dim for dim, size in enumerate(now) if size != first[dim]))
            passed.update(
                (dim == 0, shape[dim])
                for shape in (first, self._last[path], now)
                for dim in self._varied[path]
                if dim < len(now)
            )
        self._last.update(shapes)
        for path, shape in new.items():
            self._first[path] = shape
            if type(shape) is not int:
                self._add(
                    path,
                    (dim for dim, size in enumerate(shape) if self._dynamic or (dim == 0, size) in passed),
                )

    def _add(self, path: str, dims: Iterable[int]) -> None:
        self._varied[path] = self._varied.get(path, frozenset()).union(dims)


def _short_lengths(arguments: Flattened) -> set[int]:
    """Those of the rows of integers, such as tokens, in a call that is handed an object, such as a cache."""
    if all(isinstance(node, dict | list | UserDict) for node in arguments.nodes):
        return set()
    rows = (leaf for leaf in arguments.leaves if type(leaf) is not int and leaf.dim() == 2)
    return {leaf.size(1) for leaf in rows if not leaf.is_floating_point() and 1 < leaf.size(1) < _SHORT}


def _padded_lengths(arguments: Flattened) -> set[int]:
    """Those of the masks that pad a batch to its longest row, which the next batch will hardly repeat."""
    found = set()
    for mask in arguments.leaves:
        if (
            type(mask) is int
            or mask.dim() != 2
            or mask.is_floating_point()
            or mask.is_complex()
            or mask.is_meta
        ):
            continue
        if mask.size(1) % _ROUND and mask.numel() <= _LARGEST_MASK and ((mask == 0) | (mask == 1)).all():
            is_full = (mask == 1).all(1)
            found.update([mask.size(1)] if is_full.any() and not is_full.all() else [])
    return found


def _is_like(first: Any, now: Any) -> bool:
    return type(first) is type(now) and (type(now) is int or len(first) == len(now))


def _ties(leaves: Sequence[Any], varying: Varying, history: list[list[Any]]) -> Ties:
    """First dimensions, and those of tensors of one shape, are tied for as long as they have been equal.

    A loop can then run over a batch and its mask together, and a cache has one length, not one a layer.
    Two lone floating-point tensors or integers may well be alike by chance: they must have changed together.
    """
    now = history[-1]
    alike = Counter(now[at] for at in varying)
    groups: dict[Hashable, list[tuple[int, int | None]]] = {}
    for at, dims in varying.items():
        is_likely = alike[now[at]] > 2 or (bool(dims) and not leaves[at].is_floating_point())
        places: list[int | None] = [*sorted(dims)] or [None]
        for dim in places:
            sizes = tuple(shapes[at] if dim is None else shapes[at][dim] for shapes in history)
            if is_likely or len(set(sizes)) > 1:
                groups.setdefault((dim, sizes, dim and now[at]), []).append((at, dim))
    return [group for group in groups.values() if len(group) > 1]
