"""From holders and cycles to findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from lastuse.diagnose.report import Finding, counted
from lastuse.diagnose.retained.births import Birth, Births
from lastuse.diagnose.retained.cycles import Cycle
from lastuse.diagnose.retained.holders import Retainer
from lastuse.support.units import format_bytes
from lastuse.support.user_code import UNKNOWN_LINE

NATIVE = "<native code>"
_SMALL_VIEW = 1 / 2  # of its storage, at most


def cycle_finding(cycle: Cycle, kept: list[Birth], collected: bool) -> Finding:
    """Make the finding for one garbage cycle."""
    fate = "Garbage in a cycle through autograd's C++ nodes, which the collector cannot free."
    if collected:
        fate = "Garbage that reference counting cannot free, so it waits for the collector."
    size, source = sum(birth.bytes for birth in kept), _source(kept)
    detail = f"{fate} It keeps {counted(len(kept), 'tensor')}, the nearest at `{cycle.keeps}`."
    return Finding("cycle", cycle.name, size, source, 1, detail, f"{cycle.cut} (docs/leaks.md#cycle).")


def merged(findings: Iterable[Finding]) -> Iterable[Finding]:
    """Merge the findings for all cycles of one shape from one line."""
    totals: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first = totals.get(key := (finding.name, finding.source))
        totals[key] = (
            replace(first, bytes=first.bytes + finding.bytes, count=first.count + 1) if first else finding
        )
    return totals.values()


def native_holders(keys: Iterable[int], births: Births) -> list[Retainer]:
    """Make up a holder, one for each line, for storages that nothing in Python keeps."""
    by_source: dict[str, list[int]] = {}
    for key in keys:
        if key in births.alive:
            by_source.setdefault(births.alive[key].source, []).append(key)
    return [Retainer(NATIVE, False, group, group) for group in by_source.values()]


def held_findings(holders: list[Retainer], births: Births) -> Iterator[tuple[Finding, list[Birth]]]:
    """Make the findings for storages that are still held.

    Each storage is charged once: to the holder that keeps the most, or to the nearer of two equals.
    """
    if births.steps:
        holders = [holder for holder in holders if births.are_growing(births_of(holder.keys, births))]
    charged: set[int] = set()
    for holder in sorted(holders, key=lambda holder: -sum(map(births.size_of, holder.keys))):
        keys = [key for key in holder.keys if key not in charged and key in births.alive]
        charged.update(keys)
        if keys and (not births.steps or births.are_growing(births_of(keys, births))):
            yield _held_finding(holder, keys, births), births_of(keys, births)


def births_of(keys: Iterable[int], births: Births) -> list[Birth]:
    """Look up the records of those storages that the block made."""
    return [birth for key in keys if (birth := births.alive.get(key)) is not None]


def _held_finding(holder: Retainer, keys: list[int], births: Births) -> Finding:
    direct = set(holder.direct).intersection(keys)
    size = sum(map(births.size_of, keys))
    in_graph = size - sum(map(births.size_of, direct))
    detail = "This chain of references keeps it alive."
    if holder.name == NATIVE:
        detail = "No Python name leads to it: an extension, a hook on a node or a C++ Function keeps it."
    pinned = [
        key
        for key in direct & holder.viewed.keys()
        if holder.viewed[key] <= _SMALL_VIEW * births.size_of(key)
    ]
    if pinned:
        shown, whole = sum(holder.viewed[key] for key in pinned), sum(map(births.size_of, pinned))
        detail += f" A view of only {format_bytes(shown)} pins all {format_bytes(whole)} of its base."
    if in_graph:
        detail += f" {format_bytes(in_graph)} of it is in the autograd graph behind the tensor."
    if births.steps:
        detail += f" It has grown over {counted(births.steps, 'step')}."
    fix = f"{_remedy(holder, bool(in_graph), bool(pinned))} (docs/leaks.md#held)."
    return Finding("held", holder.name, size, _source(births_of(keys, births)), len(direct) or 1, detail, fix)


def _remedy(holder: Retainer, has_graph: bool, is_small_view: bool) -> str:
    if "lru_cache" in holder.name:
        return "the cache keeps every argument and result, `self` too; cache on the instance, or clear it"
    if "tb_frame" in holder.name:
        return "a traceback keeps its frames' variables; store `str(error)` or `error.with_traceback(None)`"
    if is_small_view:
        copy = ".detach().clone()" if has_graph else ".clone()"
        return f"keep `{copy}` of the view, which has only its own elements; `.detach()` keeps the base"
    if has_graph:
        return "keep `.detach()` or `.item()` of it, or compute it under torch.no_grad()"
    if holder.is_variable:
        return f"`del {holder.name}` after its last use, or move the code into a function"
    return "drop the reference after its last use, or keep only the part that is needed"


def _source(births: list[Birth]) -> str:
    """The line of the nearest storage whose line is known."""
    return next((birth.source for birth in births if birth.source != UNKNOWN_LINE), UNKNOWN_LINE)
