"""The values of small tensors that a model writes out, as in `torch.tensor(2.0)`, and of their results.

Python code may read these, since they are the same in every call.
"""

from __future__ import annotations

from typing import Any

import torch

from lastuse.capture.stand_ins import StandIn
from lastuse.capture.symbols import SYMBOLIC
from lastuse.internals import OpOverload, no_modes, pytree, schema_of
from lastuse.ir.nodes import Var

_MOST_ELEMENTS = 256
UNKNOWN = object()


class Literals:
    """The known values, by the variables' roots and then by the variables."""

    def __init__(self) -> None:
        self._values: dict[Var, dict[Var, torch.Tensor]] = {}

    def note(self, results: Any, values: Any) -> None:
        """Remember the values of these stand-ins, where they are small and on the CPU."""
        for result, value in zip(pytree.tree_leaves(results), pytree.tree_leaves(values), strict=True):
            if isinstance(result, StandIn) and value.numel() <= _MOST_ELEMENTS and value.is_cpu:
                self._values.setdefault(result.root, {})[result.variable] = value

    def forget(self, root: Var | None = None) -> None:
        """Forget the values in the storage `root`, or else all, since they are written to."""
        if root is None:
            self._values.clear()
        else:
            self._values.pop(root, None)

    def covers(self, op: OpOverload, operands: list[StandIn]) -> bool:
        """Whether a call on these operands gives the same every time."""
        return (
            bool(self._values and operands)
            and all(item.variable in self._values.get(item.root, ()) for item in operands)
            and op.namespace == "aten"
            and not schema_of(op).is_mutable
            and torch.Tag.nondeterministic_seeded not in op.tags
            and "empty" not in op.__name__
        )

    def evaluate(self, op: OpOverload, args: Any, kwargs: dict[str, Any], results: Any = None) -> Any:
        """Compute a call that is covered. It is `UNKNOWN` if the `results` are large or on another device."""
        leaves = pytree.tree_leaves((args, kwargs, results))
        tensors = [item.form.type for item in leaves if isinstance(item, StandIn)]
        if any(isinstance(item, SYMBOLIC) for item in leaves) or not all(
            item.is_static and item.numel <= _MOST_ELEMENTS and item.device == "cpu" for item in tensors
        ):
            return UNKNOWN
        args, kwargs = pytree.tree_map_only(
            StandIn, lambda item: self._values[item.root][item.variable], (args, kwargs)
        )
        with no_modes():
            return op(*args, **kwargs)
