"""From a capture to the function that is planned. Inference is one variant, and a training step another."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from lastuse.capture.capture import Capture
from lastuse.capture.containers import Container, put
from lastuse.ir.caches import HAND_OVER
from lastuse.ir.nodes import Block, Function, Op, Var
from lastuse.ir.types import HOST
from lastuse.jit.caches import make_room
from lastuse.jit.call import BoundCall
from lastuse.plan.plan import Context, Plan


class Variant(Hashable, Protocol):
    """One way to make a program of a capture. Equal variants share their plans."""

    def lower(self, call: BoundCall, context: Context) -> tuple[Function, Context]:
        """The function to plan, and what its plan is to report."""

    def host(self, call: BoundCall, plan: Plan) -> object | None:
        """The function's last input, through which it reaches the caller's objects; None if it has none."""


@dataclass(frozen=True)
class Inference:
    """The variant that runs a capture as it is.

    A tensor that replaces a donated input is handed over at once, which frees that input.

    With `stored_arguments`, caches and large results live in a store.
    """

    stored_arguments: tuple[int, ...] | None = None

    def lower(self, call: BoundCall, context: Context) -> tuple[Function, Context]:
        block = call.capture.block
        if not call.capture.donations:
            return Function("main", block, frozenset(block.params)), context
        host = Var("host", HOST)
        donated = {block.params[donation.param] for donation in call.capture.donations}
        body = Block((*block.params, host), _with_stores(call.capture, host), block.results)
        return Function("main", body, frozenset(body.params) - donated), context

    def host(self, call: BoundCall, plan: Plan) -> object | None:
        if not call.capture.donations:
            return None
        call.leaves = ()  # they hold the old caches
        make_room(call, plan)
        return _StoreHost(call.capture, call.containers)


INFERENCE = Inference()


def stored_arguments(variant: Hashable) -> tuple[int, ...] | None:
    """Return the positions of the arguments in a store. None if no cache or result goes there."""
    return variant.stored_arguments if isinstance(variant, Inference) else None


def inference(call: BoundCall) -> Variant:
    """Choose plain inference for any call."""
    return INFERENCE


def _with_stores(capture: Capture, host: Var) -> tuple[Op, ...]:
    numbers: dict[Var, list[int]] = {}  # of the donations that each value replaces
    for number, donation in enumerate(capture.donations):
        numbers.setdefault(capture.block.results[donation.result], []).append(number)
    ops = []
    for op in capture.block.ops:
        ops.append(op)
        for var in op.results:
            ops += [Op(HAND_OVER, (host, number, var), source=op.source) for number in numbers.get(var, ())]
    return tuple(ops)


@dataclass
class _StoreHost:
    """The host of `lastuse.store`."""

    capture: Capture
    containers: Sequence[Container]

    def store(self, index: int, value: torch.Tensor) -> None:
        donation = self.capture.donations[index]
        put(self.containers[donation.argument], donation.key, value)
