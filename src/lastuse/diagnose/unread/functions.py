"""Stepping in around custom autograd Functions, whose calls no mode sees."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from lastuse.diagnose.unread.recorder import GENERATED_PREFIX, METADATA_KEY, NodeRecorder
from lastuse.internals import CUSTOM_FUNCTION_APPLY, is_tracing, never_compiled
from lastuse.support.patching import patched

_OWNER, _NAME = CUSTOM_FUNCTION_APPLY


@never_compiled
def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Where it stands behind `Function.apply`, it also catches a `swish = Swish.apply` bound earlier."""
    result = getattr(super(_OWNER, function), _NAME)(*args, **kwargs)
    recorder = NodeRecorder.innermost()
    if recorder is None or recorder.paused or torch.compiler.is_compiling() or is_tracing():
        return result
    if not function.__name__.startswith(GENERATED_PREFIX):  # the operator's call has better names
        recorder.record(result, {**_by_parameter(function, args), **kwargs})
    return result


def _by_parameter(function: Any, args: Sequence[Any]) -> dict[str, object]:
    try:
        parameters = list(inspect.signature(function.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    takes_ctx = function.setup_context is torch.autograd.Function.setup_context
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][takes_ctx:]
    names += [f"input_{index}" for index in range(len(names), len(args))]
    return dict(zip(names, args, strict=False))


def _around_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    def backward(ctx: Any, *gradients: Any) -> Any:
        recorder, record = _metadata(ctx).get(METADATA_KEY, (None, None))
        if record is None or record.closed:
            return original(ctx, *gradients)
        with recorder:  # a backward may run a forward again, as reentrant checkpointing does
            return record.run_backward(lambda: original(ctx, *gradients))

    return backward


def _metadata(ctx: Any) -> dict[str, Any]:
    try:
        return dict(ctx.metadata)
    except RuntimeError:  # a `ctx` that has outlived its graph
        return {}


_BACKWARDS = {
    name: _around_backward(getattr(BackwardCFunction, name))
    for name in ("apply", "apply_boxed")
    if hasattr(BackwardCFunction, name)
}


@contextmanager
def around_functions() -> Iterator[None]:
    """Show the audit each forward and backward of a custom function inside the block."""
    with ExitStack() as patches:
        patches.enter_context(patched(_OWNER, _NAME, classmethod(_apply)))
        for name, backward in _BACKWARDS.items():
            patches.enter_context(patched(BackwardCFunction, name, backward))
        yield
