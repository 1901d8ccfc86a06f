"""The entry into a program from Python, the limit on its recursion, and the reporting of its errors."""

from __future__ import annotations

import traceback
from collections.abc import MutableSequence
from typing import Any

import torch

from lastuse.errors import Error, ProgramError
from lastuse.internals import untracked
from lastuse.ir.nodes import Op
from lastuse.refcount.cycles import COLLECTOR
from lastuse.refcount.heap import SUSPECTS
from lastuse.refcount.objects import Code, call
from lastuse.support.recursion import ALLOWANCE

# Calls in progress, not counting tail calls.
MAX_DEPTH = 1 << 21

# An engine that recurses in Python calls `deepen` whenever its depth is a multiple of this.
DEPTH_STEP = 32

_FAILED_AT = "_lastuse_failed_at"
_FRAMES_WORTH_SHOWING = 50
_FRAMES_A_FOREIGN_CALL = 4


def enter(code: Code, args: list[Any], cursor: MutableSequence[int], may_cycle: bool) -> Any:
    """Call `code`, while holding the turn. It takes over `args`, which hold no refs unless `may_cycle`."""
    with ALLOWANCE, torch.no_grad(), untracked():
        try:
            return call(code, args, cursor, 1)
        except BaseException as error:
            forget_frames(error)
            if not isinstance(error, Exception) or not _needs_a_place(error):
                raise
            raise _with_place(error) from error
        finally:
            if SUSPECTS:
                COLLECTOR.finish(may_cycle)


def deepen(depth: int, limit: int, frames_a_call: int) -> None:
    """Raise Python's recursion limit for a call at `depth`, or fail if that passes `limit`."""
    if depth >= limit:
        raise too_deep(limit)
    ALLOWANCE.widen((depth + 2 * DEPTH_STEP) * frames_a_call)


def call_foreign(code: Code, args: list[Any], cursor: MutableSequence[int], depth: int) -> Any:
    """Call into another engine from one that keeps its own stack, and so does not `deepen`."""
    ALLOWANCE.widen((depth + 2 * DEPTH_STEP) * _FRAMES_A_FOREIGN_CALL)
    return call(code, args, cursor, depth + 1)


def too_deep(limit: int) -> ProgramError:
    """Make the error for a recursion that has passed its limit."""
    return ProgramError(f"recursion passed the limit of {limit:,} calls in progress; does it have an end?")


def note_failure(error: BaseException, op: Op | None, depth: int) -> None:
    """Record a frame that `error` passes. The first is where it happened."""
    if op is not None:
        vars(error).setdefault(_FAILED_AT, op)
    if depth > _FRAMES_WORTH_SHOWING:
        error.__traceback__ = None


def forget_frames(error: BaseException) -> None:
    """Clear the frames that an exception has passed, so that it keeps no tensors alive."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        seen.append(link)
        traceback.clear_frames(link.__traceback__)
        link = link.__cause__


def _needs_a_place(error: Exception) -> bool:
    """Errors that a caller may catch by their class, such as an extern's `BudgetError`, pass as they are."""
    return isinstance(error, ProgramError) or not isinstance(error, Error)


def _with_place(error: Exception) -> ProgramError:
    op = vars(error).get(_FAILED_AT)
    place = "" if op is None else f"{op.source}: "
    if isinstance(error, ProgramError):
        return ProgramError(f"{place}{error}")
    return ProgramError(f"{place}{_subject(op)} failed: {str(error) or type(error).__name__}")


def _subject(op: Op | None) -> str:
    if op is not None and op.name == "extern":
        return f"@{op.args[0].name}"
    if op is not None and op.name == "overwrite":
        return str(op.args[0])
    return op.name if op is not None and op.is_kernel and not op.name.startswith("py.") else "the program"
