"""Capture one call of a model as a function of its arguments and its state. The model is left as it was."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from lastuse.analysis.aliases import Aliases
from lastuse.capture.containers import Container
from lastuse.capture.effects import Effect, SetUp, applied_for_good
from lastuse.capture.functions import Questions
from lastuse.capture.listening import Listener
from lastuse.capture.reachable import ATOMS
from lastuse.capture.run import Donation, Run, Target
from lastuse.capture.sources import Line, failing_line
from lastuse.capture.specs import Immutable, Instance, Same, Spec, Tuple, leaf_paths, parts_in
from lastuse.capture.state import StateGuard
from lastuse.capture.stray_changes import BeyondSurvey
from lastuse.capture.survey import Survey
from lastuse.capture.symbols import FillsCache, FixesSizes, NotSymbolic, Symbols
from lastuse.capture.tracing import Input, Ties, Traced, TraceOptions, Tracer, TracingFailed
from lastuse.capture.trees import Flattened
from lastuse.errors import CaptureError, Error
from lastuse.internals import DataDependentOutputException
from lastuse.ir.checks import end_of_checks
from lastuse.ir.nodes import Block, Var
from lastuse.ops.table import TorchOperators
from lastuse.support.collector import collecting_rarely

__all__ = ["LOCK", "Capture", "Checks", "Donation", "Target", "Ties", "Varying", "capture", "is_capturing"]

Varying = Mapping[int, frozenset[int]]  # for some leaves, their dimensions that vary; none for an integer

# Capturing stands in for some of torch's functions, so one thread does it at a time.
LOCK = threading.RLock()


class _Nesting(threading.local):
    """How many captures this thread is inside."""

    depth = 0


_local = _Nesting()


def is_capturing() -> bool:
    """Whether this thread is inside a capture."""
    return _local.depth > 0


class Checks(NamedTuple):
    """A program's assertions, and what it may have changed by the last of them."""

    total: int
    written: tuple[int, ...]  # the positions of inputs
    draws: bool


@dataclass(frozen=True, eq=False)
class Capture:
    """One call of a model as a program, with all that is needed to stand in for the model.

    The block's parameters are the arguments' leaves in `passed`, the state's tensors, and the constants.
    Its results are the leaves of `result_spec`, a gradient for each leaf in `seeds`, then the gradients of
    the parameters in `trained`. Backward starts with the operations that make the seeds' gradients, empty.
    `result_spec` describes the model's result together with the values of the `effects`.
    """

    block: Block
    symbols: Symbols
    passed: tuple[int, ...]
    state: StateGuard
    constants: tuple[torch.Tensor, ...]
    result_spec: Spec
    effects: tuple[Effect, ...]
    donations: tuple[Donation, ...]
    trained: tuple[int, ...]
    held: Mapping[Var, int] = field(default_factory=dict)  # until when eager would hold each variable
    seeds: tuple[int, ...] = ()
    questions: Questions = field(default_factory=Questions)

    @cached_property
    def checks(self) -> Checks | None:
        """The program's assertions, or None if it has none.

        A random draw after the last one counts, since it need not wait for a check.
        """
        count = end_of_checks(self.block.ops)
        if not count:
            return None
        aliases = Aliases(self.block, TorchOperators(measure=False))
        firsts = (aliases.writers.get(var, [count])[0] for var in self.block.params)
        return Checks(
            sum(facts.checks for facts in aliases.facts),
            written=tuple(at for at, first in enumerate(firsts) if first < count),
            draws=any(facts.ordered and not facts.checks for facts in aliases.facts),
        )


def capture(target: Target, arguments: Flattened, varying: Varying, ties: Ties = ()) -> Capture:
    """Capture one call, with the sizes in `varying` as symbols and those in each of the `ties` as one.

    Raises `NotSymbolic` or `FillsCache` where only a capture for fixed sizes might work.
    """
    with LOCK, torch.inference_mode(False), collecting_rarely():
        _local.depth += 1
        try:
            return _capture_once_set_up(lambda: _capture_with_caches(target, arguments, varying, ties))
        except Exception as raised:
            if varying and isinstance(raised, TracingFailed) and isinstance(raised.error, FillsCache):
                raise FillsCache(str(raised)) from None
            if varying:
                raise NotSymbolic(str(raised)) from None
            error, line = (
                (raised.error, raised.line)
                if isinstance(raised, TracingFailed)
                else (raised, failing_line(raised))
            )
            if isinstance(error, Error) and not isinstance(error, CaptureError):
                raise error from None
            raise _explained(error, line) from error
        finally:
            _local.depth -= 1


def _capture_once_set_up(attempt: Callable[[], Capture]) -> Capture:
    """A model that sets itself up in its first call, as by installing hooks, is captured in its second."""
    try:
        return attempt()
    except TracingFailed as failure:
        if not isinstance(failure.error, SetUp):
            raise
        changes = failure.error.changes
    with applied_for_good(changes):
        return attempt()


def _capture_with_caches(target: Target, arguments: Flattened, varying: Varying, ties: Ties) -> Capture:
    """A model that stores tensors beyond the survey, as in a library's cache, gets a wider one."""
    try:
        return _capture(target, arguments, varying, ties, ())
    except TracingFailed as failure:
        if not isinstance(failure.error, BeyondSurvey):
            raise
        more = failure.error.containers
    return _capture(target, arguments, varying, ties, more)


def _needs_value(error: BaseException | None) -> bool:
    """Whether the error, or one that caused it, says that code asked for a value which depends on data."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
            return True
        seen.add(id(error))
        error = error.__cause__
    return False


def _explained(error: BaseException, line: Line) -> CaptureError:
    if isinstance(error, CaptureError) and error.place:  # of a capture inside this one
        return CaptureError(str(error), error.reason, error.place)
    if isinstance(error, CaptureError):
        reason, advice = str(error), ""
    elif _needs_value(error):
        reason = "Python code needs the value of a tensor"
        advice = "\nTo keep such a branch in the program, write it with torch.where or torch.cond."
    else:
        first = next((text for text in str(error).splitlines() if text.strip()), "")
        reason = f"{type(error).__name__}: {first[:400]}"
        advice = "\nCheck that the same call works in eager PyTorch."
    message = f"cannot capture the model: {reason}\n  at {line.shown}{advice}"
    return CaptureError(message, reason.partition("\n")[0], line.place)


def _capture(
    target: Target, arguments: Flattened, varying: Varying, ties: Ties, more: Sequence[tuple[Container, str]]
) -> Capture:
    roots = (*target.roots, *_kept_by(arguments.spec))
    everything = Survey(roots, more)
    passed = tuple(
        at for at, leaf in enumerate(arguments.leaves) if isinstance(leaf, torch.Tensor) or at in varying
    )
    names = _leaf_names(arguments.spec, target.names)
    inputs = [Input(names[at], arguments.leaves[at], varying.get(at, frozenset())) for at in passed]
    inputs += [Input(*pair, is_state=True) for pair in zip(everything.names, everything.tensors, strict=True)]
    tied = [[(passed.index(at), dim) for at, dim in tie] for tie in ties]

    def trace(options: TraceOptions, checked: Run | None = None) -> tuple[Traced, Run]:
        run = Run(
            target,
            arguments,
            passed,
            everything,
            checked.listener if checked else Listener(everything, roots),
        )
        return Tracer(inputs, options).run(run), run

    traced, run = _trace(
        trace, TraceOptions(target.is_training, target.meta_device, everything.modules, tied)
    )
    return _pruned(traced, run, everything, StateGuard(everything, run.listener.reads, run.findings))


def _kept_by(spec: Spec) -> list[Any]:
    """What the arguments share with their copies, on which the model runs: classes, keys and functions."""
    found: list[Any] = []
    for part in parts_in(spec):
        if isinstance(part, Instance):
            found += [part.cls, *(key for key, _ in part.items)]
        elif isinstance(part, Same):
            found.append(part.item)
        elif isinstance(part, Tuple | Immutable):
            found.append(part.cls if isinstance(part, Tuple) else part.value)
    return list({id(item): item for item in found if type(item) not in ATOMS}.values())


def _trace(trace: Callable[..., tuple[Traced, Run]], options: TraceOptions) -> tuple[Traced, Run]:
    """The model first runs as in eager, and is told that it is compiled only if it needs to be.

    What it did with variable sizes must be what it does with fixed ones: it can tell them apart in ways
    that leave no condition behind.
    """
    while True:
        try:
            traced, run = trace(options)
            break
        except TracingFailed as failure:
            if isinstance(failure.error, FixesSizes):
                options = replace(options, python_forms=True)
            elif failure.asked_if_compiling and _needs_value(failure.error) and not options.says_compiling:
                options = replace(options, says_compiling=True)
            else:
                raise
    if traced.log is not None and traced.log != trace(replace(options, is_fixed=True), run)[0].log:
        raise NotSymbolic("the model does something else when its sizes are fixed")
    return traced, run


def _leaf_names(spec: Spec, positional: Sequence[str]) -> dict[int, str]:
    names: dict[int, str] = {}
    for leaf, path in leaf_paths(spec):
        kind, key, *rest = path.split(".")
        first = key if kind == "1" else positional[int(key)] if int(key) < len(positional) else f"arg{key}"
        names.setdefault(leaf, ".".join([first, *rest]))
    return names


def _pruned(traced: Traced, run: Run, everything: Survey, state: StateGuard) -> Capture:
    """Keep as state only what `state` has. Other tensors that the program reads become constants."""
    block, count = traced.block, len(run.passed)
    by_id = dict(zip(map(id, everything.tensors), block.params[count:], strict=False))
    params: list[Var] = [*block.params[:count], *(by_id.pop(id(tensor)) for tensor in state.tensors)]
    used = {*(var for op in block.ops for var in op.uses), *block.returned}
    unwatched = [tensor for tensor in everything.tensors if by_id.get(id(tensor)) in used]
    params += [*(by_id[id(tensor)] for tensor in unwatched), *block.params[count + len(everything.tensors) :]]
    if run.target.is_training and any(tensor.requires_grad for tensor in traced.constants):
        raise CaptureError(
            "the loss reads a trainable tensor that lastuse cannot find from the model; make it a parameter"
        )
    positions = {var: at for at, var in enumerate(params)}
    # An input cannot be given up while the call may still be taken back.
    unchecked = {var for op in block.ops[: end_of_checks(block.ops)] for var in op.results}
    return Capture(
        Block(tuple(params), block.ops, block.results),
        traced.symbols,
        run.passed,
        state,
        (*unwatched, *traced.constants),
        run.result_spec,
        run.effects,
        tuple(item for item in run.donations if block.results[item.result] not in unchecked),
        tuple(positions[block.params[at]] for at in run.trained),
        traced.held,
        run.seeds,
        traced.questions,
    )
