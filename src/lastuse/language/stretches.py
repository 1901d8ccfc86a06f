"""The running of a straight stretch of a program as a planned model."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from lastuse.capture.capture import Target
from lastuse.engines import load
from lastuse.engines.linker import Linker
from lastuse.errors import CaptureError
from lastuse.internals import has_kernel, schema_of
from lastuse.ir.nodes import Argument, Function, Op, Program
from lastuse.ir.sizes import is_symbolic
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.settings import Settings
from lastuse.ops.resolve import overload
from lastuse.passes.release import release

# Without a budget, a stretch with fewer bytes of input than this is not worth its planning or its guards.
_LEAST_BYTES = 64 << 10


def can_plan(op: Op) -> bool:
    """Return whether an operation can be part of a stretch, which it can if it goes through torch's
    dispatcher.
    """
    known = overload(op.name)
    if known is None or schema_of(known).is_mutable or not has_kernel(known):
        return False
    return not _has_symbols((*op.args, *op.kwargs.values()))


def _has_symbols(argument: Argument) -> bool:
    return any(map(_has_symbols, argument)) if isinstance(argument, tuple) else is_symbolic(argument)


class _TracingLinker(Linker):
    """A linker that calls each operator from a frame with the program's line, which a capture records."""

    def kernel(self, op: Op) -> Callable[..., Any]:
        code = _FORWARD.__code__.replace(co_filename=op.source.file, co_firstlineno=op.source.line)
        return partial(types.FunctionType(code, {}), overload(op.name))


_FORWARD = lambda function, /, *args, **kwargs: function(*args, **kwargs)  # noqa: E731 - it must be one line


class PlannedStretch:
    """A stretch, planned for the shapes that it meets. `last` is shared by the stretches of a program."""

    def __init__(self, function: Function, settings: Settings, always: bool, last: list[Dispatcher]) -> None:
        main = load(_TracingLinker(Program({"main": release(function)})), "aot")
        single = len(function.body.results) == 1

        def as_written(*inputs: Any) -> Any:
            results = main.entry(list(inputs), [0], 1)
            return (results,) if single else results

        self._as_written, self._always, self._last = as_written, always, last
        self.dispatcher = Dispatcher(
            Target(as_written, (), names=tuple(var.name for var in function.body.params)), settings
        )
        self._can_capture = True

    def prepare(self, inputs: Sequence[Any]) -> None:
        """Plan now. Inputs that the stretch cannot take are left for the call to report."""
        with torch.no_grad(), suppress(CaptureError):
            self.dispatcher.prepare(tuple(inputs), {})
            self._last[:] = [self.dispatcher]

    def __call__(self, *inputs: Any) -> Any:
        if not self._can_capture or not (self._always or _bytes(inputs) >= _LEAST_BYTES):
            return self._as_written(*inputs)
        try:
            prepared = self.dispatcher.prepare(inputs, {})
        except CaptureError:
            results = self._as_written(*inputs)  # a kernel that refuses these inputs says so here
            if self.dispatcher.settings.budget is not None:
                raise
            self._can_capture = False
            return results
        self._last[:] = [self.dispatcher]
        return prepared.run()


def _bytes(inputs: Sequence[Any]) -> int:
    return sum(item.numel() * item.element_size() for item in inputs if isinstance(item, torch.Tensor))
