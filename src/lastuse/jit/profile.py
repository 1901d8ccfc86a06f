"""Time and bytes of one call, by operation and by operator."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any

from lastuse.engines import build_runner
from lastuse.ir.runner import Cursor
from lastuse.support.units import format_bytes

if TYPE_CHECKING:
    from lastuse.jit.dispatcher import Dispatcher

_SHOWN = 12


@dataclass(frozen=True)
class Row:
    """One operation or operator. `bytes` is the most that one of its runs allocates, scratch included."""

    operator: str
    calls: int
    seconds: float
    bytes: int
    source: str = ""
    module: str = ""


@dataclass(frozen=True, repr=False)
class Profile:
    """The time and bytes of one call. Both lists have the slowest first."""

    operations: list[Row]
    operators: list[Row]

    @property
    def seconds(self) -> float:
        """The time of all kernels together."""
        return sum(row.seconds for row in self.operators)

    def __repr__(self) -> str:
        lines = []
        for title, rows in (("operator", self.operators), ("operation", self.operations)):
            lines.append(f"{'ms':>9} {'share':>6} {'calls':>6} {'bytes':>10}  {title}")
            for row in rows[:_SHOWN]:
                figures = f"{row.seconds * 1e3:9.3f} {row.seconds / (self.seconds or 1):6.1%} {row.calls:6}"
                place = f"{row.operator}  {row.module}  {os.path.basename(row.source)}"
                lines.append(f"{figures} {format_bytes(row.bytes):>10}  {place.rstrip()}")
            lines.append("")
        return "\n".join([*lines, f"{self.seconds * 1e3:9.3f} ms in all"])


class _Stopwatch:
    """A cursor that charges the time since it was last written to that instruction."""

    def __init__(self) -> None:
        self.cursor: Any = None
        self.seconds: Counter[int] = Counter()
        self.calls: Counter[int] = Counter()
        self._running, self._since = -1, 0.0

    def __setitem__(self, index: int, instruction: int) -> None:
        self.seconds[self._running] += perf_counter() - self._since  # type: ignore[assignment]
        self.calls[instruction] += 1
        self.cursor[index] = self._running = instruction
        self._since = perf_counter()


def profile_call(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Profile:
    """Make one call on the `vm` engine, and time each of its instructions."""
    prepared = dispatcher.prepare(args, kwargs)
    executable = prepared.executable
    stopwatch: Any = _Stopwatch()
    stepwise = build_runner(executable.program, "vm")

    def timed(inputs: list[Any], cursor: Cursor) -> tuple[Any, ...]:
        stopwatch.cursor = cursor
        results = stepwise(inputs, stopwatch)
        stopwatch[0] = -1
        return results

    prepared.run(timed)
    trace, allocated = executable.plan.layout.trace, Counter[int]()
    for item in trace.allocations:
        allocated[item.instruction] += item.size
    operations = [
        Row(
            op.name,
            stopwatch.calls[at],
            stopwatch.seconds[at],
            allocated[at],
            str(op.source),
            op.source.module,
        )
        for at, op in enumerate(trace.instructions)
        if op.is_kernel and stopwatch.calls[at]
    ]
    return Profile(_slowest_first(operations), _slowest_first(_by_operator(operations)))


def _by_operator(operations: list[Row]) -> list[Row]:
    groups: dict[str, list[Row]] = {}
    for row in operations:
        groups.setdefault(row.operator, []).append(row)
    return [
        Row(
            name,
            sum(row.calls for row in rows),
            sum(row.seconds for row in rows),
            max(row.bytes for row in rows),
        )
        for name, rows in groups.items()
    ]


def _slowest_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.seconds)
