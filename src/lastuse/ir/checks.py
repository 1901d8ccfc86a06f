"""A test of the model's whose other outcome only raises an error, as an assertion in a program.

    if x.isnan().any():            found = any(isnan(x))
        raise ValueError(...)      check(found, false, "model.py:12")

A check waits for no random draw, and holds none up. All else that a caller could see keeps its place before
or after it. `after_checks(host)` gives the host to operations that must wait too.
"""

from __future__ import annotations

from collections.abc import Sequence

from lastuse.ir.nodes import Op

CHECK, AFTER_CHECKS = "lastuse.check", "lastuse.after_checks"


def end_of_checks(ops: Sequence[Op]) -> int:
    """The position after the last check, or 0 if there is none."""
    return max((at + 1 for at, op in enumerate(ops) if op.name == CHECK), default=0)
