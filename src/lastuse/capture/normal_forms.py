"""Decide what is recorded for one call of an operator.

`to`, `contiguous` and `reshape` return a view or a copy according to their operand. Each becomes the one that
it was in the capture, so that later analyses need not guess. An operator that changes a tensor's shape in
place becomes its plain form, and one that is composed of others and has no rule becomes those.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import sympy
import torch

from lastuse.capture.inference import Inferred
from lastuse.capture.literals import UNKNOWN
from lastuse.capture.stand_ins import ABSENT, Form, StandIn
from lastuse.capture.symbols import SYMBOLIC, FixesSizes
from lastuse.errors import CaptureError
from lastuse.internals import (
    OpOverload,
    call_composite,
    check,
    is_composite,
    overload_name_of,
    pushed,
    pytree,
    schema_of,
)
from lastuse.ir.sizes import depends_on_data, is_symbolic
from lastuse.ops.rules import rule_for

if TYPE_CHECKING:
    from lastuse.capture.recorder import Recorder

_aten = torch.ops.aten


@dataclass
class _OperatorCall:
    """A call with all its positional arguments, and with stand-ins, its `operands`, for its tensors."""

    recorder: Recorder
    op: OpOverload
    args: list[Any]
    kwargs: dict[str, Any]
    operands: list[StandIn]

    def infer(self) -> Inferred:
        return self.recorder.inference.infer(self.op, self.args, self.kwargs)

    def emit(self) -> Any:
        return self.recorder.emit(self.op, self.args, self.kwargs, self.infer())

    def given(self) -> dict[str, Any]:
        return (
            dict(zip((item.name for item in schema_of(self.op).arguments), self.args, strict=False))
            | self.kwargs
        )


def record_call(recorder: Recorder, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Record one call of an operator, and return what stands for its result."""
    if op in (_aten.lift_fresh.default, _aten.lift_fresh_copy.default) and not isinstance(args[0], StandIn):
        result = record_call(recorder, _aten.clone.default, args, {})
        recorder.literals.note(result, args[0])
        if not args[0].untyped_storage().resizable():
            recorder.borrowed[result.root] = args[0]
        return result
    operands: list[StandIn] = []
    full = [*recorder.swapped(args, operands), *_defaults(op)[len(args) :]]
    call = _OperatorCall(
        recorder, op, full, {key: recorder.swapped(item, operands) for key, item in kwargs.items()}, operands
    )
    if not recorder.literals.covers(op, operands):
        return _recording_of(op)(call)
    if not any("Tensor" in str(item.type) for item in schema_of(op).returns):
        value = recorder.literals.evaluate(op, call.args, call.kwargs)
        return _recording_of(op)(call) if value is UNKNOWN else value
    result = _recording_of(op)(call)
    if (value := recorder.literals.evaluate(op, call.args, call.kwargs, result)) is not UNKNOWN:
        recorder.literals.note(result, value)
    return result


@cache
def _defaults(op: Any) -> list[Any]:
    return [
        [item.default_value] * item.N
        if item.N and isinstance(item.default_value, int)
        else item.default_value
        for item in schema_of(op).arguments
        if not item.kwarg_only
    ]


@cache
def _recording_of(op: OpOverload) -> Callable[[_OperatorCall], Any]:
    name = schema_of(op).name.removeprefix("aten::")
    if found := _BY_NAME.get(f"{name}.{overload_name_of(op) or 'default'}") or _BY_NAME.get(name):
        return found
    if torch.Tag.inplace_view in op.tags:
        return _reshaped_in_place
    if schema_of(op).is_mutable:
        return _in_place
    is_whole = rule_for(str(op)) or "linalg" in name or torch.Tag.nondeterministic_seeded in op.tags
    return _decomposed if op.namespace == "aten" and is_composite(op) and not is_whole else _plain


def _plain(call: _OperatorCall) -> Any:
    """A question about a tensor's geometry is answered, and not recorded."""
    inferred = call.infer()
    if type(inferred.value) is not Form and call.op.namespace in ("aten", "prim") and not inferred.unbacked:
        values = pytree.tree_leaves(inferred.value)
        if (
            inferred.value is not None
            and values
            and not any(type(item) is Form or item is None for item in values)
        ):
            return inferred.value
    return call.recorder.emit(call.op, call.args, call.kwargs, inferred)


def _decomposed(call: _OperatorCall) -> Any:
    """It stays whole if its parts would need the values of variable sizes."""
    recorder = call.recorder
    if not call.operands or any(item.form.type.depends_on_data for item in call.operands):
        return _plain(call)
    if any(isinstance(item, SYMBOLIC) for item in pytree.tree_leaves((call.args, call.kwargs))):
        return _plain(call)
    count, recorder.depth = len(recorder.ops), recorder.depth + 1
    try:
        with pushed(recorder):
            return call_composite(call.op, call.args, call.kwargs)
    except RuntimeError:
        del recorder.ops[count:]
        return _plain(call)
    finally:
        recorder.depth -= 1


def _fixed_sizes(call: _OperatorCall) -> Any:
    """A kernel asks for variable sizes as plain integers, which makes their values conditions."""
    if call.recorder.depth > 1:
        raise RuntimeError("the sizes vary")
    if not call.recorder.may_fix_sizes:
        raise FixesSizes("a kernel needs the values of sizes that vary")
    found = getattr(call.args[0], call.op.__name__.partition(".")[0])()
    return tuple(map(int, found)) if isinstance(found, tuple) else int(found)


def _in_place(call: _OperatorCall) -> Any:
    """A call that returns the arguments it writes is recorded without results."""
    recorder, inferred, given = call.recorder, call.infer(), call.given()
    schema = schema_of(call.op)
    written = {
        frozenset(item.alias_info.before_set): given.get(item.name)
        for item in schema.arguments
        if item.alias_info and item.alias_info.is_write
    }
    _note_writes(recorder, list(written.values()))
    returned: list[Any] = [
        item.alias_info and written.get(frozenset(item.alias_info.before_set)) for item in schema.returns
    ]
    if not returned or not all(isinstance(item, StandIn) for item in returned):
        return recorder.emit(call.op, call.args, call.kwargs, inferred)
    for tensor, form in zip(returned, pytree.tree_leaves(inferred.value), strict=True):
        if form.type.shape != tensor.form.type.shape and any(item.is_out for item in schema.arguments):
            _resize(call, tensor, form)
    recorder.emit(call.op, call.args, call.kwargs, Inferred(None))
    return returned[0] if len(returned) == 1 else tuple(returned)


def _note_writes(recorder: Recorder, values: list[Any]) -> None:
    recorder.inference.forget_data()
    for value in values:
        for tensor in value if isinstance(value, list) else [value]:
            if tensor is not None:
                recorder.written.add(tensor.root)
                recorder.literals.forget(tensor.root)


def _resize(call: _OperatorCall, tensor: StandIn, form: Form) -> None:
    """Only a tensor without elements can be given new storage unnoticed."""
    if tensor.form.type.numel != 0 or form.type.depends_on_data:
        raise _changes_shape(call)
    like = form.template
    options = {"dtype": like.dtype, "device": like.device}
    tensor.become(
        record_call(call.recorder, _aten.empty_strided.default, (like.shape, like.stride()), options)
    )


def _resized(call: _OperatorCall) -> StandIn:
    tensor, form = call.args[0], call.infer().value
    if form.type.shape != tensor.form.type.shape:
        _resize(call, tensor, form)
    return tensor


def _reshaped_in_place(call: _OperatorCall) -> StandIn:
    tensor: StandIn = call.args[0]
    packet = getattr(_aten, call.op.__name__.partition(".")[0].removesuffix("_"), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    plain = next((op for op in overloads if _parameters(op) == _parameters(call.op)), None)
    if plain is None or not plain.is_view:
        raise _changes_shape(call)
    if plain is _aten.as_strided.default and call.args[3] is None:
        result, before = call.infer().value.type, tensor.form.type
        if result.shape == before.shape and result.has_strides(before.strides):
            # Pooling to one element marks its result as channels-last in this way.
            form = call.infer().value
            tensor.become(call.recorder.stand_in(form, tensor.variable, tensor.root))
            return tensor
    tensor.become(record_call(call.recorder, plain, call.args, call.kwargs))
    return tensor


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(item.name, str(item.type)) for item in schema_of(op).arguments]


def _changes_shape(call: _OperatorCall) -> CaptureError:
    return CaptureError(f"{call.op} changes the shape or storage of a tensor in place; use its plain form")


def _unchanged(call: _OperatorCall) -> Any:
    return call.args[0]


def _detached(call: _OperatorCall) -> Any:
    """An input's alias is a tensor of its own, since the input may require a gradient."""
    tensor = call.args[0]
    if tensor.is_input:
        return call.emit()
    return call.recorder.stand_in(tensor.form, tensor.variable, tensor.root)


def _dropout(call: _OperatorCall) -> Any:
    if not call.args[2] or call.args[1] == 0:
        return call.args[0]
    return _in_place(call) if schema_of(call.op).is_mutable else call.emit()


def _batch_norm(call: _OperatorCall) -> Any:
    """With fixed statistics its other two results are empty, and backward does without them."""
    recorder, inferred = call.recorder, call.infer()
    if call.args[5] or call.args[3] is None:
        return call.emit()
    result = recorder.emit(_aten.batch_norm.default, [*call.args, False], {}, Inferred(inferred.value[0]))
    return result, *(recorder.stand_in(form, ABSENT) for form in inferred.value[1:])


def _determinant(call: _OperatorCall) -> Any:
    """The kernel factors the transpose of a contiguous matrix, and backward counts on which it was."""

    def record(op: OpOverload, *args: Any) -> Any:
        return record_call(call.recorder, op, args, {})

    inferred, matrix = call.infer(), call.args[0]
    if matrix.form.type.is_contiguous:
        matrix = record(_aten.contiguous.default, matrix)
    else:  # by columns, no part of it is contiguous
        columns = record(_aten.contiguous.default, record(_aten.transpose.int, matrix, -2, -1))
        matrix = record(_aten.transpose.int, columns, -2, -1)
    return call.recorder.emit(call.op, [matrix], call.kwargs, inferred)


def _squeezed(call: _OperatorCall) -> Any:
    """`squeeze` leaves a variable dimension in place, which is right only while its size is not 1."""
    shape, args = call.args[0].form.type.shape, call.args
    dims = range(len(shape)) if len(args) == 1 else args[1] if isinstance(args[1], list) else args[1:]
    for size in (shape[dim] for dim in dims if shape):
        if depends_on_data(size):
            raise CaptureError(
                "squeeze is applied to a dimension whose size depends on data; name the dimension"
            )
        if is_symbolic(size):
            call.recorder.translator.require(sympy.Ne(size, 1))
    return call.emit()


def _converted(call: _OperatorCall) -> Any:
    tensor, inferred = call.args[0], call.infer()
    if inferred.is_view:
        return tensor
    result = inferred.value.template
    options: dict[str, Any] = {"dtype": result.dtype}
    if result.device != tensor.device:
        options["device"] = result.device
        if call.given().get("non_blocking"):
            options["non_blocking"] = True
    for item in (*call.args, *call.kwargs.values()):
        if isinstance(item, torch.memory_format):
            options["memory_format"] = item
    return call.recorder.emit(_aten._to_copy.default, [tensor], options, inferred)


def _contiguous(call: _OperatorCall) -> Any:
    if call.infer().is_view:
        return call.emit()
    options = {"memory_format": torch.contiguous_format, **call.kwargs}
    return call.recorder.emit(_aten.clone.default, call.args, options, call.infer())


def _reshaped(call: _OperatorCall) -> Any:
    inferred = call.infer()
    if not inferred.is_view:
        options = {"memory_format": torch.contiguous_format}
        call.args[0] = record_call(call.recorder, _aten.clone.default, call.args[:1], options)
    return call.recorder.emit(call.op, call.args, call.kwargs, inferred._replace(is_view=True))


def _asserted(call: _OperatorCall) -> None:
    check(call.args[0], lambda: call.args[1])


def _equal(call: _OperatorCall) -> Any:
    answer = call.recorder.answer_equal
    return answer(*call.args) if answer else _plain(call)


def _only_inferred(call: _OperatorCall) -> None:
    call.infer()


_BY_NAME: dict[str, Callable[[_OperatorCall], Any]] = {
    name: function
    for names, function in (
        ("detach_ requires_grad_ lift_fresh", _unchanged),
        ("detach", _detached),
        ("dropout feature_dropout alpha_dropout feature_alpha_dropout", _dropout),
        ("dropout_ feature_dropout_ alpha_dropout_ feature_alpha_dropout_", _dropout),
        ("native_batch_norm.default", _batch_norm),
        ("_linalg_det.default _linalg_slogdet.default", _determinant),
        ("squeeze", _squeezed),
        ("to type_as", _converted),
        ("contiguous", _contiguous),
        ("reshape reshape_as flatten ravel", _reshaped),
        ("resize_ resize_as_", _resized),
        ("item", _plain),
        ("equal", _equal),
        ("size.default stride.default storage_offset.default", _fixed_sizes),
        ("_assert_scalar", _asserted),
        ("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size", _only_inferred),
    )
    for name in names.split()
}
