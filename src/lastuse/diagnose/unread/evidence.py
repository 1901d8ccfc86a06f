"""Totals of what an audit saw, as plain data that several audits or processes can add up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import NamedTuple

from lastuse.diagnose.report import Finding


class Use(IntEnum):
    """How much of a tensor was used: nothing, its shape, or its data."""

    NONE = 0
    SHAPE = 1
    DATA = 2


class Owner(Enum):
    """The kind of code that keeps a tensor."""

    TORCH = "a backward node of PyTorch's"
    FUNCTION = "a custom autograd Function"
    OPERATOR = "a custom operator"


class Fault(Enum):
    """The reason why a kept tensor is a finding."""

    UNREAD = "unread"
    NO_BACKWARD = "no_backward"
    FALSE_DECLARATION = "false_declaration"


class Site(NamedTuple):
    """One input of one operator at one line. A read at any site clears all the sites of its `scope`."""

    name: str
    source: str
    owner: Owner
    scope: str


@dataclass
class FaultTotals:
    """The totals for one fault at one site."""

    count: int = 0
    bytes: int = 0
    use: Use = Use.NONE
    also_held: bool = False

    def absorb(self, other: FaultTotals, join_bytes: Callable[[int, int], int]) -> None:
        """Add other totals to these. `join_bytes` says how their bytes combine."""
        self.count += other.count
        self.bytes = join_bytes(self.bytes, other.bytes)
        self.use = max(self.use, other.use)
        self.also_held |= other.also_held


@dataclass
class Evidence:
    """All that an audit saw: faults by site, the scopes that were read, and what was hidden from it."""

    tallies: dict[tuple[Site, Fault], FaultTotals] = field(default_factory=dict)
    read_scopes: set[str] = field(default_factory=set)
    unseen: Counter[str] = field(default_factory=Counter)

    def tally(self, site: Site, fault: Fault) -> FaultTotals:
        """The totals for a fault at a site, which start at zero."""
        return self.tallies.setdefault((site, fault), FaultTotals())

    def merge(self, other: Evidence, skip: Callable[[str], bool] = lambda name: False) -> None:
        """Add another run's evidence, less the tallies whose names are to be skipped."""
        for (site, fault), tally in other.tallies.items():
            if not skip(site.name):
                self.tally(site, fault).absorb(tally, max)
        self.read_scopes |= other.read_scopes
        self.unseen += other.unseen

    def findings(self) -> Iterator[Finding]:
        """Make a finding for each line and fault, unless something in its scope was read."""
        by_line = Evidence()
        for (site, fault), tally in self.tallies.items():
            if fault is not Fault.UNREAD or site.scope not in self.read_scopes:
                by_line.tally(site._replace(scope=""), fault).absorb(tally, int.__add__)
        return (_finding(site, fault, tally) for (site, fault), tally in by_line.tallies.items())


_TEXTS = {
    (Owner.TORCH, "shape_only"): (
        "PyTorch saves this tensor for backward, which read none of its data: it takes only the shape, or "
        "the gradient that needs the data was not asked for.",
        "the operator is PyTorch's own. lastuse.train_step frees the tensor early; in eager code, use an "
        "autograd.Function that saves only the shape",
    ),
    (Owner.FUNCTION, "unused"): (
        "The Function saves this tensor, and no backward call that was observed used it.",
        "stop saving it",
    ),
    (Owner.FUNCTION, "shape_only"): (
        "The Function saves this tensor, and the backward calls that were observed took only its shape, "
        "dtype or device.",
        "save those instead, as in `ctx.shape = x.shape`",
    ),
    (Owner.OPERATOR, "unused"): (
        "The operator takes this input, and no call that was observed used it.",
        "remove it from the operator, or declare it with lastuse.register_op(op, shape_only=...)",
    ),
    (Owner.OPERATOR, "shape_only"): (
        "The calls that were observed took only the shape, dtype or device of this input.",
        "pass those instead, or declare it with lastuse.register_op(op, shape_only=...)",
    ),
    (Owner.OPERATOR, "false_declaration"): (
        "This input is declared shape-only, but the operator read its data. A planned run would give it "
        "uninitialised memory, and so a wrong result.",
        "take it out of shape_only in lastuse.register_op",
    ),
}
_NO_BACKWARD = (
    "This tensor was saved for a backward pass that did not run inside the block.",
    "if no gradient is wanted, compute it under torch.no_grad() or from detached inputs",
)


def _finding(site: Site, fault: Fault, tally: FaultTotals) -> Finding:
    unread_kind = "unused" if tally.use is Use.NONE else "shape_only"
    kind = unread_kind if fault is Fault.UNREAD else fault.value
    detail, fix = _NO_BACKWARD if fault is Fault.NO_BACKWARD else _TEXTS[site.owner, kind]
    if fault is not Fault.FALSE_DECLARATION:
        detail += _about_bytes(tally)
        fix += ", or allow it"
    fixable = fault is not Fault.UNREAD or site.owner is not Owner.TORCH
    fix += f" (docs/audit.md#{kind})."
    return Finding(kind, site.name, tally.bytes, site.source, tally.count, detail, fix, fixable)


def _about_bytes(tally: FaultTotals) -> str:
    if not tally.bytes:
        return " Dropping it alone frees nothing: it is a weight, or something else needs or holds it."
    return " A variable or another object held it too, and must let go as well." if tally.also_held else ""
