"""Numbers of bytes, to and from text."""

from __future__ import annotations

import re
from fractions import Fraction
from numbers import Integral

from lastuse.errors import UsageError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b|bytes?)?", re.IGNORECASE | re.ASCII)


def parse_bytes(size: object, what: str = "size") -> int:
    """Read an `int`, or text such as "64MiB". `MB` is 10**6; `MiB` and `M` are 2**20."""
    if isinstance(size, Integral) and not isinstance(size, bool):
        if int(size) < 0:
            raise UsageError(f"the {what} cannot be negative, but is {size}")
        return int(size)
    match = _SIZE.fullmatch(size.strip()) if isinstance(size, str) else None
    if match is None:
        raise UsageError(
            f"cannot read {size!r} as a {what}: give a whole number of bytes that is not negative, "
            'or text such as "64MiB", "1.5 GB" or "512m"'
        )
    number, prefix, suffix = match.groups()
    base = 1000 if (suffix or "").lower() == "b" else 1024
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * base**power)


def parse_memory(memory: object) -> int | str | None:
    """Read a limit on memory, which is a size, "auto" or None."""
    if memory is None:
        return None
    if isinstance(memory, str) and memory.strip().lower() == "auto":
        return "auto"
    try:
        return parse_bytes(memory, "limit on memory")
    except UsageError as error:
        raise UsageError(f'{error}; "auto" and None are limits too') from None


def format_bytes(count: float) -> str:
    """Format bytes in the largest binary unit that leaves a whole part."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(count) >= 1 << power:
            return f"{count / (1 << power):.{2 if power > 20 else 1}f} {unit}"
    return f"{int(count)} B"
