"""Run a function of tensors and integers on stand-ins, and give what it does as IR. No data is read."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic

from lastuse.capture import overrides
from lastuse.capture.checks import recording_checks
from lastuse.capture.disguises import numbers_as_numbers
from lastuse.capture.environment import Environment
from lastuse.capture.fast_paths import as_in_eager
from lastuse.capture.functions import FunctionMode, Questions
from lastuse.capture.generators import idle_operations, recording_generators
from lastuse.capture.recorder import Recorder
from lastuse.capture.sources import Line, Sources, failing_line
from lastuse.capture.stand_ins import StandIn, dispatches_itself
from lastuse.capture.substitution import Substitution
from lastuse.capture.symbols import NotSymbolic, Symbols
from lastuse.errors import CaptureError
from lastuse.internals import (
    IS_PARAMETER,
    DisableTorchFunction,
    enable_python_dispatcher,
    gradient_hooks,
    no_autocast,
    no_modes,
    run_backward,
    symbol_source,
    symbolic_config,
)
from lastuse.ir.checker import size_bindings
from lastuse.ir.nodes import Block, Var
from lastuse.ir.types import SizeType

Ties = Sequence[Sequence[tuple[int, int | None]]]  # sets of equal sizes: an input and its dimension, if any
_LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
)


@dataclass(frozen=True)
class Input:
    """An input of the traced function: an integer, which varies, or a tensor, whose `varying` do.

    The function reaches a tensor of the model's `state` by itself, and is not handed that.
    """

    name: str
    example: Any
    varying: frozenset[int] = frozenset()
    is_state: bool = False


@dataclass(frozen=True)
class TraceOptions:
    """The options with which a function is traced."""

    is_training: bool = False
    meta_device: str = "meta"  # where tensors on the meta device are taken to be
    module_paths: Mapping[int, str] = field(default_factory=dict)
    ties: Ties = ()
    is_fixed: bool = False  # what could vary is taken at its value
    says_compiling: bool = False  # the answer of `torch.compiler.is_compiling`
    python_forms: bool = False  # composite operators run in torch's Python forms, which fix fewer sizes


@dataclass(frozen=True)
class Traced:
    """A traced function. The block's parameters are the inputs, then the `constants`."""

    block: Block
    constants: tuple[torch.Tensor, ...]
    symbols: Symbols
    held: Mapping[Var, int]
    log: list[Hashable] | None  # the function's calls, if anything could vary
    questions: Questions


class Tracer:
    """One run of a function. It is handed this object, whose `inputs` are stand-ins and symbolic integers."""

    def __init__(self, inputs: Sequence[Input], options: TraceOptions) -> None:
        self._given, self.options = inputs, options
        self._environment = Environment()
        self.recorder = Recorder(
            self._environment, Sources(sys._getframe(1), options.module_paths), options.meta_device
        )
        self.recorder.may_fix_sizes = options.python_forms
        self._varies = any(item.varying or isinstance(item.example, int) for item in inputs)
        self.functions = FunctionMode(self.recorder, options.is_training, logs=self._varies)
        self._compiling = overrides.Compiling(options.says_compiling)
        self.inputs: list[Any] = []
        self._params: list[Var] = []
        self._tied = {place: tie[0] for tie in options.ties for place in tie}
        self._sizes: dict[tuple[int, int | None], Any] = {}

    @property
    def sizes_vary(self) -> bool:
        """Whether any size is a symbol in this run."""
        return self._varies and not self.options.is_fixed

    @property
    def has_data(self) -> bool:
        """Whether the inputs are real, unlike those of a model that is only being estimated."""
        with DisableTorchFunction():
            return not any(getattr(item.example, "is_meta", False) for item in self._given)

    def run(self, function: Callable[[Tracer], list[Any]]) -> Traced:
        """Trace the function, or raise `TracingFailed`. A tracer runs once."""
        recorder = self.recorder
        self._environment.on_unknown = recorder.note_unknown
        default_dtype = torch.get_default_dtype()
        try:
            with _quiet(), symbolic_config.patch(backed_size_oblivious=True), recorder.inference.mode:  # type: ignore[attr-defined]
                with DisableTorchFunction():
                    self.inputs = [self._input(at, item) for at, item in enumerate(self._given)]
                with self._modes():
                    results = function(self)
                if recorder.failure:
                    raise recorder.failure[0]
                with recorder.recording():
                    self._check_inputs()
                    return self._finish(recorder.argument(recorder.swapped(results, [])))
        except Exception as error:
            torch.set_default_dtype(default_dtype)  # the model may have been stopped before it put that back
            raise TracingFailed(
                *(recorder.failure or (error, failing_line(error))),
                asked_if_compiling=self._compiling.was_asked,
            ) from error
        finally:
            # What is left has cycles, which must not hold the model or its arguments.
            for item in self.inputs:
                if isinstance(item, StandIn):
                    item.original = None
            for part in (recorder, self.functions):
                vars(part).clear()
            self._environment.forget()
            self._given = ()

    @contextmanager
    def _modes(self) -> Iterator[None]:
        managers: list[Any] = [
            torch.enable_grad() if self.options.is_training else torch.no_grad(),
            torch.autograd.set_multithreading_enabled(False),
            overrides.through_autograd(self.functions),
            overrides.without_dynamo(),
            self._compiling.answering(),
            as_in_eager(),
            numbers_as_numbers(),
            self.recorder,
            self.functions,
            recording_generators(self.recorder),
            recording_checks(self.recorder),
        ]
        if self.options.python_forms:
            managers.append(enable_python_dispatcher())
        with ExitStack() as stack:
            for manager in managers:
                stack.enter_context(manager)
            yield

    def _input(self, at: int, item: Input) -> Any:
        recorder, example = self.recorder, item.example
        if isinstance(example, int):
            size = self._size(at, None, example)
            self._params.append(Var(item.name, SizeType(recorder.translator.size(size))))
            return size
        if item.varying:
            shape = [
                self._size(at, dim, size) if dim in item.varying else size
                for dim, size in enumerate(example.shape)
            ]
            order = sorted(range(example.dim()), key=_dense_order(example))
            form = recorder.inference.dense(shape, order, example.dtype, recorder.device_of(example))
        else:
            form = recorder.form_like(example)
        self._params.append(Var(item.name, form.type))
        made = recorder.param(form, self._params[-1])
        made.requires_grad_(example.requires_grad)
        made.number, vars(made)[IS_PARAMETER] = -1 - at, isinstance(example, torch.nn.Parameter)
        if item.is_state:
            self.functions.swap(example, made)
        else:
            made.missed = set()
        return made

    def _size(self, at: int, dim: int | None, value: int) -> Any:
        place, environment = self._tied.get((at, dim), (at, dim)), self._environment
        if self.options.is_fixed:
            return value
        if place not in self._sizes:
            source = symbol_source(f"input{at}_{dim}")
            if dim is None:
                self._sizes[place] = environment.create_unspecified_symint_and_symbol(
                    value, source, DimDynamic.DYNAMIC
                )
            else:
                symbol = environment.create_symbol(value, source, DimDynamic.DYNAMIC)
                self._sizes[place] = environment.create_symintnode(symbol, hint=value, source=source)
        return self._sizes[place]

    def gradients(self, results: Sequence[Any], given: Sequence[Any]) -> dict[int, torch.Tensor]:
        """Run backward. Returns the gradient of each input that gets one, by its position."""
        wanted = [(at, item) for at, item in enumerate(self.inputs) if getattr(item, "requires_grad", False)]
        results = self.functions.swapped(tuple(results))
        # Code that no function mode sees, such as a scripted function, has differentiated real tensors.
        state = {id(item.example): at for at, item in enumerate(self._given) if item.is_state}
        for leaf in (item for item in leaves_behind(results) if not isinstance(item, StandIn)):
            if id(leaf) not in state or dispatches_itself(type(leaf)) or gradient_hooks(leaf):
                raise CaptureError(f"it trains a {type(leaf).__name__} that cannot be an input of a program")
            wanted.append((state[id(leaf)], leaf))
        if not wanted or not results:
            return {}
        with no_autocast():
            found = run_backward(results, given, [item for _, item in wanted])
        gradients: dict[int, torch.Tensor] = {}
        for (at, _), gradient in zip(wanted, found, strict=True):
            if gradient is not None:
                gradients[at] = gradients[at] + gradient if at in gradients else gradient
        return gradients

    def _check_inputs(self) -> None:
        """What was done to a stand-in itself, and not to its elements, would not reach the real tensor."""
        for at, (item, made, var) in enumerate(zip(self._given, self.inputs, self._params, strict=True)):
            if not isinstance(made, StandIn):
                continue
            for name in sorted(made.missed or ()):
                if name in vars(item.example):
                    raise CaptureError(
                        f"it reads the attribute {name} of {item.name}; pass that as an argument"
                    )
                self.functions.questions.attributes.append((at, name))
            if item.is_state and gradient_hooks(made):
                raise CaptureError(f"it gives {item.name} a gradient hook, which a planned call would not")
            if made.root is not var or made.form.type != var.type:
                raise CaptureError(
                    f"it changes the shape or the .data of {item.name} in place; use copy_, or a new tensor"
                )
            if made.is_leaf and made.grad is not None:
                raise CaptureError(
                    f"it calls backward(), which gives {item.name} a gradient; use torch.autograd.grad"
                )
            if item.is_state and made.is_leaf and made.requires_grad != item.example.requires_grad:
                raise CaptureError(f"it changes whether {item.name} requires a gradient")

    def _finish(self, results: tuple[Any, ...]) -> Traced:
        recorder = self.recorder
        recorder.assert_assumptions()
        idle = idle_operations(recorder.ops, results)
        counts = [0, *accumulate(op not in idle for op in recorder.ops)]
        params = (*self._params, *(var for var, _ in recorder.constants))
        block = Block(params, tuple(op for op in recorder.ops if op not in idle), results)
        if block.free:
            raise CaptureError("a tensor that is made inside cond or a loop is used outside it")
        symbols, solved = recorder.translator.finish()
        substitution = Substitution(solved)
        block = substitution.block(block) if solved else block
        if symbols.example.keys() - size_bindings(block.params[: len(self._params)]).keys():
            raise NotSymbolic("a size is not that of any one dimension")
        return Traced(
            block,
            tuple(tensor for _, tensor in recorder.constants),
            symbols,
            {
                substitution.renamed.get(var, var): counts[min(at, len(counts) - 1)]
                for var, at in recorder.lifetimes.held().items()
            },
            self.functions.log,
            self.functions.questions,
        )


class TracingFailed(Exception):
    """The exception that carries the `error` at which tracing failed, and the model's `line`."""

    def __init__(self, error: BaseException, line: Line, asked_if_compiling: bool) -> None:
        super().__init__(str(error))
        self.error, self.line, self.asked_if_compiling = error, line, asked_if_compiling


def leaves_behind(results: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The tensors to which a backward from the results would give a `.grad`."""
    seen, pending = set(), [result.grad_fn for result in results]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if isinstance(variable := getattr(node, "variable", None), torch.Tensor):
                yield variable


def _dense_order(tensor: torch.Tensor) -> Callable[[int], int]:
    """The key that puts the dimensions in the order of a dense copy."""
    with no_modes():
        strides = torch.empty_like(tensor, device="meta").stride()
    return lambda dim: -strides[dim]


@contextmanager
def _quiet() -> Iterator[None]:
    """Torch's own complaints are silenced in this thread: a failure is reported once, as a `CaptureError`."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(is_of_another_thread)
            stack.callback(logger.removeFilter, is_of_another_thread)
        yield
