"""The result of `lastuse.estimate`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from lastuse.plan.plan import Plan
from lastuse.support.units import format_bytes


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(Plan):
    """A plan, with the memory of the whole process under lastuse and in eager.

    An overhead is what Python, its libraries and `malloc` hold. `loading_bytes` is the process's peak while
    transformers or torch loads the weights.
    """

    eager_resident: Mapping[str, int] = field(default_factory=dict)
    eager_overhead_bytes: int = 0
    loading_bytes: int = 0

    @property
    def overhead_bytes(self) -> int:
        """What the process holds under lastuse besides tensors."""
        return self.process.own_bytes

    @property
    def eager_breakdown(self) -> dict[str, int]:
        """Eager's tensors at its peak, in bytes by kind."""
        return {**self.eager_resident, **self.eager.kinds}

    @property
    def loads_weights(self) -> bool:
        """Whether all weights are loaded into memory, so that the peak of loading counts."""
        return not self.process.stored and self.process.limit_bytes is None

    @property
    def process_bytes(self) -> int:
        """The peak of the whole process under lastuse."""
        running = self.memory_bytes - self.process.margin_bytes
        return max(running, self.loading_bytes) if self.loads_weights else running

    @property
    def eager_process_bytes(self) -> int:
        """The peak of the whole process in eager."""
        return max(self.eager_overhead_bytes + sum(self.eager_breakdown.values()), self.loading_bytes)

    def __str__(self) -> str:
        return (
            f"{super().__str__()}\nThe whole process needs about {format_bytes(self.process_bytes)} "
            f"(eager: {format_bytes(self.eager_process_bytes)})."
        )
