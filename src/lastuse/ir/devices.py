"""The protocol through which planning asks about a device. `lastuse.devices` implements it.

Each device's memory is a space of its own. A budget bounds the accelerators' if a program uses any, and
otherwise the host's.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple, Protocol

from lastuse.ir.nodes import Op
from lastuse.ir.sizes import Size
from lastuse.ir.types import TensorType

HOST_SPACE = "cpu"


class Feature(Enum):
    """A capability of a device's kernels, on which a rewrite may depend."""

    BYTE_DRAWS = auto()  # `bernoulli_` draws the same numbers into bytes as into floats
    SOFTMAX_IN_PLACE = auto()
    MASKED_SHARED_HEADS = auto()  # fused attention takes a mask and shared heads together, at any size
    WIDE_PRODUCTS = auto()  # a product of half-precision matrices can give float32


class AttentionCall(NamedTuple):
    """The properties of an attention call that decide which kernel torch chooses."""

    dtype: str
    width: Size  # of a head of the query and the key
    value_width: Size
    shares_heads: bool = False
    is_masked: bool = False
    is_causal: bool = False
    has_dropout: bool = False


class Device(Protocol):
    """The questions that planning asks about a device."""

    def has(self, feature: Feature) -> bool:
        """Return whether the device's kernels have this capability."""

    def block_bytes(self, requested_bytes: int) -> int:
        """Return the most bytes that the device's allocator counts for one request."""

    def attention_kernel(self, call: AttentionCall) -> str | None:
        """Return the fused kernel that torch would choose; None if it would make the whole matrix of
        scores.
        """

    def draws_per_head(self, kernel: str, scores: Size, heads: int) -> int | None:
        """Return how many random numbers attention's dropout takes for each head.

        `heads` counts those of all the call's sequences. The result is None unless some heads can draw their
        masks without the others.
        """


def space_of(device: str) -> str:
    """Return the memory space of a device. The meta device counts as the host."""
    return HOST_SPACE if device == "meta" else device


def is_host(device: str) -> bool:
    """Return whether a device's tensors are in host memory."""
    return space_of(device) == HOST_SPACE


def working_device(op: Op) -> str:
    """Return the device on which a call runs and takes scratch: an accelerator, if it uses one."""
    for var in (*op.results, *op.operands):
        if type(var.type) is TensorType and var.type.device != HOST_SPACE and not is_host(var.type.device):
            return var.type.device
    return HOST_SPACE


def bounded_spaces(ops: Iterable[Op]) -> frozenset[str]:
    """Return the memory spaces to which a budget for these operations applies."""
    return frozenset(map(working_device, ops)) - {HOST_SPACE} or frozenset({HOST_SPACE})
