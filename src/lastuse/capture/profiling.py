"""Install, pause and restore Python's profiling hook, through which `Listener` sees each call."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class listener_paused:
    """A context that takes the hook off for work that runs none of the model's code, which is then faster."""

    def __enter__(self) -> None:
        self._hook = sys.getprofile()
        if type(self._hook) is types.MethodType:  # and not cProfile's
            sys.setprofile(None)

    def __exit__(self, *error: object) -> None:
        if type(self._hook) is types.MethodType:
            sys.setprofile(self._hook)


@contextmanager
def profiling(hook: Callable[..., None] | None) -> Iterator[None]:
    """Install a profiling hook inside the block, and then put back the one that was there."""
    outer: Any = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(outer if callable(outer) else None)
        if hasattr(outer, "enable"):  # cProfile's, which only it can put back
            outer.enable()


def profile_again(frame: FrameType, hook: Callable[..., None]) -> None:
    """Put back a hook that is about to raise, before any `finally` or `except` runs. Python drops it.

    A tracing function does that, which Python calls as the exception reaches `frame` or its caller.
    """
    tracer = sys.gettrace()
    earlier = [(item, item.f_trace) for item in (frame, frame.f_back) if item is not None]

    def resume(*event: Any) -> None:
        for item, function in earlier:
            item.f_trace = function
        sys.settrace(tracer)
        sys.setprofile(hook)

    for item, _ in earlier:
        item.f_trace = resume
    sys.settrace(resume)
