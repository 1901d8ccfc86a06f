"""The caches among a call's arguments: whether they go to a store, and the room that they grow into."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from lastuse.capture.containers import put
from lastuse.capture.run import Donation
from lastuse.ir.caches import APPEND, APPEND_IN_STORE, LEAST_BYTES
from lastuse.ir.nodes import Block
from lastuse.ir.sizes import Size, Sizes, evaluate
from lastuse.ir.types import TensorType
from lastuse.jit.call import BoundCall
from lastuse.memory import access, growth, offloading
from lastuse.plan.plan import Plan


class _Append(NamedTuple):
    """A donated input that a plan lets grow in place, along `dim` to `length`."""

    donation: Donation
    dim: int
    length: Size
    in_store: bool


_appends: WeakKeyDictionary[Block, list[_Append]] = WeakKeyDictionary()


def make_room(call: BoundCall, plan: Plan) -> None:
    """Give each such input room behind it that nobody else sees. One that lacks it is replaced by a copy."""
    inputs, lengths = call.inputs, dict[Size, int]()
    for donation, dim, size, in_store in _appends_of(call, plan):
        if (length := lengths.get(size)) is None:
            length = lengths[size] = evaluate(size, call.sizes)
        container = call.containers[donation.argument]
        # With a new tensor in its place, whoever still holds the old one counts as a user of its storage.
        inputs[donation.param] = cache = inputs[donation.param].data
        put(container, donation.key, cache)
        if not growth.has_room(cache, dim, length, in_store):
            most = max(evaluate(size, plan.sizes), length)
            inputs[donation.param] = cache = growth.with_room(cache, dim, length, most, in_store)
            put(container, donation.key, cache)


def _appends_of(call: BoundCall, plan: Plan) -> list[_Append]:
    body = plan.function.body
    if (found := _appends.get(body)) is None:
        donations = {body.params[donation.param]: donation for donation in call.capture.donations}
        found = _appends[body] = [
            _Append(donations[op.args[0]], op.args[2], op.result.tensor.shape[op.args[2]], op.name != APPEND)
            for op in body.walk()
            if op.name in (APPEND, APPEND_IN_STORE)
        ]
    return found


def needs_store(call: BoundCall) -> bool:
    """Whether the call's caches have begun to leave memory, or results of its size have not fitted."""
    entry = call.entry
    if entry.unfitting_bytes is not None and result_bytes(call, call.sizes) >= entry.unfitting_bytes:
        return True
    if not access.is_in_use():
        return False
    arguments = len(call.capture.passed)
    if any(map(offloading.is_on_host, call.inputs[:arguments])):
        return True
    changed = (
        *(item.param for item in call.capture.donations),
        *(at for at in entry.guard.written if at < arguments),
    )
    return any(access.is_in_scratch(call.inputs[position]) for position in changed)


def result_bytes(call: BoundCall, sizes: Sizes) -> int:
    """Of the results that could go to a store."""
    block = call.capture.block
    types = [var.type for var in set(block.returned).difference(block.params)]
    known = (item for item in types if isinstance(item, TensorType) and not item.depends_on_data)
    return sum(size for item in known if (size := item.bytes_at(sizes)) >= LEAST_BYTES)


def large_arguments(call: BoundCall) -> tuple[int, ...]:
    """The positions of those that a plan with a store takes to be in it: the caches, and any that is."""
    changed = {*(donation.param for donation in call.capture.donations), *call.entry.guard.written}
    return tuple(
        position
        for position, item in enumerate(call.inputs[: len(call.capture.passed)])
        if (type(item) is Tensor or offloading.is_on_host(item))
        and (access.is_in_scratch(item) or (position in changed and item.nbytes >= LEAST_BYTES))
    )
