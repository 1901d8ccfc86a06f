"""The answers that planning needs about torch's operators, behind the one protocol."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from lastuse.devices.table import device_named
from lastuse.ir.devices import HOST_SPACE, bounded_spaces, space_of, working_device
from lastuse.ir.nodes import Block, Op, Source, Var, map_variables
from lastuse.ir.operators import Axis, Facts, Footprint
from lastuse.ir.sizes import Sizes
from lastuse.ir.types import TensorType
from lastuse.ops import cost, facts, overwrite, resize, rules
from lastuse.ops.footprints import Scratch, SizedCall
from lastuse.ops.hidden import hidden_scratch
from lastuse.ops.scratch import multiplies, scratch


class TorchOperators:
    """The `Operators` of torch's kernels.

    Serves one planning. Without `measure` it runs no kernel. `trained` are the inputs that require a
    gradient, which some kernels look at to choose their method.
    """

    device = staticmethod(device_named)
    shape_only = staticmethod(facts.shape_only)
    repeatable = staticmethod(facts.repeatable)
    resize = staticmethod(resize.resize)
    lacks_rule = staticmethod(rules.lacks_rule)
    overwritable = staticmethod(overwrite.overwritable)
    plain_form = staticmethod(overwrite.plain_form)
    overwrite = staticmethod(overwrite.overwrite)

    def __init__(self, measure: bool = True, trained: frozenset[Var] = frozenset()) -> None:
        self._measure = measure
        self._bounded = frozenset({HOST_SPACE})
        self._budget: int | None = None
        self._trained = trained
        self._threads = torch.get_num_threads()
        self._facts: WeakKeyDictionary[Op, Facts] = WeakKeyDictionary()
        self._axes: WeakKeyDictionary[Op, Sequence[Axis]] = WeakKeyDictionary()
        self._kinds: dict[Hashable, Sequence[Axis]] = {}
        # Scratch that probing found beyond the model's, as a share of the call's largest tensor.
        self._surprises: dict[tuple[str, Source], float] = {}
        self._multiplying: set[str] = set()  # the further operators in which probing found the workspace
        self._learns_repeatably = False
        self.corrections = 0

    def forget(self, repeatably: bool = False) -> None:
        self._surprises.clear()
        self._multiplying.clear()
        self._learns_repeatably = repeatably

    def bound(self, block: Block, budget: int | None = None) -> None:
        self._budget = budget
        self._bounded = bounded_spaces(block.walk())

    def held_bytes(self, var: Var, sizes: Sizes) -> int:
        type_ = var.type
        if not isinstance(type_, TensorType) or space_of(type_.device) not in self._bounded:
            return 0
        return device_named(type_.device).block_bytes(type_.bytes_at(sizes))

    def facts(self, op: Op) -> Facts:
        found = self._facts.get(op)
        if found is None:
            found = self._facts[op] = facts.facts(op)
        return found

    def axes(self, op: Op) -> Sequence[Axis]:
        found = self._axes.get(op) if op.is_kernel else ()
        if found is None:
            known = self.facts(op)
            tileable = (
                known.is_pure or known.accumulates or op.name == "lastuse.draw_bits"
            ) and not known.pins
            found = self._axes[op] = self._axes_of_kind(op) if tileable else ()
        return found

    def _axes_of_kind(self, op: Op) -> Sequence[Axis]:
        """A rule sees only types and constants, so equal layers and their copies share one answer."""
        arguments = map_variables((op.args, *op.kwargs.items()), lambda var: var.type)
        kind = (op.name, arguments, *[var.type for var in op.results])
        if (found := self._kinds.get(kind)) is None:
            found = self._kinds[kind] = rules.axes(op)
        return found

    def seconds(self, op: Op, sizes: Sizes) -> float:
        return cost.seconds(op, sizes, self.facts(op).is_view)

    def scratch(self, op: Op, sizes: Sizes) -> int:
        space = working_device(op)
        if space not in self._bounded:
            return 0
        total = scratch(op, sizes, self._threads)
        if space == HOST_SPACE:
            total += hidden_scratch(op, sizes, self._threads)
        if self._surprises and (share := self._surprises.get((op.name, op.source))):
            total += int(share * _scale(op, sizes))
        device = device_named(space)
        total = total and device.block_bytes(total)
        if space != HOST_SPACE and self._multiplies(op):
            total += device.block_bytes(device.workspace_bytes)
        return total

    def _multiplies(self, op: Op) -> bool:
        return multiplies(op) or op.name in self._multiplying

    def footprint(self, op: Op, operands: Sequence[Any], sizes: Sizes) -> Footprint:
        call = SizedCall(op, self.facts(op), sizes, self._threads)
        if not self._measure:
            return call.estimated()
        values = {
            var: replace(value, requires_grad=True) if var in self._trained and value else value
            for var, value in zip(op.operands, operands, strict=True)
        }
        found = call.measured(values, self._budget)
        lesson = call.measured(values, 0, repeatable=True) if self._learns_repeatably else found
        self._learn(op, call.scratch_in(lesson), sizes)
        return found

    def _learn(self, op: Op, found: Scratch, sizes: Sizes) -> None:
        if found.has_workspace and not self._multiplies(op):
            self._multiplying.add(op.name)
            self.corrections += 1
        modelled = device_named(working_device(op)).block_bytes(scratch(op, sizes, self._threads))
        surprise, key = found.growing_bytes - modelled, (op.name, op.source)
        share = surprise / _scale(op, sizes)
        if surprise > 4096 and share > self._surprises.get(key, 0) + 0.1:
            self._surprises[key] = share
            self.corrections += 1


def _scale(op: Op, sizes: Sizes) -> int:
    types = [var.type for var in (*op.operands[:1], *op.results)]
    return max([1, *(item.bytes_at(sizes) for item in types if isinstance(item, TensorType))])
