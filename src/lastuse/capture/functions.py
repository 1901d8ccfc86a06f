"""The function mode through which the model's Python reaches the recorder.

The model keeps its real tensors, so other threads can go on calling it. In the capturing thread each torch
function is given their stand-ins instead. Where nothing is differentiated it runs below autograd, so that
operators such as `linear` and attention reach the recorder whole.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lastuse.capture.control_flow import record_control_flow
from lastuse.capture.pause import is_paused
from lastuse.capture.profiling import listener_paused
from lastuse.capture.recorder import Recorder
from lastuse.capture.replacements import (
    REPLACEMENTS,
)
from lastuse.capture.sources import is_models
from lastuse.capture.stand_ins import StandIn, dispatches_itself
from lastuse.capture.symbols import SYMBOLIC
from lastuse.capture.trees import is_value
from lastuse.devices.settings import is_autocasting
from lastuse.errors import CaptureError
from lastuse.internals import (
    CUSTOM_FUNCTION_CALL,
    NO_TORCH_FUNCTION,
    HigherOrderOperator,
    below_autograd,
    is_transforming,
    saved_tensor_hooks,
    version_getter,
)
from lastuse.support.user_code import Origin, origin_of

# The kinds of function that are written in C. They call no Python code but a subclass's, and hooks.
_NATIVE = {type(item) for item in (torch.add, Tensor.add, Tensor.__getitem__, Tensor.shape.__get__)}  # type: ignore[attr-defined]
_BACKWARD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_GEOMETRY = frozenset({Tensor.stride, Tensor.is_contiguous, Tensor.storage_offset, version_getter})


@dataclass
class Questions:
    """What the model's Python has asked about its arguments, and tensors made from them, besides sizes."""

    strides: bool = False
    offsets: bool = False
    attributes: list[tuple[int, str]] = field(default_factory=list)  # an input, and a name that it lacked


class FunctionMode(TorchFunctionMode):
    """The torch function mode of one capture.

    `log` has the model's calls, with each variable size at its value, to compare two captures by.
    """

    def __init__(self, recorder: Recorder, is_training: bool, logs: bool) -> None:
        super().__init__()
        self.recorder, self._is_training = recorder, is_training
        self.log: list[Hashable] | None = [] if logs else None
        self.questions = Questions()
        self.touched: set[int] = set()  # the `id` of each real tensor that has been swapped
        self._stand_ins: dict[int, StandIn] = {}  # by the `id` of the real tensor
        self._originals: dict[int, Tensor] = {}

    def swap(self, real: Tensor, stand_in: StandIn) -> None:
        """From now on, pass `stand_in` to torch's functions in the place of `real`.

        A subclass with behaviour of its own is swapped only when it reaches an operator.
        """
        self.recorder.stand_ins[id(real)], stand_in.original = stand_in, real
        if _is_passive(type(real)):
            self._stand_ins[id(real)], self._originals[id(stand_in)] = stand_in, real

    def swapped(self, item: Any) -> Any:
        """Replace each of the model's tensors in an argument by its stand-in."""
        cls = type(item)
        if cls is tuple or cls is list:
            return cls([self.swapped(part) for part in item])
        if cls is dict:
            return {key: self.swapped(part) for key, part in item.items()}
        if (stand_in := self._stand_ins.get(id(item))) is None:
            return item
        self.touched.add(id(item))
        return stand_in

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_paused():
            return function(*args, **(kwargs or {}))
        if function in _GEOMETRY and is_models(frame := sys._getframe(1)):
            self._note_question(function, self.swapped(args[0]), frame)
        if type(function) not in _NATIVE or not all(map(_is_passive, types)) or saved_tensor_hooks():
            return self._logged(function, args, kwargs)
        with listener_paused():
            return self._logged(function, args, kwargs)

    def _note_question(self, function: Any, tensor: Tensor, frame: FrameType) -> None:
        """A library that asks whether a tensor is contiguous only chooses between a view and a copy."""
        if function == version_getter:
            error = CaptureError(
                "the model reads a tensor's _version, which a planned call would not do again"
            )
            self.recorder.note_failure(error)
            raise error
        if function is Tensor.storage_offset:
            self.questions.offsets = True
        elif getattr(tensor, "original", None) is None:
            self.questions.strides |= function is Tensor.stride or origin_of(frame) is Origin.USER

    def _logged(self, function: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = self.swapped(args), self.swapped(kwargs) if kwargs else {}
        described = None if self.log is None else at_example((args, tuple(kwargs.items())))
        try:
            result = self._call(function, args, kwargs)
        except (RuntimeError, CaptureError) as error:
            self.recorder.note_failure(error)
            raise
        if self.log is not None:
            self._note(self.log, function, described, result)
        return self._originals.get(id(result), result)

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(function, HigherOrderOperator) and function.name() != CUSTOM_FUNCTION_CALL:
            with self:
                return record_control_flow(self.recorder, function, args, kwargs)
        if (replacement := REPLACEMENTS.get(function)) is not None:
            function, args = replacement, (self.recorder, function, *args)
        needs_autograd = self._is_training or torch.is_grad_enabled() or function in _BACKWARD
        # Autocast has rules for the parts of some operators, and not for the whole.
        if needs_autograd or is_autocasting() or is_transforming():
            return function(*args, **kwargs)
        with below_autograd():
            return function(*args, **kwargs)

    def _note(self, log: list[Hashable], function: Any, arguments: Hashable, result: Any) -> None:
        """Questions, such as for a size, are left out: only what their answers lead to matters."""
        tensors = [
            item
            for item in (result if isinstance(result, tuple | list) else [result])
            if isinstance(item, Tensor)
        ]
        for tensor in tensors:
            if isinstance(tensor, StandIn):
                tensor.number = len(log)
            log.append(at_example(tensor.shape))
        if tensors or result is None:
            log.append((getattr(function, "__qualname__", None) or str(function), arguments))


def at_example(item: Any) -> Hashable:
    """Describe a value for the log, as it would be if no size varied."""
    cls = type(item)
    if cls is StandIn:
        return Tensor, item.number
    if isinstance(item, tuple | list):
        return tuple([at_example(part) for part in item])
    if cls in SYMBOLIC:
        return at_example(item.node.hint)
    if cls is slice:
        return slice, at_example((item.start, item.stop, item.step))
    if cls is float:
        return f"{item:.12g}"
    return item if is_value(item) else None


@cache
def _is_passive(cls: Any) -> bool:
    handler = getattr(cls.__torch_function__, "__func__", cls.__torch_function__)
    return handler in (NO_TORCH_FUNCTION, Tensor.__torch_function__.__func__) and not dispatches_itself(cls)  # type: ignore[attr-defined]
