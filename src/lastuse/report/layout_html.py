"""A page that draws a layout, address against time. It is one file, and loads nothing."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from lastuse.placement.buffers import Buffer, height, lower_bound
from lastuse.report.pages import render, write_page

_EXACT_IN_JAVASCRIPT = 2**53


def write_layout_html(
    path: str | os.PathLike[str],
    buffers: Sequence[Buffer],
    offsets: Sequence[int],
    ids: Sequence[str],
    *,
    title: str,
    capacity: int | None = None,
) -> None:
    """Write a page that draws buffers at their offsets."""
    bound = lower_bound(buffers)
    figures = {"Height": height(buffers, offsets), "Lower bound": bound}
    if capacity is not None:
        figures["Capacity"] = capacity
    columns = {
        "label": list(ids),
        "lower": _exact(buffer.lower for buffer in buffers),
        "upper": _exact(buffer.upper for buffer in buffers),
        "size": _exact(buffer.size for buffer in buffers),
        "offset": _exact(offsets),
    }
    write_page(path, render("layout.html", title=title, figures=figures, columns=columns))


def _exact(numbers: Iterable[int]) -> list[int | str]:
    return [number if abs(number) < _EXACT_IN_JAVASCRIPT else str(number) for number in numbers]
