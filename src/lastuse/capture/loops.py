"""Record `scan`, `map` and `while_loop` as the IR's loops.

A loop has no results. What it carries from trip to trip lives in buffers that are made before it and
overwritten at the end of each trip, and what it stacks is written row by row. So each trip frees all that it
makes, and the planner treats these loops as it does its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from lastuse.capture.normal_forms import record_call
from lastuse.capture.stand_ins import Form, StandIn
from lastuse.errors import CaptureError
from lastuse.internals import pytree
from lastuse.ir.nodes import Argument, Block, Op, Var
from lastuse.ir.sizes import depends_on_data, symbol
from lastuse.ir.types import BOOL, ONE, SizeType

if TYPE_CHECKING:
    from lastuse.capture.recorder import Recorder

_aten = torch.ops.aten
Body = Callable[..., Any]


def record_map(recorder: Recorder, body: Body, stacks: Sequence[Any], others: Sequence[Any]) -> Any:
    """Record a `map`, which is a scan that carries nothing."""
    return record_scan(recorder, body, (), stacks, others)


def record_scan(
    recorder: Recorder, body: Body, initial: Sequence[Any], stacks: Sequence[Any], others: Sequence[Any]
) -> Any:
    """Record a `scan`. Its results have the structure of the body's, whose first leaves are carried."""
    structures = []

    def flat(*args: Any) -> list[Any]:
        leaves, structure = pytree.tree_flatten(body(*args))
        structures.append(structure)
        return leaves

    results = _scan(recorder, flat, initial, stacks, others)
    return pytree.tree_unflatten(results, structures[0])


def _scan(
    recorder: Recorder, body: Body, initial: Sequence[Any], stacks: Sequence[Any], others: Sequence[Any]
) -> list[Any]:
    if torch.is_grad_enabled():
        return _unrolled(body, initial, stacks, others)
    with recorder.recording():
        stacks, source = recorder.swapped(stacks, []), recorder.source
        if depends_on_data(extent := stacks[0].form.type.shape[0]):
            raise CaptureError("it loops over a dimension whose size depends on data")
        state = _CarriedValues(recorder, initial)
    index, before = Var("trip", SizeType(symbol("trip"))), recorder.builder()
    with recorder.nested() as ops:
        with recorder.recording():
            inputs = [*state.read(), *(_row(recorder, stack, index) for stack in stacks)]
        results = body(*inputs, *others)
        rows = checked(recorder, results[len(initial) :])
        with recorder.recording():
            outputs = [row if row is None else _stack_of(recorder, row, stacks[0].shape[0]) for row in rows]
            for output, row in zip(outputs, rows, strict=True):
                if output is not None:
                    before.allocate(output.variable)
                    record_call(recorder, _aten.copy_.default, (_row(recorder, output, index), row), {})
            state.write(results[: len(initial)])
    trip = Block((index, Var("rows", ONE)), tuple(ops))
    recorder.ops.append(Op("for", (extent, 1), source=source, blocks=(trip,)))
    with recorder.recording():
        return [*state.read(), *outputs]


def _unrolled(body: Body, carried: Sequence[Any], stacks: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Autograd sees every trip."""
    trips = []
    for rows in zip(*(stack.unbind() for stack in stacks), strict=True):
        results = body(*carried, *rows, *others)
        carried = results[: len(carried)]
        trips.append(results[len(carried) :])
    return [*carried, *(None if rows[0] is None else torch.stack(rows) for rows in zip(*trips, strict=True))]


def record_while(
    recorder: Recorder, test: Body, body: Body, initial: Sequence[Any], others: Sequence[Any]
) -> tuple[Any, ...]:
    """Record a `while_loop`, and return what it has carried."""
    checked(recorder, [item for item in initial if isinstance(item, torch.Tensor)])
    with recorder.recording():
        source, state = recorder.source, _CarriedValues(recorder, initial)
    with recorder.nested() as testing:
        with recorder.recording():
            inputs = state.read()
        answer = test(*inputs, *others)
        with recorder.recording():
            goes_on = as_condition(recorder, answer)
    with recorder.nested() as stepping:
        with recorder.recording():
            inputs = state.read()
        results = pytree.tree_leaves(body(*inputs, *others))
        checked(recorder, [item for item in results if isinstance(item, torch.Tensor)])
        with recorder.recording():
            state.write(results)
    blocks = (Block((), tuple(testing), (goes_on,)), Block((), tuple(stepping)))
    recorder.ops.append(Op("while", source=source, blocks=blocks))
    with recorder.recording():
        return tuple(state.read())


def checked(recorder: Recorder, results: Sequence[Any]) -> list[Any]:
    """Check what a nested block returns, and give it as stand-ins."""
    if not all(item is None or isinstance(item, torch.Tensor) for item in results):
        raise CaptureError("an arm of a cond, or the body of a loop, returns something other than tensors")
    if torch.is_grad_enabled() and any(item is not None and item.requires_grad for item in results):
        raise CaptureError("a gradient would have to pass through cond or while_loop; use torch.where")
    with recorder.recording():
        swapped: list[Any] = recorder.swapped(list(results), [])
    return swapped


def as_condition(recorder: Recorder, test: Any) -> Argument:
    """Turn the test of a `cond` or a loop into a boolean of the program."""
    (test,) = recorder.swapped(pytree.tree_leaves(test), [])
    if isinstance(test, StandIn):
        return recorder.builder().call("aten.is_nonzero.default", BOOL, test.variable)
    return recorder.argument(test)


class _CarriedValues:
    """The buffers for the values that a loop carries. That of an integer is a tensor with no dimensions."""

    def __init__(self, recorder: Recorder, initial: Sequence[Any]) -> None:
        self._recorder, initial = recorder, recorder.swapped(list(initial), [])
        self._is_tensor = [isinstance(value, StandIn) for value in initial]
        integer = recorder.inference.dense((), (), torch.int64, torch.device("cpu"))
        forms = [recorder.dense_form(value) if isinstance(value, StandIn) else integer for value in initial]
        self._buffers = [self._allocate(form) for form in forms]
        self._roots = {buffer.root for buffer in self._buffers}
        self._store(initial)
        recorder.written -= self._roots

    def _allocate(self, form: Form) -> StandIn:
        return self._recorder.stand_in(form, self._recorder.builder().allocate(Var("carry", form.type)))

    def read(self) -> list[Any]:
        return [
            record_call(self._recorder, _aten.detach.default if whole else _aten.item.default, (buffer,), {})
            for buffer, whole in zip(self._buffers, self._is_tensor, strict=True)
        ]

    def write(self, values: Sequence[Any]) -> None:
        """A value that is a view of a buffer is copied before any buffer changes."""
        recorder = self._recorder
        if recorder.written & self._roots:
            raise CaptureError("the body of a loop changes a carried tensor in place; use the plain form")
        self._store(
            [
                record_call(recorder, _aten.clone.default, (value,), {})
                if isinstance(value, StandIn) and value.root in self._roots
                else value
                for value in recorder.swapped(list(values), [])
            ]
        )

    def _store(self, values: Sequence[Any]) -> None:
        for buffer, is_tensor, value in zip(self._buffers, self._is_tensor, values, strict=True):
            if is_tensor and (value.dtype, value.shape) != (buffer.dtype, buffer.shape):
                raise CaptureError("the body of a loop changes the shape or the dtype of what it carries")
            store = _aten.copy_.default if is_tensor else _aten.fill_.Scalar
            record_call(self._recorder, store, (buffer, value), {})


def _stack_of(recorder: Recorder, row: StandIn, count: Any) -> StandIn:
    form = recorder.inference.dense((count, *row.shape), range(row.dim() + 1), row.dtype, row.device)
    return recorder.stand_in(form, Var("stack", form.type))


def _row(recorder: Recorder, stack: StandIn, index: Var) -> StandIn:
    form = recorder.inference.infer(_aten.select.int, [stack, 0, 0], {}).value
    row = recorder.builder().call("aten.select.int", form.type, stack.variable, 0, index)
    return recorder.stand_in(form, row, stack.root)
