"""Generous bounds on the scratch of a call that is too large to probe."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from lastuse.ir.devices import is_host
from lastuse.ir.nodes import Op
from lastuse.ir.sizes import Sizes
from lastuse.ir.types import is_tensor, itemsize
from lastuse.ops import native
from lastuse.ops.cost import family_of, tensor_bytes
from lastuse.ops.resolve import arguments

_OPERAND_COPIES = 2
_CHANNEL_BLOCK = 16  # oneDNN's widest
_SMALL_BYTES = 64 << 10  # for padded weights and the like


class _Convolution(NamedTuple):
    """The bytes that the two kinds of convolution kernel on the CPU work in."""

    windows: int = 0  # torch's own copies out every window
    blocked_input: int = 0  # oneDNN's fills up the channels to whole blocks
    blocked_output: int = 0


def unknown_scratch(op: Op, sizes: Sizes) -> int:
    """Bound the scratch, beyond the model's, of a call that has no miniature either.

    It has room for two copies of each operand and one of each result, in single precision at least.
    """
    if op.name in native.OPERATORS:
        return 0
    types = [var.tensor for var in (*_OPERAND_COPIES * op.operands, *op.results) if is_tensor(var.type)]
    copies = sum(prod(item.sizes_at(sizes)) * max(itemsize(item.dtype), 4) for item in types)
    convolution = _convolution(op, sizes)
    return copies + max(convolution.windows, convolution.blocked_input + convolution.blocked_output)


def scratch_when_large(op: Op, sizes: Sizes) -> int:
    """Bound the scratch that a miniature may not show: torch gives oneDNN only large convolutions."""
    convolution = _convolution(op, sizes)
    if not convolution.blocked_output:
        return 0
    # The blocked input is freed before the result is made.
    beside = max(convolution.blocked_input - tensor_bytes(op.results[0], sizes), 0)
    return (
        convolution.blocked_output + beside + 2 * tensor_bytes(arguments(op)["weight"], sizes) + _SMALL_BYTES
    )


def _convolution(op: Op, sizes: Sizes) -> _Convolution:
    """Compute the buffers of a convolution on the CPU. They are all zero for any other call."""
    given = arguments(op)
    if family_of(op.name) != "convolution" or not {"input", "weight"} <= given.keys():
        return _Convolution()
    output = given.get("grad_output") or op.results[0]
    if not is_host(output.tensor.device):
        return _Convolution()
    before, after, weight = (var.tensor.sizes_at(sizes) for var in (given["input"], output, given["weight"]))
    channels, width = 1 - len(weight), itemsize(output.tensor.dtype)  # the batch may be absent

    def positions(shape: tuple[int, ...]) -> int:
        return prod(shape) // max(shape[channels], 1)

    def blocked(shape: tuple[int, ...]) -> int:
        return positions(shape) * (shape[channels] + -shape[channels] % _CHANNEL_BLOCK) * width

    is_transposed = given.get("transposed") or "transpose" in op.name
    windows = prod(weight[1:]) * given["groups"] * positions(before if is_transposed else after)
    return _Convolution(windows * width, blocked(before), blocked(after))
