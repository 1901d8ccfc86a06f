"""Which inputs of a call live in files. A plan is made for that, as it is for their dtypes."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from weakref import WeakKeyDictionary

from torch import Tensor

from lastuse.analysis.aliases import Aliases
from lastuse.capture.capture import Capture
from lastuse.ir.fetching import Stored
from lastuse.ir.types import TensorType
from lastuse.jit.call import BoundCall
from lastuse.jit.streaming import StoredInputs
from lastuse.memory import access
from lastuse.memory.decoding import can_decode
from lastuse.memory.tensor import StoredTensor
from lastuse.ops.resolve import name_of
from lastuse.ops.table import TorchOperators

_SMALL_BYTES = 64 << 10  # a vector up to this size costs more to fetch than to keep

_streamable: WeakKeyDictionary[Capture, tuple[int, ...]] = WeakKeyDictionary()


def stored_inputs(call: BoundCall, caches: Collection[int] = ()) -> StoredInputs:
    """Find the inputs that the program fetches, and load the other stored ones, except its `caches`."""
    if not access.is_in_use():
        return StoredInputs()
    for item in unloaded_trained(call):
        item.load()
    stored, loaded = fetched_inputs(call), []
    for position in caches:
        stored.pop(position, None)
    for position, item in enumerate(call.inputs):
        if type(item) is StoredTensor and position not in stored and position not in caches:
            if not item.is_loaded:
                item.load(in_scratch=False)
            loaded.append(position)
    return StoredInputs(tuple(stored.items()), tuple(loaded))


def fetched_inputs(call: BoundCall) -> dict[int, Stored]:
    """The inputs that lie in a store and that the program can fetch, by position.

    An ordinary argument that the net has caught is used where it is, or each such accident would cost a plan.
    """
    found, arguments = {}, len(call.capture.passed)
    for position in streamable(call.capture):
        item = call.inputs[position]
        if (position < arguments and type(item) is Tensor) or not (recipe := access.recipe_of(item)):
            continue
        if not item.is_cuda:
            found[position] = recipe.as_stored
        else:  # the last step of an upload casts it
            size = recipe.encoded_size if can_decode(recipe) else None
            found[position] = Stored(name_of(item.dtype), is_mappable=size is None, encoded_size=size)
    return found


def unloaded_trained(call: BoundCall) -> list[StoredTensor]:
    """List the trained weights that are still in a checkpoint, and so need storage of their own."""
    trained = (call.inputs[position] for position in call.capture.trained)
    stored = (item for item in trained if type(item) is StoredTensor)
    return [item for item in stored if not (item.is_loaded or access.is_in_scratch(item))]


def streamable(capture: Capture) -> tuple[int, ...]:
    """Return the positions of the inputs that can be fetched, since a copy serves as well."""
    found = _streamable.get(capture)
    if found is None:
        found = _streamable[capture] = tuple(_streamable_positions(capture))
    return found


def _streamable_positions(capture: Capture) -> Iterator[int]:
    """Not so one that is written, donated or returned as a view, or whose layout a kernel can see."""
    block = capture.block
    aliases = Aliases(block, TorchOperators(measure=False))
    needed = {*aliases.writers, *aliases.roots_of(set(block.returned) - set(block.params))}
    needed.update(block.params[donation.param] for donation in capture.donations)
    for op, facts in zip(block.ops, aliases.facts, strict=True):
        if not (op.is_kernel and facts.opaque):
            needed.update(aliases.roots_of(facts.escapes))
    for position, var in enumerate(block.params):
        type_ = var.type
        if var in needed or not isinstance(type_, TensorType) or not type_.is_static or 0 in type_.strides:
            continue
        if type_.rank > 1 or type_.bytes_at({}) > _SMALL_BYTES:
            yield position
