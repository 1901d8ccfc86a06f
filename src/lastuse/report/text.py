"""A plan as a page of text."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lastuse.report.summary import summary
from lastuse.support.units import format_bytes

if TYPE_CHECKING:
    from lastuse.plan.plan import Plan

_SHOWN = 8


def plan_text(plan: Plan) -> str:
    """Format a plan as `str(plan)` shows it."""
    facts = summary(plan)
    sections = (_headline, _process, _reads, _loops, _alive, _outside, _remarks)
    return "\n\n".join(text for section in sections if (text := "\n".join(section(facts))))


def _headline(facts: dict[str, Any]) -> Iterator[str]:
    budget = f", budget {format_bytes(facts['budget'])}" if isinstance(facts["budget"], int) else ""
    peak, eager, arena, bound = (
        format_bytes(facts[f"{name}_bytes"]) for name in ("peak", "eager", "arena", "lower_bound")
    )
    yield f"Peak      {peak} (eager: about {eager}{budget})"
    if facts["no_arena"]:
        yield f"Arena     none: {facts['no_arena']}"
    else:
        yield f"Arena     {arena} (lower bound {bound})"
        sharing = f"{facts['buffers_sharing']} of them share memory"
        yield f"Buffers   {facts['buffers']}, of {format_bytes(facts['buffer_bytes'])} in all; {sharing}"
    yield f"Resident  {format_bytes(facts['resident_bytes'])}"
    yield (
        f"Program   {facts['operations']} operations, {facts['in_place']} in place, {facts['recomputed']} "
        f"recomputed; modelled time {facts['modelled_slowdown']:.2f}x that without tiles or recomputation"
    )


def _process(facts: dict[str, Any]) -> Iterator[str]:
    if (process := facts["process"]) is None:
        return
    limit = f" (limit {format_bytes(process['limit_bytes'])})" if process["limit_bytes"] else ""
    yield f"Process   {format_bytes(process['memory_bytes'])}{limit}"
    yield from (f"  {format_bytes(size):>10}  {kind}" for kind, size in process["breakdown"].items() if size)
    if process["stored_bytes"] or process["spilled_bytes"]:
        stored, fetched, spilled = (
            format_bytes(process[f"{name}_bytes"]) for name in ("stored", "fetched", "spilled")
        )
        yield f"Stores    {stored} of weights in files; a call fetches {fetched} and puts away {spilled}"
        if rate := process["disk_rate"]:
            seconds = (process["fetched_bytes"] + process["spilled_bytes"]) / rate
            speed = f"{format_bytes(int(rate))} a second"
            yield f"          past the page cache, which takes about {seconds:.2f} s at {speed}"


def _reads(facts: dict[str, Any]) -> Iterator[str]:
    """Yield the lines on fetched weights. Those that differ only in their layer's number are shown once."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for read in facts["process"]["reads"] if facts["process"] else ():
        if not read["pinned"]:
            groups.setdefault(_any_layer(read["name"]), []).append(read)
    if groups:
        yield "Fetched, in the order of first use"
    for pattern, reads in list(groups.items())[: 2 * _SHOWN]:
        name = pattern if len({read["name"] for read in reads}) > 1 else reads[0]["name"]
        part = ", only the rows or experts that are used" if all(read["sparse"] for read in reads) else ""
        size = format_bytes(sum(read["bytes"] for read in reads))
        yield f"  {size:>10}  {name}  {_short(reads[0]['source'])}{part}"
    if len(groups) > 2 * _SHOWN:
        yield f"  and {len(groups) - 2 * _SHOWN} more kinds of weight"


def _any_layer(path: str) -> str:
    return re.sub(r"\b\d+\b", "*", path)


def _loops(facts: dict[str, Any]) -> Iterator[str]:
    """Yield the lines on loops. Those that differ only in their layer's number are shown once."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for loop in facts["loops"]:
        key = (
            _any_layer(loop["module"]),
            *(loop[name] for name in ("depth", "extent", "step", "source")),
        )
        groups.setdefault(key, []).append(loop)
    if groups:
        yield "Tiled"
    for (pattern, *_), (loop, *others) in list(groups.items())[: 2 * _SHOWN]:
        place = (pattern if others else loop["module"]) or "the model"
        times = f" ({len(others) + 1} such loops)" if others else ""
        indent = "  " * (loop["depth"] + 1)
        pace = f"{loop['step']} of {loop['extent']} at a time"
        yield f"{indent}{loop['operations']} operations of {place}, {pace}{times}"
        if loop["tile_bytes"]:
            yield (
                f"{indent}  because {loop['largest']} at {_short(loop['source'])} then takes "
                f"{format_bytes(loop['tile_bytes'])}, not {format_bytes(loop['whole_bytes'])}"
            )
    if len(groups) > 2 * _SHOWN:
        yield f"  and {len(groups) - 2 * _SHOWN} more kinds of loop"


def _alive(facts: dict[str, Any]) -> Iterator[str]:
    alive = facts["alive_at_peak"]
    if alive:
        yield "Alive at the peak"
    for item in alive[:_SHOWN]:
        names = filter(None, (item["name"], item["module"], _short(item["source"])))
        yield f"  {format_bytes(item['bytes']):>10}  {'  '.join(names)}"
    if rest := alive[_SHOWN:]:
        yield f"  {format_bytes(sum(item['bytes'] for item in rest)):>10}  in {len(rest)} smaller buffers"


def _outside(facts: dict[str, Any]) -> Iterator[str]:
    if facts["outside"]:
        yield "Outside the arena"
    for group in facts["outside"]:
        yield f"  {format_bytes(group['bytes']):>10}  {_some(group['names'])}: {group['why']}"


def _remarks(facts: dict[str, Any]) -> Iterator[str]:
    if facts["unread"]:
        yield f"Never read: {_some(facts['unread'], _SHOWN)}"
    yield from (f"Assumes that {text}" for text in facts["assumptions"])
    yield from facts["notes"]


def _some(names: list[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def _short(source: str) -> str:
    return os.path.basename(source)
