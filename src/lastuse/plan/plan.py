"""The plan: a finished program, the layout of its memory, and the figures that are known before it runs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from lastuse.ir.nodes import Block, Function
from lastuse.ir.operators import HeapReason
from lastuse.ir.sizes import Sizes
from lastuse.plan.eager import EagerUse, Recording
from lastuse.plan.layout import Layout
from lastuse.plan.policies import Decisions
from lastuse.plan.process import Process


@dataclass(frozen=True)
class Context:
    """The facts about a call that only its caller knows, for the plan to report."""

    resident: Mapping[str, int] = field(default_factory=dict)  # bytes by kind
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    recording: Recording | None = None
    eager_parts: tuple[str, ...] = ()  # each place that runs as Python, with its line and the reason
    held_bytes: int = 0  # of a part: what the rest of the call holds meanwhile, out of the same budget
    fetched: frozenset[int] = frozenset()  # the positions of the inputs that live in files
    growth_bytes: int = 0  # the part of what is resident that the first call has yet to make
    spilled_bytes: int = 0  # what the optimizer writes to scratch files, and reads from them
    clipped_bytes: int = 0  # of gradients there that are read for their norm, and then read and written again


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A finished program with its memory layout.

    The public members are those without an underscore that `docs/api.md` lists.
    """

    function: Function
    layout: Layout
    sizes: Sizes
    eager: EagerUse
    slowdown: float  # modelled time, as a ratio to the program without tiles or recomputation
    budget: int | str | None = None
    context: Context = Context()
    constant_program: Block | None = None  # if frozen, it makes the last inputs from the weights
    process: Process = field(default_factory=Process)
    decisions: Decisions | None = None  # None if the search changed nothing

    @property
    def peak_bytes(self) -> int:
        """The bound on the call's working memory, for this CPU, torch version and thread count."""
        return self.layout.peak_bytes + self.context.held_bytes

    @property
    def eager_bytes(self) -> int:
        """An estimate of eager's working memory for the same call."""
        return self.eager.peak_bytes

    @property
    def arena_bytes(self) -> int:
        """The size of the arena."""
        return self.layout.arena_bytes

    @property
    def lower_bound_bytes(self) -> int:
        """The most bytes alive in the arena at once."""
        return self.layout.lower_bound_bytes

    @property
    def resident_bytes(self) -> int:
        """The bytes of inputs, weights, buffers and optimizer state."""
        return sum(self.context.resident.values())

    @property
    def memory_bytes(self) -> int:
        """The bound on the whole process, which `memory=` limits."""
        return sum(self.process_breakdown.values())

    @property
    def fetched_bytes(self) -> int:
        """The bytes that one call reads from stores."""
        return self.process.fetched_bytes + self.context.spilled_bytes + 2 * self.context.clipped_bytes

    @property
    def spilled_bytes(self) -> int:
        """The bytes that one call writes to stores."""
        traffic, context = self.process.traffic, self.context
        return (
            traffic.spilled_bytes
            + traffic.cache_written_bytes
            + context.spilled_bytes
            + context.clipped_bytes
        )

    @property
    def process_breakdown(self) -> dict[str, int]:
        """The whole process by kind. It adds up to `memory_bytes`."""
        return {
            "Python and libraries": self.process.own_bytes,
            **self.context.resident,
            "pinned weights": self.process.pinned_bytes,
            "working memory": self.peak_bytes,
            "buffers for reading": self.process.buffer_bytes,
            "margin": self.process.margin_bytes,
        }

    @property
    def assumptions(self) -> list[str]:
        """What else the bound rests on, as sentences."""
        return list(self.context.assumptions)

    @property
    def eager_parts(self) -> list[str]:
        """Each place that runs as Python, with its line and the reason."""
        return list(self.context.eager_parts)

    @property
    def breakdown(self) -> dict[str, int]:
        """Bytes by kind. They add up to `resident_bytes` plus `peak_bytes`."""
        trace = self.layout.trace
        working = {"gradients": 0, "results": 0, "activations": 0, "scratch": 0}
        for slot in self.layout.alive_at_peak():
            item = slot.allocation
            if trace.instructions[item.instruction].name == "lastuse.gradient":
                working["gradients"] += item.size
            elif item.outside is HeapReason.RESULT:
                working["results"] += item.size
            else:
                working["activations" if item.var else "scratch"] += item.size
        unexplained = max(self.layout.live_bytes) - sum(working.values())
        working["scratch" if unexplained > 0 else "results"] += unexplained
        working["activations"] += self.context.held_bytes
        working["slack"] = self.peak_bytes - sum(working.values())
        return {**self.context.resident, **working}

    @property
    def unread(self) -> list[str]:
        """The inputs, parameters and buffers that nothing reads."""
        body = self.function.body
        ops = (*body.walk(), *(self.constant_program.ops if self.constant_program else ()))
        used = {var for op in ops if op.name != "drop" for var in op.operands}
        used.update(
            body.returned, (var for op in body.walk() for block in op.blocks for var in block.returned)
        )
        return [var.name for var in body.params if var not in used and hasattr(var.type, "shape")]

    def to_json(self) -> str:
        """Return a summary of the plan as JSON text."""
        from lastuse.report.summary import to_json

        return to_json(self)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the plan's report to a file, as one web page."""
        from lastuse.report.plan_html import write_html

        write_html(self, path)

    def _repr_html_(self) -> str:
        from lastuse.report.plan_html import inline_html

        return inline_html(self)

    def __str__(self) -> str:
        from lastuse.report.text import plan_text

        return plan_text(self)

    def __repr__(self) -> str:
        return (
            f"<Plan: peak {self.peak_bytes} bytes, arena {self.arena_bytes}, eager about {self.eager_bytes}>"
        )
