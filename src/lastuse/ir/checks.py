"""The operator that asserts one of a model's own tests, whose other outcome only raises an error.

    if x.isnan().any():            found = any(isnan(x))
        raise ValueError(...)      check(found, false, "model.py:12")

A check may be reordered with random draws. Every other effect that a caller could see stays on its side of
the check. `after_checks(host)` returns the host, for operations that must also run after every check.
"""

from __future__ import annotations

from collections.abc import Sequence

from lastuse.ir.nodes import Op

CHECK, AFTER_CHECKS = "lastuse.check", "lastuse.after_checks"


def end_of_checks(ops: Sequence[Op]) -> int:
    """Return the position after the last check, or 0 if there is none."""
    return max((at + 1 for at, op in enumerate(ops) if op.name == CHECK), default=0)
