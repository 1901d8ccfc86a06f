"""A bounded folder of byte strings by key, which processes share without a lock.

An entry is written whole or not at all, and carries a digest of its key and its contents. One that is
damaged, or a folder that cannot be used, is the same as a miss.
"""

from __future__ import annotations

import os
import re
import zlib
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from lastuse.errors import UsageError
from lastuse.support.files import replacing

_DIGEST_BYTES = 32
_OWN_NAME = re.compile(
    r"[0-9a-f]{64}\.entry|\.lastuse-[0-9a-f]{32}\.tmp"
)  # a killed process leaves its draft


class FileCache:
    """A cache of byte strings in `folder`. Beyond `most_bytes`, the least recently used are deleted."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes

    def get(self, key: str) -> bytes | None:
        """The value under a key, or None if it is missing or damaged."""
        path = self._path(key)
        try:
            if not path.is_file() or path.stat().st_size > self._most_bytes:
                return None
            data = path.read_bytes()
        except OSError:
            return None
        digest, packed = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        if digest != _digest(path, packed):
            return None
        with suppress(OSError):
            os.utime(path)
        return zlib.decompress(packed)

    def put(self, key: str, value: bytes) -> None:
        """Store a value, if the folder can be written."""
        path, packed = self._path(key), zlib.compress(value, 1)
        with suppress(OSError, UsageError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(_digest(path, packed) + packed)
            self._trim()

    def _path(self, key: str) -> Path:
        return self._folder / f"{sha256(key.encode()).hexdigest()}.entry"

    def _trim(self) -> None:
        files: list[tuple[int, int, Path]] = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):  # another process is trimming too
                if _OWN_NAME.fullmatch(path.name):
                    status = path.stat()
                    files.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > self._most_bytes:
                path.unlink(missing_ok=True)


def _digest(path: Path, packed: bytes) -> bytes:
    return sha256(path.name.encode() + packed).digest()
