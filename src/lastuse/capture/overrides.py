"""Replacements for the functions of torch that no mode sees. They act in the capturing thread alone."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lastuse.capture.functions import FunctionMode
from lastuse.capture.pause import is_paused
from lastuse.internals import CUSTOM_FUNCTION_APPLY, RUN_BACKWARD, dynamo_callback
from lastuse.support.patching import patched


@contextmanager
def overridden(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Have this thread's calls of a function or a method go to `replacement`, with the original first."""
    original, threads = getattr(owner, name), [threading.get_ident()]

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() in threads and not is_paused():
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    with patched(owner, name, call):
        try:
            yield
        finally:
            threads.clear()  # an import may have kept `call`


@contextmanager
def through_autograd(functions: FunctionMode) -> Iterator[None]:
    """Give stand-ins to custom functions, and to the Python code that runs during backward."""
    (owner, name), thread = CUSTOM_FUNCTION_APPLY, threading.get_ident()

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and not is_paused():
            args, kwargs = functions.swapped((args, kwargs))
        return getattr(super(owner, cls), name)(*args, **kwargs)

    def run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        with functions:
            return original(*args, **kwargs)

    with patched(owner, name, classmethod(apply)), overridden(*RUN_BACKWARD, run_backward):
        yield


@contextmanager
def without_dynamo() -> Iterator[None]:
    """Run functions as they were written, where `torch.compile` has wrapped them as `torch.cond` does."""

    def compile_(original: Any, model: Any = None, **options: Any) -> Any:
        return (lambda function: function) if model is None else model

    with overridden(torch, "compile", compile_), overridden(*dynamo_callback(), lambda *_: None):
        yield


class Compiling:
    """The answer that a model gets when it asks whether it is being compiled, and whether it has asked."""

    def __init__(self, answer: bool) -> None:
        self.answer, self.was_asked = answer, False

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Answer `is_compiling` and `is_exporting` inside the block."""

        def answer(original: Any) -> bool:
            self.was_asked = True
            return self.answer

        with (
            overridden(torch.compiler, "is_compiling", answer),
            overridden(torch.compiler, "is_exporting", answer),
        ):
            yield
