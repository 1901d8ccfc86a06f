"""The kernels of a program's assertions."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from lastuse.errors import CheckFailed
from lastuse.ir.checks import AFTER_CHECKS, CHECK


class _Passed(threading.local):
    """The number of checks that have held in this thread."""

    count = 0


PASSED = _Passed()


def check(value: Any, truth: bool, place: str) -> None:
    """Raise `CheckFailed` unless `value`, a number or a tensor of one element, has the expected truth."""
    if bool(value) != truth:
        raise CheckFailed(f"the model's check at {place} has failed")
    PASSED.count += 1


def after_checks(host: Any) -> Any:
    """Return the host. Operations that read it from here depend on every earlier check."""
    return host


KERNELS: dict[str, Callable[..., Any]] = {CHECK: check, AFTER_CHECKS: after_checks}
