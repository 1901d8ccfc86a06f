"""The calls by which a model writes to a file, a log, a socket or a queue.

A planned call would skip them, so a capture stops just before the first, and the call runs as Python.
"""

from __future__ import annotations

import asyncio
import builtins
import io
import logging
import mmap
import multiprocessing.connection
import multiprocessing.queues
import os
import pickle
import queue
import socket
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from lastuse.capture.stand_ins import UnknownText
from lastuse.errors import CaptureError

_SYSTEM = sys.modules[os.name]
_TO_A_FILE, _TO_A_SOCKET, _TO_A_QUEUE = "writes to a file", "sends to a socket", "puts something in a queue"
# Functions written in Python that do harm before they reach a native one that writes.
_PYTHON_WRITERS = {
    queue.Queue.put.__code__: _TO_A_QUEUE,
    asyncio.Queue.put_nowait.__code__: _TO_A_QUEUE,
    multiprocessing.queues.Queue.put.__code__: _TO_A_QUEUE,
    multiprocessing.queues.JoinableQueue.put.__code__: _TO_A_QUEUE,
    multiprocessing.queues.SimpleQueue.put.__code__: _TO_A_QUEUE,
    multiprocessing.connection.Connection.send.__code__: _TO_A_SOCKET,
    torch.save.__code__: _TO_A_FILE,
    traceback.print_stack.__code__: "prints",
    traceback.print_exc.__code__: "prints",
}
ASKS_LEVEL = logging.Logger.isEnabledFor.__code__
HANDLES_RECORD = logging.Logger.handle.__code__
RECORDS_WARNING = warnings.WarningMessage.__init__.__code__
_NATIVE_WRITERS = frozenset(
    "print dump syslog write writelines writev pwrite truncate tofile writerow writerows "
    "send sendall sendto sendmsg put put_nowait".split()
)


class WritesOutput(CaptureError):
    """The error for a model that writes something out."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the model {what}, which a planned call would not do again")


def native_write(function: Any) -> str | None:
    """Say in words what a native function writes out, or give None if it writes nothing."""
    name = getattr(function, "__name__", None)
    if name not in _NATIVE_WRITERS:
        return None
    owner = getattr(function, "__self__", None)
    if name == "print" and owner is builtins:  # whatever a program has put in its place
        return "prints"
    if name.startswith("put"):
        return _TO_A_QUEUE if isinstance(owner, queue.SimpleQueue) else None
    if name.startswith("send"):
        return _TO_A_SOCKET if isinstance(owner, socket.socket) else None
    if name == "dump":
        return _TO_A_FILE if function is pickle.dump else None
    is_file = owner is _SYSTEM or isinstance(owner, io.IOBase | mmap.mmap)
    return _TO_A_FILE if is_file or name in ("syslog", "tofile", "writerow", "writerows") else None


def python_write(frame: FrameType) -> str | None:
    """Say the same of the Python function that `frame` has entered."""
    if frame.f_code.co_name == "write":  # as of a notebook's standard output
        stream = frame.f_locals.get("self")
        if stream is sys.stdout or stream is sys.stderr or isinstance(stream, io.IOBase):
            return _TO_A_FILE
    return _PYTHON_WRITERS.get(frame.f_code)


def is_in_memory(stream: Any) -> bool:
    """Whether it is a buffer such as code makes to build a text in, and not in place of a standard stream."""
    return type(stream) in (io.StringIO, io.BytesIO) and stream is not sys.stdout and stream is not sys.stderr


def is_handled(logger: logging.Logger, level: int) -> bool:
    """Whether a record that the logger lets through would reach a handler or a filter."""
    handlers: list[logging.Handler] = []
    source: logging.Logger | None = logger
    while source is not None:
        handlers += source.handlers
        source = source.parent if source.propagate else None
    if not handlers and logging.lastResort:
        handlers.append(logging.lastResort)
    takers = (item for item in handlers if level >= item.level and type(item) is not logging.NullHandler)
    return bool(logger.filters) or any(takers)


def withdraw_warning(frame: FrameType) -> bool:
    """Withdraw the warning that `frame` is about to record if it lacks a value, and say whether it did."""
    key = _warning_key(frame)
    if UnknownText.TEXT not in key[0]:
        return False
    for registry in _registries(frame):
        registry.pop(key, None)
    return True


def is_repeated(frame: FrameType) -> bool:
    """Whether Python would give that warning again. It has noted any other as given by now."""
    key = _warning_key(frame)
    return not any(key in registry for registry in _registries(frame))


def strict_filters() -> str:
    """The filters that could repeat a warning or make it an error, with those that come before them."""
    filters = warnings.filters
    strict = [at for at, item in enumerate(filters) if item[0] in ("error", "always", "all")]
    return repr(filters[: strict[-1] + 1]) if strict else ""


def _warning_key(frame: FrameType) -> tuple[str, type, int]:
    given = frame.f_locals
    return str(given["message"]), given["category"], given["lineno"]


def _registries(frame: FrameType) -> Iterator[dict[Any, Any]]:
    """Where Python may have noted a warning, whatever its `stacklevel`."""
    for caller, _ in traceback.walk_stack(frame):
        yield caller.f_globals.get("__warningregistry__", {})
    yield vars(sys).get("__warningregistry__", {})
