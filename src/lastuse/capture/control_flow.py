"""Record torch's higher-order operators, such as `cond` and `scan`, as the IR's blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lastuse.capture.loops import as_condition, checked, record_map, record_scan, record_while
from lastuse.errors import CaptureError
from lastuse.internals import HigherOrderOperator, pytree
from lastuse.ir.nodes import Block, Op, Var

if TYPE_CHECKING:
    from lastuse.capture.recorder import Recorder


def record_control_flow(
    recorder: Recorder, op: HigherOrderOperator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Record one call of a higher-order operator, and return what stands for its result."""
    record = {"cond": _cond, "scan": record_scan, "map_impl": record_map, "while_loop": record_while}
    kwargs = dict(kwargs)
    if op.name() not in record or kwargs.pop("mutated_arg_indices", ""):
        raise CaptureError(f"torch's higher-order operator {op.name()} is not supported")
    return record[op.name()](recorder, *args, *kwargs.values())  # type: ignore[operator]


def _cond(
    recorder: Recorder, test: Any, yes: Callable[..., Any], no: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    if isinstance(test, int):
        return (yes if test else no)(*operands)
    with recorder.recording():
        condition, source = as_condition(recorder, test), recorder.source
    arms, outcomes = [], []
    for function in (yes, no):
        with recorder.nested() as ops:
            leaves, structure = pytree.tree_flatten(function(*operands))
            leaves = checked(recorder, leaves)
            arms.append(Block((), tuple(ops), tuple(item.variable for item in leaves if item is not None)))
        outcomes.append((structure, [item if item is None else _kind(item.form.type) for item in leaves]))
    if outcomes[0] != outcomes[1]:
        raise CaptureError("the arms of a cond return tensors of different shapes or dtypes")
    with recorder.recording():
        forms = [item if item is None else recorder.dense_form(item) for item in leaves]
        made = [None if form is None else recorder.stand_in(form, Var("cond", form.type)) for form in forms]
    results = tuple(item.variable for item in made if item is not None)
    recorder.ops.append(Op("if", (condition,), results=results, source=source, blocks=tuple(arms)))
    return pytree.tree_unflatten(made, structure)


def _kind(type_: Any) -> tuple[Any, ...]:
    return type_.dtype, type_.shape, type_.device
