"""MiniMalloc's CSV format."""

from __future__ import annotations

import csv
import os
from collections.abc import Sequence

from lastuse.placement.buffers import Buffer


def write_csv(
    path: str | os.PathLike[str],
    buffers: Sequence[Buffer],
    ids: Sequence[str] | None = None,
    offsets: Sequence[int] | None = None,
) -> None:
    """Write a problem, with its layout if `offsets` is given."""
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["id", "lower", "upper", "size", "alignment", *(["offset"] if offsets else [])])
        for index, buffer in enumerate(buffers):
            row = [ids[index] if ids else index, buffer.lower, buffer.upper, buffer.size, buffer.alignment]
            writer.writerow([*row, *([offsets[index]] if offsets else [])])
