"""Keep a model whole when the file that its weights are in is overwritten.

Just before the file is written, it is copied to a scratch file, and the model reads that from then on. An
audit hook sees Python open the file, and torch's own writers, which open it from C++, are wrapped. Either can
refuse the write if there is no room for the copy. A lease, where one is to be had, sees all other writers.
"""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

from lastuse.errors import UsageError
from lastuse.internals import NATIVE_FILE_WRITERS, never_compiled
from lastuse.memory import direct, scratch_files
from lastuse.memory.files import File
from lastuse.memory.mappings import can_map
from lastuse.support.patching import patch_for_good
from lastuse.support.units import format_bytes

_COPIED_BYTES = 2 << 20
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
# The audit events that change a file, and which of their arguments name one.
_EVENTS: dict[str, tuple[int, ...]] = {"open": (0,), "os.truncate": (0,), "os.utime": (0,)}
if os.name == "nt":  # where an open file cannot lose its name
    _EVENTS |= {"os.remove": (0,), "os.rename": (0, 1)}

_lock = threading.RLock()
_protected: dict[weakref.ref[File], os.stat_result] = {}


def protect(file: File) -> None:
    """See that a file keeps its bytes for its readers, for as long as `file` lives."""
    _watch_writers()
    file.hold_weights()
    status = os.fstat(file.descriptor)
    _protected[weakref.ref(file, _protected.pop)] = status
    if not file.take_lease(_folder_for(file)) and _is_open_for_writing(status):
        _move_to_copy(file)  # a write through that descriptor would come unannounced


@cache
def _watch_writers() -> None:
    sys.addaudithook(_on_audit_event)
    for owner, name in NATIVE_FILE_WRITERS:
        patch_for_good(owner, name, _announcing(getattr(owner, name)))


@never_compiled
def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and _protected and (event != "open" or args[2] & _WRITING):
        for position in _EVENTS[event]:
            _before_writing(args[position])


def _announcing(write: Callable[..., Any]) -> Callable[..., Any]:
    """`write` is a method that may be given the name of a file."""

    @wraps(write)
    def announced(self: Any, *args: Any, **kwargs: Any) -> Any:
        for item in (*args, *kwargs.values()):
            if isinstance(item, str | bytes):
                _before_writing(item)
        return write(self, *args, **kwargs)

    return announced


def _before_writing(path: Any) -> None:
    """`path` may also be a descriptor. A file is known by its inode, and so through any link."""
    try:
        target = os.stat(path)
    except (OSError, ValueError, TypeError):  # a new file, or an argument that the writer will refuse
        return
    for reference, status in _protected.copy().items():
        if os.path.samestat(status, target) and (file := reference()) is not None:
            _move_to_copy(file)


def _move_to_copy(file: File) -> None:
    with _lock:
        if file.is_copy or not file.is_unchanged():
            return
        folder = _folder_for(file)
        try:
            with tempfile.TemporaryFile(dir=folder) as copy:
                for offset in range(0, file.size, _COPIED_BYTES):
                    copy.write(file.read(offset, _COPIED_BYTES))
                    copy.flush()
                    if file.is_direct:
                        direct.evict(copy.fileno())
                file.check_unchanged()
                file.move_to(copy.fileno())
        except OSError as error:
            raise UsageError(
                f"a model's weights are in {file.name}, so it needs a copy of {format_bytes(file.size)} "
                f"before it can be written, and {folder} cannot take that ({error.strerror}); write "
                "another file, or set LASTUSE_SPILL_DIR to a folder with room"
            ) from None


def _folder_for(file: File) -> Path:
    """That of scratch files where there are any, and else the file's own."""
    if sys.platform == "linux" and can_map():
        with suppress(UsageError):
            return scratch_files.usable_folder()
    return file.folder


def _is_open_for_writing(status: os.stat_result) -> bool:
    """By this process. Windows has no list of descriptors."""
    if not os.path.isdir("/dev/fd"):
        return False
    import fcntl

    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # closed meanwhile
            is_same = os.path.samestat(os.fstat(descriptor), status)
            if is_same and fcntl.fcntl(descriptor, fcntl.F_GETFL) & _WRITING:
                return True
    return False
