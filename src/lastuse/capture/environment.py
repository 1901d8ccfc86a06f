"""Torch's environment of symbolic sizes, made quick for a model whose layers repeat.

Autograd and the kernels' checks ask the same few questions about sizes in every layer, and sympy takes
tens of microseconds for each. Here a size remembers its answers. An answer stays true, since the
environment keeps the condition that it rested on.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

_REMEMBERED = """
    add sub mul mod floordiv int_floordiv sym_min sym_max neg eq ne lt le gt ge sym_and sym_or and_ or_
    sym_not wrap_int wrap_bool is_int is_bool is_float is_nested_int is_constant is_symbolic has_hint
    maybe_as_int bool_ guard_bool guard_or_false guard_or_true guard_size_oblivious expect_true
    statically_known_true""".split()


class Environment(ShapeEnv):
    """The symbolic sizes of one run. `on_unknown` is told when code asks for a value that depends on data."""

    on_unknown: Callable[[Exception], None] | None = None

    def __init__(self) -> None:
        super().__init__(duck_shape=False, specialize_zero_one=False)
        self._nodes: dict[Hashable, SymNode] = {}

    def create_symintnode(self, *args: Any, **kwargs: Any) -> Any:
        """Make a symbolic size that remembers its answers."""
        size = super().create_symintnode(*args, **kwargs)
        self.remembering(getattr(size, "node", None))
        return size

    def remembering(self, item: Any) -> Any:
        """Give the one shared node for a size, and any other item as it is.

        A size that depends on data gets none, since more may yet be learnt of it.
        """
        if type(item) is not SymNode or not item.has_hint():
            return item
        item.__class__ = _RememberingNode
        return self._nodes.setdefault((item.pytype, item.expr, item.constant), item)

    def forget(self) -> None:
        """Drop all remembered answers once the run is over.

        The nodes refer to each other, and would otherwise wait for the collector.
        """
        while self._nodes:
            node = self._nodes.popitem()[1]
            node.__class__ = SymNode
            for name in vars(node).keys() & set(_REMEMBERED):
                delattr(node, name)
        self.on_unknown = None

    def suppress_guards(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Suppress nothing, since an answer that is remembered needs its condition."""
        return nullcontext()

    def _get_user_frame(self) -> None:
        """Torch's own would import its exporter and networkx, to name a line in logs that nobody reads."""

    def _make_data_dependent_error(self, *args: Any, **kwargs: Any) -> Any:
        error = super()._make_data_dependent_error(*args, **kwargs)
        if self.on_unknown:
            self.on_unknown(error)
        return error


class _Remembered:
    """A method of `SymNode` that gets a cache for each node, so that a repeated call runs no Python."""

    def __init__(self, name: str) -> None:
        self._name, self._method = name, getattr(SymNode, name)

    def __get__(self, node: Any, owner: type) -> Callable[..., Any]:
        cached = vars(node)[self._name] = cache(
            lambda *args: node.shape_env.remembering(self._method(node, *args))
        )
        return cached


_RememberingNode = type(
    "SymNode", (SymNode,), {name: _Remembered(name) for name in _REMEMBERED if hasattr(SymNode, name)}
)
