"""A call on its way from the caller's arguments to the model's results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lastuse.capture.capture import Capture
from lastuse.capture.containers import Container
from lastuse.capture.effects import argument_containers, replay
from lastuse.capture.trees import Rebuilt
from lastuse.ir.runner import Runner
from lastuse.ir.sizes import Sizes

if TYPE_CHECKING:
    from lastuse.jit.cache import CacheEntry
    from lastuse.jit.executable import Executable, StatsRecorder
    from lastuse.jit.variants import Variant


@dataclass
class BoundCall:
    """A call that has its capture."""

    entry: CacheEntry
    sizes: Sizes  # the value of each of the capture's symbols
    inputs: list[Any]  # the values of the captured block's parameters
    nodes: list[Any]  # the mutable objects among the arguments
    leaves: Sequence[Any] = ()  # their tensors and integers, if the call is differentiable

    @property
    def capture(self) -> Capture:
        return self.entry.capture

    @cached_property
    def containers(self) -> Sequence[Container]:
        """Those of the arguments, where the call may change any."""
        return argument_containers(self.nodes) if self.capture.effects else ()


@dataclass
class PreparedCall:
    """A call that has its plan too. It can run once."""

    call: BoundCall
    variant: Variant
    executable: Executable
    recorder: StatsRecorder

    def run(self, runner: Runner | None = None) -> Any:
        """Returns what the model would. `runner` takes the place of the executable's own."""
        return self.finish(self.execute(runner))

    def execute(self, runner: Runner | None = None) -> tuple[Any, ...]:
        """The program's results."""
        call = self.call
        if call.entry.guard.written:
            call.entry.guard.check_overlap(call.inputs)
        if (host := self.variant.host(call, self.executable.plan)) is not None:
            call.inputs.append(host)
        return self.executable.run(call.inputs, self.recorder, runner)

    def finish(self, leaves: Sequence[Any]) -> Any:
        """Makes the call's changes to Python objects, and builds its result."""
        call, capture = self.call, self.call.capture
        result, values = Rebuilt(capture.result_spec, leaves, call.nodes).root
        replay(capture.effects, values, call.containers)
        return result
