"""The implementation of the `Operators` protocol for torch, which caches its answers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lastuse.devices.table import device_named
from lastuse.ir.devices import HOST_SPACE, bounded_spaces, space_of, working_device
from lastuse.ir.fetching import DiskRates
from lastuse.ir.kinds import Kind, kind_of
from lastuse.ir.nodes import Block, Op, Source, Var
from lastuse.ir.operators import Axis, Facts, Footprint
from lastuse.ir.sizes import Sizes
from lastuse.ir.types import TensorType, Type
from lastuse.ops import cost, facts, fetching, overwrite, resize, rules
from lastuse.ops.footprints import SizedCall
from lastuse.ops.hidden import hidden_scratch
from lastuse.ops.scratch import multiplies, scratch

_MOST_SIZES = 128  # for which answers are remembered


@dataclass
class _AtSizes:
    """The answers that hold for one value of each size."""

    held_bytes: dict[Type, int] = field(default_factory=dict)
    seconds: dict[Kind, float] = field(default_factory=dict)
    scratch: dict[Kind, int] = field(default_factory=dict)
    # Each footprint comes with the scratch that it has beyond the model's.
    footprints: dict[Hashable, tuple[Footprint, float]] = field(default_factory=dict)


class TorchOperators:
    """The `Operators` of torch's kernels.

    Serves one planning. Without `measure` it runs no kernel. `trained` are the inputs that require a
    gradient, which some kernels look at to choose their method. Answers are remembered by the kind of call,
    so a repeated layer costs little.
    """

    device = staticmethod(device_named)
    shape_only = staticmethod(facts.shape_only)
    resize = staticmethod(resize.resize)
    lacks_rule = staticmethod(rules.lacks_rule)
    plain_form = staticmethod(overwrite.plain_form)
    overwrite = staticmethod(overwrite.overwrite)

    def __init__(
        self, measure: bool = True, trained: frozenset[Var] = frozenset(), disk: DiskRates | None = None
    ) -> None:
        self._measure, self._disk = measure, disk or DiskRates()
        self._bounded = frozenset({HOST_SPACE})
        self._budget: int | None = None
        self._trained = trained
        self._threads = torch.get_num_threads()
        self._axes: dict[Kind, Sequence[Axis]] = {}
        self._overwritable: dict[Kind, list[int]] = {}  # positions among the operands
        self._repeats_itself: set[Kind] = set()
        self._at_sizes: defaultdict[Hashable, _AtSizes] = defaultdict(_AtSizes)
        self._last: tuple[Sizes, _AtSizes] = {}, self._at_sizes[()]
        # Scratch that probing found beyond the model's, as a share of the call's largest tensor.
        self._surprises: dict[str, dict[Source, float]] = {}  # by the operator and its line
        self._multiplying: set[str] = set()  # the further operators in which probing found the workspace
        self._learns_repeatably = False
        self.corrections = 0

    def forget(self, repeatably: bool = False) -> None:
        self._surprises.clear()
        self._multiplying.clear()
        self._learns_repeatably = repeatably
        self._forget_answers()

    def bound(self, block: Block, budget: int | None = None) -> None:
        self._budget = budget
        self._bounded = bounded_spaces(block.walk())
        self._forget_answers()

    def _forget_answers(self) -> None:
        self._at_sizes.clear()
        self._last = {}, self._at_sizes[()]

    def _at(self, sizes: Sizes) -> _AtSizes:
        """Nobody changes sizes that have been asked about, so the last are known by their identity."""
        if sizes is not self._last[0]:
            if len(self._at_sizes) > _MOST_SIZES:
                self._at_sizes.clear()
            self._last = sizes, self._at_sizes[tuple(sizes.items())]
        return self._last[1]

    def held_bytes(self, var: Var, sizes: Sizes) -> int:
        known, type_ = self._at(sizes).held_bytes, var.type
        if (found := known.get(type_)) is None:
            found = 0
            if isinstance(type_, TensorType) and space_of(type_.device) in self._bounded:
                found = device_named(type_.device).block_bytes(type_.bytes_at(sizes))
            known[type_] = found
        return found

    def facts(self, op: Op) -> Facts:
        found: Facts | None = op.facts
        if found is None:
            found = facts.facts(op)
            if op.name.startswith(("aten.", "lastuse.")):  # `register_op` can change those of any other
                op.facts = found
        return found

    def axes(self, op: Op) -> Sequence[Axis]:
        if not op.is_kernel:
            return ()
        if (found := self._axes.get(kind := kind_of(op))) is None:
            known = self.facts(op)
            is_tileable = known.is_pure or known.accumulates or op.name == "lastuse.draw_bits"
            found = self._axes[kind] = rules.axes(op) if is_tileable and not known.escapes else ()
        return found

    def overwritable(self, op: Op) -> Sequence[Var]:
        if (places := self._overwritable.get(kind := kind_of(op))) is None:
            places = self._overwritable[kind] = list(map(op.operands.index, overwrite.overwritable(op)))
        return [op.operands[place] for place in places] if places else ()

    def repeatable(self, op: Op) -> Op | None:
        if (kind := kind_of(op)) in self._repeats_itself:
            return op
        if (again := facts.repeatable(op)) is op:
            self._repeats_itself.add(kind)
        return again

    def seconds(self, op: Op, sizes: Sizes) -> float:
        known = self._at(sizes).seconds
        if (found := known.get(kind := kind_of(op))) is None:
            cached = cost.seconds(op, sizes, self.facts(op).is_view, self._threads)
            found = known[kind] = fetching.seconds_with_disk(op, sizes, cached, self._disk)
        return found

    def scratch(self, op: Op, sizes: Sizes) -> int:
        known = self._at(sizes).scratch
        if (total := known.get(kind := kind_of(op))) is None:
            total = known[kind] = self._modelled_scratch(op, sizes)
        if op.name in self._surprises and (share := self._surprises[op.name].get(op.source)):
            total += device_named(working_device(op)).block_bytes(int(share * _scale(op, sizes)))
        return total

    def _modelled_scratch(self, op: Op, sizes: Sizes) -> int:
        space = working_device(op)
        if space not in self._bounded:
            return 0
        total = scratch(op, sizes, self._threads)
        if space == HOST_SPACE:
            total += hidden_scratch(op, sizes, self._threads)
        device = device_named(space)
        total = total and device.block_bytes(total)
        if space != HOST_SPACE and self._multiplies(op):
            total += device.block_bytes(device.workspace_bytes)
        return total

    def _multiplies(self, op: Op) -> bool:
        return multiplies(op) or op.name in self._multiplying

    def footprint(self, op: Op, operands: Sequence[Any], sizes: Sizes) -> Footprint:
        values = tuple(
            replace(value, requires_grad=True) if var in self._trained and value else value
            for var, value in zip(op.operands, operands, strict=True)
        )
        known, key = self._at(sizes).footprints, (kind_of(op), values)
        found, surprise = known.get(key) or known.setdefault(key, self._measured(op, values, sizes))
        if surprise and surprise > self._surprises.get(op.name, {}).get(op.source, 0) + 0.1:
            self._surprises.setdefault(op.name, {})[op.source] = surprise
            self.corrections += 1
        return found

    def _measured(self, op: Op, operands: Sequence[Any], sizes: Sizes) -> tuple[Footprint, float]:
        """Also gives the scratch beyond the model's, as a share of the call's largest tensor."""
        call = SizedCall(op, self.facts(op), sizes, self._threads)
        if not self._measure:
            return call.estimated(), 0
        values = dict(zip(op.operands, operands, strict=True))
        found = call.measured(values, self._budget)
        lesson = call.measured(values, 0, repeatable=True) if self._learns_repeatably else found
        extra = call.scratch_in(lesson)
        if extra.has_workspace and not self._multiplies(op):
            self._multiplying.add(op.name)
            self.corrections += 1
            for answers in self._at_sizes.values():
                answers.scratch.clear()
        space = working_device(op)
        surprise = extra.growing_bytes - device_named(space).block_bytes(scratch(op, sizes, self._threads))
        return found, surprise / _scale(op, sizes) if surprise > 4096 and space in self._bounded else 0


def _scale(op: Op, sizes: Sizes) -> int:
    types = [var.type for var in (*op.operands[:1], *op.results)]
    return max([1, *(item.bytes_at(sizes) for item in types if isinstance(item, TensorType))])
