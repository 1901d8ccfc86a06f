"""Take back a call that stops before all of its checks have held, so that it can be made again as Python."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import get_device_states, set_device_states

from lastuse.capture.capture import Checks
from lastuse.errors import CheckFailed, Error
from lastuse.ops.checks import PASSED


class Generators:
    """The state of the random generators at the start of a call."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._cpu = torch.get_rng_state().numpy().copy()  # not a tensor, which would count in the budget
        self._devices, self._states = get_device_states(*inputs)

    def restore(self) -> None:
        """Put the generators back to that state."""
        torch.set_rng_state(torch.from_numpy(self._cpu))
        if self._devices:
            set_device_states(self._devices, self._states)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Put the generators back to that state, only inside a block."""
        with torch.random.fork_rng(self._devices):
            self.restore()
            yield


@contextmanager
def undone_unless_checked(checks: Checks, inputs: Sequence[Any]) -> Iterator[None]:
    """Undo the block's draws and writes, if it fails before the last of the model's checks.

    A kernel's error before the last check becomes `CheckFailed`: it may have met the bad data first.
    """
    generators = Generators(inputs) if checks.draws else None
    copies = [(inputs[at], inputs[at].detach().clone()) for at in checks.written]
    all_passed = PASSED.count + checks.total
    try:
        yield
    except Exception as error:
        if PASSED.count >= all_passed:
            raise
        if generators:
            generators.restore()
        with torch.no_grad():
            for tensor, copy in copies:
                tensor.copy_(copy)
        if isinstance(error, Error):
            raise
        raise CheckFailed(f"the call has failed before the model's checks: {error}") from error
