"""Checks on the files that a command is to write."""

from __future__ import annotations

import os
from pathlib import Path

from lastuse.errors import UsageError


def check_destinations(file: Path, destinations: list[Path]) -> None:
    """Raise `UsageError`, before any work is done, if a result could not be written."""
    taken = [file]
    for path in destinations:
        for other in taken:
            if _is_same_file(path, other):
                raise UsageError(f"writing {path} would overwrite {other}: choose another name")
        if os.path.isdir(path):
            raise UsageError(f"cannot write {path}: it is a folder")
        if not os.path.isdir(path.parent):
            raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
        taken.append(path)


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
