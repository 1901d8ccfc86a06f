"""Shared libraries from C++: those that came in the wheel, or else builds in a cache that processes share."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

from lastuse.errors import Error
from lastuse.support import available
from lastuse.support.progress import say, waiting
from lastuse.support.user_code import warn

Library = TypeVar("Library")

SHIPPED = Path(__file__).parents[1] / "built"  # `./run wheel` puts the libraries here
_FLAGS = ("-std=c++20", "-O2", "-shared", "-fPIC")
# Python's own functions are found when a library is loaded, which macOS allows only if it is told.
_LINK_FLAGS = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()
_RETRY_SECONDS = 24 * 3600
_first_build = threading.Lock()  # taken for good by the one that is announced

# With these GCC takes up to a third less memory, and half as much time again. The library is the same.
_FRUGAL_FLAGS = ("--param", "ggc-min-expand=20", "--param", "ggc-min-heapsize=32768")
_AMPLE_BYTES = 2 << 30  # with this much free and no limit, all compilers can run side by side
_LEFT_BYTES = 16 << 20  # what a compiler leaves of the room
_USUAL_COMPILER_BYTES = 160 << 20
# What a compiler says if it was killed, or ran out of memory or disk. The next attempt may do better.
_PASSING = re.compile(
    "killed|terminated|out of memory|memory exhausted|cannot allocate|bad_alloc|no space left", re.IGNORECASE
)
_limit_bytes: int | None = None


class BuildError(Error):
    """The error for a compiler that is missing or has failed."""


class NoRoomToBuild(BuildError):
    """The error for a compiler that would take the process over its limit, or its container's."""

    def __init__(self, compiler_bytes: int) -> None:
        super().__init__(
            "there is too little memory to compile its C++ now; run `lastuse build` once where there is "
            "more, as in a Dockerfile"
        )
        self.compiler_bytes = compiler_bytes


class OptionalLibrary(Generic[Library]):
    """A library that lastuse can do without. A call gives it, built and loaded if need be, or else None.

    `on_failure` hears why there is none. Only a build that had no room is tried again, once it has.
    """

    def __init__(
        self, load: Callable[[], Library], on_failure: Callable[[BuildError], None], is_wanted: bool = True
    ) -> None:
        self.loaded: Library | None = None
        self.failure: BuildError | None = None
        self._load, self._on_failure, self._lock = load, on_failure, threading.Lock()
        self._is_wanted = is_wanted

    @property
    def is_due(self) -> bool:
        """Whether a call would try to load it."""
        if isinstance(self.failure, NoRoomToBuild):
            return _has_room(self.failure.compiler_bytes)
        return self._is_wanted and self.loaded is None and self.failure is None

    def __call__(self) -> Library | None:
        if self.is_due:
            with self._lock:
                if self.is_due:
                    self._attempt()
        return self.loaded

    def _attempt(self) -> None:
        try:
            self.loaded, self.failure = self._load(), None
        except BuildError as error:
            error.__traceback__ = error.__cause__ = error.__context__ = None  # they hold the caller's frames
            self.failure = error
            self._on_failure(error)


def share_limit(limit_bytes: int | None) -> None:
    """Make every later compiler fit under this limit together with the process, as a container counts."""
    global _limit_bytes
    _limit_bytes = limit_bytes


@dataclass(frozen=True)
class CppSource:
    """The C++ of one library, and how to compile it. `LASTUSE_CXXFLAGS` adds flags to every build."""

    name: str
    text: str
    flags: Sequence[str] = ()  # they follow the source on the command line
    fits: str = ""  # what a build works with and nothing else, such as one release of torch
    folders: Sequence[str] = ()  # `-I` and `-L` flags. Where those files lie makes no other build
    compiler_bytes: int = _USUAL_COMPILER_BYTES

    def load(self) -> ctypes.CDLL:
        """Load the wheel's build if it works here, or else the cache's, which is made if need be."""
        for path in self._shipped():
            with suppress(OSError):  # as when this system's C library is older
                return ctypes.CDLL(str(path))
        path = self._cached()
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"cannot load {path}: {error}") from error

    def build(self) -> None:
        """See that there is a build, without loading it: it may be for another CPU."""
        if not self._shipped():
            self._cached()

    @property
    def _all_flags(self) -> tuple[str, ...]:
        return *self.flags, *_LINK_FLAGS, *shlex.split(os.environ.get("LASTUSE_CXXFLAGS", ""))

    @property
    def _stem(self) -> str:
        identity = [self.text, *_FLAGS, *self._all_flags, self.fits, sys.platform, platform.machine()]
        return f"{self.name}-{hashlib.sha256(chr(0).join(identity).encode()).hexdigest()[:20]}"

    def _shipped(self) -> list[Path]:
        return sorted(SHIPPED.glob(f"{self._stem}-*.so"))

    def _cached(self) -> Path:
        """Machines with different C libraries may share the cache, so each has a file of its own."""
        path = cache_directory() / f"{self._stem}-{''.join(platform.libc_ver())}.so"
        try:
            if _is_whole(path):
                return path
            compiler = _compiler()
            failure = path.with_suffix(f".{_fingerprint(compiler)}.failed")
            _raise_recent(failure)
            with waiting("compiling C++"), _turn_to_build(path):
                _raise_recent(failure)  # of the process that had the lock
                if not _is_whole(path):
                    command = _within_room(compiler, self.compiler_bytes)
                    _build(command, self.text, [*self.folders, *self._all_flags], path, failure)
        except OSError as error:
            raise BuildError(f"cannot build {path}: {error}") from error
        return path


@contextmanager
def _turn_to_build(path: Path) -> Iterator[None]:
    """Wait for whoever builds `path`, and where memory is short for every other compiler too."""
    from filelock import FileLock

    one_at_a_time = nullcontext() if _room() is None else FileLock(path.with_name("compiler.lock"))
    with FileLock(path.with_suffix(".lock")), one_at_a_time:
        yield


def with_headers(source: Path, seen: set[Path] | None = None) -> str:
    """Read a C++ file with its own headers written out, so that a change in any makes a new build."""
    seen = set() if seen is None else seen
    if source in seen:
        return ""
    seen.add(source)
    text = source.read_text(encoding="utf-8").replace("#pragma once", "")
    return re.sub(r'#include "(.+)"', lambda found: with_headers(source.with_name(found[1]), seen), text)


@cache
def notice(message: str) -> None:
    """Tell the user of a fallback, once a process."""
    warn(f"lastuse: {message}")


@cache
def cache_directory() -> Path:
    """The folder for builds: `LASTUSE_CACHE_DIR`, or the user's cache.

    If that is not writable, it is a temporary one.
    """
    import platformdirs

    path = Path(os.environ.get("LASTUSE_CACHE_DIR") or platformdirs.user_cache_dir("lastuse"))
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError:
        notice(f"{path} is not writable, so each process builds anew; set LASTUSE_CACHE_DIR to keep builds")
        return Path(_private_directory().name)
    return path


@cache
def _private_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="lastuse-", ignore_cleanup_errors=True)


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _is_whole(path: Path) -> bool:
    """Loading a library that was cut short kills the process, so each has its digest beside it."""
    try:
        return path.with_suffix(".sha256").read_text(errors="replace") == _digest(path)
    except FileNotFoundError:
        return False


def _compiler() -> list[str]:
    chosen = os.environ.get("CXX")
    for command in [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if command and shutil.which(command[0]):
            return command
    raise BuildError(
        "no C++ compiler was found; install g++ or clang++, set CXX, or install a wheel that `./run wheel` "
        "made with this torch and Python"
    )


def _room() -> int | None:
    """The memory that a compiler may take, or None if that is ample."""
    if sys.platform != "linux":
        return None
    free = available.free_bytes()
    if _limit_bytes is not None:
        return min(free, _limit_bytes - available.resident().anonymous) - _LEFT_BYTES
    return free - _LEFT_BYTES if free < _AMPLE_BYTES else None


def _has_room(compiler_bytes: int) -> bool:
    return (room := _room()) is None or compiler_bytes <= room


def _within_room(compiler: Sequence[str], compiler_bytes: int) -> Sequence[str]:
    """The command of a compiler that fails rather than take more than the room, whatever it was to need."""
    if (room := _room()) is None:
        return compiler
    if compiler_bytes > room:
        raise NoRoomToBuild(compiler_bytes)
    frugal = _FRUGAL_FLAGS if room < 2 * compiler_bytes else ()
    return ["/bin/sh", "-c", f'ulimit -S -d {room >> 10}; exec "$@"', "sh", *compiler, *frugal]


def _say_why() -> None:
    if _first_build.acquire(blocking=False):
        say(f"compiling its C++ into {cache_directory()}, which takes some seconds and is done once")


def _raise_recent(failure: Path) -> None:
    """A failure is kept for a day, or until the compiler changes, so that other processes need not wait."""
    if failure.exists() and time.time() - failure.stat().st_mtime < _RETRY_SECONDS:
        complaint = failure.read_text(encoding="utf-8", errors="replace")
        raise BuildError(f"the C++ compiler failed (delete {failure} to try again today): {complaint}")


def _fingerprint(compiler: Sequence[str]) -> str:
    program = Path(shutil.which(compiler[0]) or compiler[0]).resolve()
    return hashlib.sha256(repr((compiler, program, program.stat().st_mtime_ns)).encode()).hexdigest()[:8]


def _build(compiler: Sequence[str], source: str, flags: Sequence[str], path: Path, failure: Path) -> None:
    _say_why()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        code, library = Path(folder, "source.cpp"), Path(folder, "library.so")
        code.write_text(source, encoding="utf-8")
        command = [*compiler, *_FLAGS, str(code), "-o", str(library), *flags]
        in_english = os.environ | {"LC_ALL": "C"}
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=in_english)
        if done.returncode or not library.exists():
            complaint = done.stderr.strip()[-2000:]
            if not 0 <= done.returncode < 128 or _PASSING.search(complaint):  # a shell adds 128 to a signal
                raise BuildError(f"the C++ compiler was stopped; `lastuse build` tries again: {complaint}")
            failure.write_text(complaint, encoding="utf-8")
            raise BuildError(f"the C++ compiler failed: {complaint}")
        library.replace(path)
    path.with_suffix(".sha256").write_text(_digest(path))
