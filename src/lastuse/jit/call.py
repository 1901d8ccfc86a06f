"""A call that has its capture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lastuse.capture.capture import Capture
from lastuse.capture.containers import Container
from lastuse.capture.effects import argument_containers
from lastuse.ir.sizes import Sizes
from lastuse.jit.cache import CacheEntry


@dataclass
class BoundCall:
    """A call's capture, with the values of its inputs."""

    entry: CacheEntry
    sizes: Sizes  # the value of each of the capture's symbols
    inputs: list[Any]  # the values of the captured block's parameters
    nodes: list[Any]  # the mutable objects among the arguments
    leaves: Sequence[Any] = ()  # their tensors and integers, if the call is differentiable

    @property
    def capture(self) -> Capture:
        """The capture that holds for this call."""
        return self.entry.capture

    @cached_property
    def containers(self) -> Sequence[Container]:
        """The containers among the arguments, if the call may change any."""
        return argument_containers(self.nodes) if self.capture.effects else ()
