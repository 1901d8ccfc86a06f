"""How much memory the process holds, and how much more its control group or the machine would give it."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lastuse.errors import UsageError

# How torchrun, Open MPI, MPICH and Slurm say how many of a job's processes share this machine.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE",
)  # fmt: skip


class Resident(NamedTuple):
    """The process's resident set, in bytes. gVisor does not tell the two apart, and calls all anonymous."""

    anonymous: int
    in_files: int


class _Version(NamedTuple):
    """The names that one version of control groups has for its files."""

    folder: str
    limits: tuple[str, ...]
    usage: str
    cached: tuple[str, ...]  # the lines of `memory.stat` that the kernel can take back


_FIRST = _Version(
    "memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)
_SECOND = _Version("", ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))


def resident() -> Resident:
    """Read the process's resident set. Off Linux this raises `UsageError`."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as status:
            _, total, in_files = map(int, status.read().split()[:3])
    except FileNotFoundError:
        raise UsageError(
            "a limit on memory needs Linux, which says what a process holds; use budget= here"
        ) from None
    return Resident((total - in_files) * mmap.PAGESIZE, in_files * mmap.PAGESIZE)


def status_bytes(field: str) -> int:
    """Read a size from this process's status, such as `VmRSS` or its high-water mark `VmHWM`."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def local_ranks() -> int:
    """The number of this job's processes on the machine."""
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    return max(int(next(filter(str.isdecimal, counts), 1)), 1)


def free_bytes(root: Path = Path("/")) -> int:
    """The bytes that the machine and each control group above the process still leave free.

    `root` holds proc and sys.
    """
    return max(min(_fields(root / "proc/meminfo")["MemAvailable:"] << 10, *_free_in_groups(root), 1 << 62), 0)


def _free_in_groups(root: Path) -> Iterator[int]:
    """A container sees its own group at the top, whatever path the process is said to have."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version, group = _FIRST if controllers else _SECOND, Path(path.lstrip("/"))
        for place in (group, *group.parents):
            yield from _free_in(root / "sys/fs/cgroup" / version.folder / place, version)


def _free_in(folder: Path, version: _Version) -> Iterator[int]:
    """In the first version, a container learns of a limit on a group above it only from `memory.stat`."""
    texts = [(folder / name).read_text().strip() for name in version.limits if (folder / name).exists()]
    if limits := [int(text) for text in texts if text.isdigit()]:
        statistics = _fields(folder / "memory.stat")
        limit = min(*limits, statistics.get("hierarchical_memory_limit", limits[0]))
        cached = sum(statistics.get(key, 0) for key in version.cached)
        yield limit - int((folder / version.usage).read_text()) + cached


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
