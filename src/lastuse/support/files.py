"""Write a file whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lastuse.errors import UsageError


def as_path(path: object) -> Path:
    """Convert a user's argument to a `Path`, or raise `UsageError`."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise UsageError(f"expected the path of a file, but got {path!r}")
    return Path(os.fsdecode(path))


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a new file, which takes the place of `path` once the block has ended without an error."""
    target = Path(os.path.realpath(as_path(path)))
    draft = target.parent / f".lastuse-{uuid.uuid4().hex}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise UsageError(
                f"cannot write {path}: it is a {'folder' if target.is_dir() else 'special file'}"
            )
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
