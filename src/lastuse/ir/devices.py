"""What planning may ask about a device. `lastuse.devices` answers for the CPU, for CUDA and for any other.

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
    """Something that a device's kernels can do, and that a rewrite may rest on."""

    BYTE_DRAWS = auto()  # `bernoulli_` draws the same numbers into bytes as into floats
    SOFTMAX_IN_PLACE = auto()
    MASKED_SHARED_HEADS = auto()  # fused attention takes a mask and shared heads together, at any size
    WIDE_PRODUCTS = auto()  # a product of half-precision matrices can give float32


class AttentionCall(NamedTuple):
    """As much of a call of attention as the choice of its kernel rests on."""

    dtype: str
    width: Size  # of a head of the query and the key
    value_width: Size
    shares_heads: bool = False
    is_masked: bool = False
    is_causal: bool = False
    has_dropout: bool = False


class Device(Protocol):
    """The questions that planning asks about a device."""

    def has(self, feature: Feature) -> bool: ...

    def block_bytes(self, requested_bytes: int) -> int:
        """The most that its allocator counts for one request."""

    def attention_kernel(self, call: AttentionCall) -> str | None:
        """The fused kernel that torch would choose; None if it would make the whole matrix of scores."""

    def draws_per_head(self, kernel: str, scores: Size, heads: int) -> int | None:
        """How many random numbers dropout takes for each of a call's `heads`, of all its sequences.

        None unless some of the heads can draw their masks without the others.
        """


def space_of(device: str) -> str:
    """A tensor without data stands for one on the host."""
    return HOST_SPACE if device == "meta" else device


def is_host(device: str) -> bool:
    return space_of(device) == HOST_SPACE


def working_device(op: Op) -> str:
    """Where a kernel runs and takes its scratch: on the accelerator, if any of its tensors is on one."""
    for var in (*op.results, *op.operands):
        if type(var.type) is TensorType and var.type.device != HOST_SPACE and not is_host(var.type.device):
            return var.type.device
    return HOST_SPACE


def bounded_spaces(ops: Iterable[Op]) -> frozenset[str]:
    """The spaces that a budget for these operations bounds."""
    return frozenset(map(working_device, ops)) - {HOST_SPACE} or frozenset({HOST_SPACE})
