"""Record a test of a tensor's value as an assertion, where its other outcome only raises an error.

The capture goes on as if the test had passed. A call in which it does not is taken back and made again as
Python, which raises the error itself. So no result rests on reading the branch correctly, but all that comes
before a check must be easy to undo.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lastuse.capture.branches import truth_that_goes_on
from lastuse.capture.normal_forms import record_call
from lastuse.capture.overrides import overridden
from lastuse.capture.recorder import Recorder
from lastuse.capture.symbols import SYMBOLIC
from lastuse.internals import is_transforming, running_autograd_node
from lastuse.ir.checks import CHECK
from lastuse.ir.nodes import Block
from lastuse.ops.facts import facts

_aten = torch.ops.aten
_MOST_UNDONE_BYTES = 1 << 20  # of the inputs that are changed before a check, which each call must copy
_MOST_REPEATS = 2048  # of one check. A loop that only its error can end would be captured for ever


@contextmanager
def recording_checks(recorder: Recorder) -> Iterator[None]:
    """Stand in for the ways in which Python asks a tensor, or a number that came from one, for its truth."""
    questions: list[tuple[Any, str, Callable[..., Any]]] = [(Tensor, "__bool__", lambda tensor: tensor)]
    questions += [(cls, "__bool__", _unknown_truth) for cls in SYMBOLIC]
    for owner in (torch, Tensor):
        questions += [(owner, "equal", _all_equal), (owner, "allclose", _all_close)]
    with ExitStack() as stack:
        for owner, name, condition in questions:
            stack.enter_context(overridden(owner, name, partial(_answer, recorder, condition)))
        stack.enter_context(overridden(torch, "istft", partial(_inverse_spectrogram, recorder)))
        yield


def _inverse_spectrogram(recorder: Recorder, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The kernel asks `equal` whether its windows leave a gap, and raises if they do."""

    def leaves_gap(left: Tensor, right: Tensor) -> bool:
        record_check(recorder, record_call(recorder, _aten.eq.Tensor, (left, right), {}), False)
        return False

    recorder.answer_equal = leaves_gap if can_check(recorder) else None
    try:
        return original(*args, **kwargs)
    finally:
        recorder.answer_equal = None


def _answer(
    recorder: Recorder, condition: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`condition` gives the question as a tensor or a symbolic number, or None to leave it to `original`."""
    if not recorder.depth and not (type(args and args[0]) in SYMBOLIC and args[0].node.has_hint()):
        truth = _truth_expected(sys._getframe(2))
        is_possible = truth is not None and can_check(recorder)
        if is_possible and record_check(recorder, condition(*args, **kwargs), bool(truth)):
            return truth
    return original(*args, **kwargs)


def _truth_expected(asker: FrameType) -> bool | None:
    return truth_that_goes_on(asker.f_code, asker.f_lasti)


def _unknown_truth(number: Any) -> Any:
    truth = number if type(number) is torch.SymBool else number != 0
    is_known = statically_known_true(truth) or statically_known_true(torch.sym_not(truth))
    return None if is_known else truth


def _all_equal(input: Tensor, other: Tensor) -> Tensor | None:
    return (input == other).all() if input.shape == other.shape else None


def _all_close(*args: Any, **kwargs: Any) -> Tensor:
    return torch.isclose(*args, **kwargs).all()


def can_check(recorder: Recorder) -> bool:
    """Whether a call could be taken back from here, and the model would not just catch the error."""
    if recorder.is_nested or is_transforming() or running_autograd_node() is not None:
        return False
    if recorder.sources.would_catch():
        return False
    written = [root.tensor for root in recorder.written & recorder.inputs]
    if not all(item.is_static for item in written):
        return False
    if sum(item.bytes_at({}) for item in written) > _MOST_UNDONE_BYTES:
        return False
    unchecked = takewhile(lambda op: op.name != CHECK, reversed(recorder.ops))
    kernels = (op for op in Block((), tuple(unchecked)).walk() if op.is_kernel)
    return not any(facts(op).opaque for op in kernels if not op.name.startswith(("aten.", "lastuse")))


def record_check(recorder: Recorder, condition: Any, truth: bool) -> bool:
    """Record an assertion that `condition` has this `truth`, and say whether that was done.

    It is not if there is no condition, if its value is known, or if this line has made too many.
    """
    if condition is None:
        return False
    with recorder.recording():
        condition = recorder.swapped(condition, [])
        if isinstance(condition, Tensor):
            is_known = recorder.literals.covers(_aten.is_nonzero.default, [condition])  # type: ignore[list-item]
            if is_known or condition.form.type.numel != 1:  # type: ignore[attr-defined]
                return False
        recorder.checks[recorder.source] += 1
        if recorder.checks[recorder.source] > _MOST_REPEATS:
            return False
        recorder.builder().do(CHECK, recorder.argument(condition), truth, str(recorder.source))
    return True
