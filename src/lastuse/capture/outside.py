"""The calls by which a model reads from outside its Python objects: the clock, files, the system, threads.

Few guards can follow it there, so most of them end the capture.
"""

from __future__ import annotations

import datetime
import io
import multiprocessing.pool
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from lastuse.support.user_code import Origin, origin_of

_NOT_AGAIN = "which a planned call would not do again"
_PYTHON_GENERATOR = random.random.__self__  # type: ignore[attr-defined]
_PYTHON_DRAW = "the model draws from Python's random numbers; draw from torch's instead"
_SEEDS = random.Random.seed.__code__  # by the system's random numbers, if it is given no seed
_SYSTEM = sys.modules[os.name]
_HARMLESS = frozenset({"fspath", "getpid", "cpu_count", "get_terminal_size", "_path_normpath", "sleep"})
_PRESENT = frozenset({"now", "utcnow", "today"})
HANDING_OVER = frozenset(
    function.__code__
    for function in (
        threading.Thread.start,
        ThreadPoolExecutor.submit,
        ProcessPoolExecutor.submit,
        multiprocessing.pool.Pool._check_running,  # type: ignore[attr-defined]
    )
)
# Questions about the process or the thread, which a guard can ask again.
NATIVE_QUESTIONS = frozenset((threading.get_ident, os.getpid, torch.is_anomaly_enabled))
PYTHON_QUESTIONS: dict[CodeType, Callable[[], Any]] = {
    function.__code__: function
    for function in (threading.current_thread, getattr(torch.distributed, "is_initialized", None))
    if function is not None
}
TO_ANOTHER_THREAD = f"the model hands work to another thread or process, {_NOT_AGAIN}"


def refusal_of(frame: FrameType, function: Any) -> str | None:
    """Why a capture cannot go on if `frame` calls this native function.

    An installed library's modules may ask the system and read the clock: they do so for their own ends.
    """
    owner, name = getattr(function, "__self__", None), function.__name__
    if owner is _PYTHON_GENERATOR or (
        name == "seed" and frame.f_code is _SEEDS and frame.f_locals["a"] is None
    ):
        return _PYTHON_DRAW
    if type(owner) is torch.Generator:
        return (
            f"the model calls a generator's {name}(); use torch.manual_seed or torch.random.fork_rng instead"
        )
    if owner is time or (name in _PRESENT and (owner is datetime.datetime or owner is datetime.date)):
        what, caller = "reads the clock", _caller_of_library(frame)
    elif owner is _SYSTEM:
        what, caller = f"asks the system, by os.{name}()", caller_outside_stdlib(frame)
    elif function is open or function is np.fromfile:
        what, caller = "opens a file", _caller_of_library(caller_outside_stdlib(frame))
    elif name.startswith("read") and issubclass(type(owner), io.IOBase):
        what, caller = "reads a file", _caller_of_library(caller_outside_stdlib(frame))
    else:
        return None
    if name in _HARMLESS or origin_of(caller) is not Origin.USER:
        return None
    return f"the model {what}, {_NOT_AGAIN}"


def _caller_of_library(frame: FrameType) -> FrameType:
    """The frame that called the library's functions, or `torch.load`, in which `frame` runs."""
    while frame.f_back and (
        origin_of(frame) is Origin.LIBRARY or frame.f_globals.get("__name__") == "torch.serialization"
    ):
        frame = caller_outside_stdlib(frame.f_back)
    return frame


def caller_outside_stdlib(frame: FrameType) -> FrameType:
    """The innermost frame that is neither of the standard library nor of NumPy."""
    while frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != "numpy" and package not in sys.stdlib_module_names:
            break
        frame = frame.f_back
    return frame
