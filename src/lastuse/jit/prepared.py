"""A call that has its plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lastuse.capture.effects import replay
from lastuse.capture.trees import Rebuilt
from lastuse.ir.runner import Runner
from lastuse.jit.call import BoundCall
from lastuse.jit.executable import Executable, StatsRecorder
from lastuse.jit.undoing import undone_unless_checked
from lastuse.jit.variants import Variant


@dataclass
class PreparedCall:
    """A bound call with its variant and its executable. It can run once."""

    call: BoundCall
    variant: Variant
    executable: Executable
    recorder: StatsRecorder

    def run(self, runner: Runner | None = None) -> Any:
        """Run the call, and return what the model would. `runner` replaces the executable's own."""
        return self.finish(self.execute(runner))

    def execute(self, runner: Runner | None = None) -> tuple[Any, ...]:
        """Run the program, and return its flat results."""
        call = self.call
        if call.entry.guard.written:
            call.entry.guard.check_overlap(call.inputs)
        if (host := self.variant.host(call, self.executable.plan)) is not None:
            call.inputs.append(host)
        if call.capture.checks is None:
            return self.executable.run(call.inputs, self.recorder, runner)
        with undone_unless_checked(call.capture.checks, call.inputs):
            return self.executable.run(call.inputs, self.recorder, runner)

    def finish(self, leaves: Sequence[Any]) -> Any:
        """Make the call's changes to Python objects, and build its result."""
        call, capture = self.call, self.call.capture
        result, values = Rebuilt(capture.result_spec, leaves, call.nodes).root
        replay(capture.effects, values, call.containers)
        return result
