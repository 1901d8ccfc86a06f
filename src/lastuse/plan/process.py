"""The memory that a plan's process holds besides its working memory, and the choice of weights to pin."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from math import prod

from lastuse.ir.nodes import Var
from lastuse.plan.traffic import Traffic

MARGIN_BYTES = 24 << 20  # what no plan counts: the libraries' buffers and code, and Python's own growth
BUFFER_BYTES = 41 << 20  # the most that is read ahead without the page cache
BESIDE_BUFFERS = 20 << 20  # what they leave of a limit. Nearer to it, the net would drop pins
_LEAST_SLACK = 24 << 20  # pins also leave this much for the code that runs between calls
_SLACK_SHARE = 16  # or this share of the limit
_PIN_STEP = 4 << 20  # their room is rounded down to this, so that noise does not move them


@dataclass(frozen=True)
class Process:
    """The process as it was when a plan was made, and how the plan uses its stores."""

    limit_bytes: int | None = None
    own_bytes: int = 0  # Python, the libraries, compiling, and all else that the plan does not call resident
    stored: Mapping[Var, float] = field(default_factory=dict)  # the inputs in files, with an element's bytes
    traffic: Traffic = field(default_factory=Traffic)
    disk_rate: float | None = None  # bytes a second, if it reads past the page cache
    pinned: tuple[Var, ...] = ()  # those that stay in memory between calls, the best first
    expert_bytes: int = 0  # pinned of the other inputs, for the experts that are used most
    buffer_bytes: int = 0  # for reading ahead
    margin_bytes: int = 0

    def bytes_in_file(self, var: Var) -> int:
        """Return the size of a stored input in its file."""
        return round(prod(var.tensor.sizes_at({})) * self.stored[var])

    @property
    def pinned_bytes(self) -> int:
        """The bytes of stored inputs that stay in memory between calls."""
        return sum(map(self.bytes_in_file, self.pinned)) + self.expert_bytes

    @property
    def fetched_bytes(self) -> int:
        """The bytes that a call reads: unpinned weights, stored caches, and all that it has put away.

        A stored gradient is read by each addition but the first, and once by the optimizer.
        """
        pinned = set(self.pinned)
        weights = sum(read.bytes for read in self.traffic.reads if read.input not in pinned)
        return weights + self.traffic.cache_read_bytes + self.traffic.spilled_bytes

    def with_pins(self, counted_bytes: int, pinnable: Container[Var], by_parts: Container[Var]) -> Process:
        """Spend what is spare beside a plan's `counted_bytes` on the inputs that save most reading.

        Of those that save as much for their size, the smallest come first, which saves most calls. What is
        left goes to inputs that can be pinned `by_parts`. Buffers take the slack that pins leave.
        """
        limit, held = self.limit_bytes, self.own_bytes + counted_bytes
        room, read, chosen = room_for_pins(limit, held), self.traffic.by_input(), []
        sizes = {var: self.bytes_in_file(var) for var in read if var in pinnable}
        for var in sorted(sizes, key=lambda var: (-round(read[var] / max(sizes[var], 1), 1), sizes[var])):
            if sizes[var] <= room:
                chosen.append(var)
                room -= sizes[var]
        others = sizes.keys() - chosen
        expert_bytes = min(room, sum(sizes[var] for var in others if var in by_parts))
        spare = (
            0 if limit is None else max(limit - held - sum(sizes[var] for var in chosen) - expert_bytes, 0)
        )
        buffers = BUFFER_BYTES if self.disk_rate and len(chosen) < len(read) else 0
        if limit is not None:
            buffers = min(buffers, max(spare - BESIDE_BUFFERS, 0))
            spare = (spare if others else min(MARGIN_BYTES + _slack(limit), spare)) - buffers
        return replace(
            self, pinned=tuple(chosen), expert_bytes=expert_bytes, buffer_bytes=buffers, margin_bytes=spare
        )


def room_for_pins(limit_bytes: int | None, held_bytes: int) -> int:
    """Return the bytes that a limit leaves for pins, after what is held, a margin and some slack."""
    if limit_bytes is None:
        return 1 << 62
    room = limit_bytes - MARGIN_BYTES - _slack(limit_bytes) - held_bytes
    return max(room - room % _PIN_STEP, 0)


def _slack(limit_bytes: int) -> int:
    return max(limit_bytes // _SLACK_SHARE, _LEAST_SLACK)
