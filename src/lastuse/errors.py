"""Every error that lastuse raises on purpose."""

from __future__ import annotations


class Error(Exception):
    """The base of all of lastuse's errors."""


class UsageError(Error, ValueError, TypeError):
    """An argument that cannot be used. It is also each built-in error that a caller might expect."""


class CaptureError(Error):
    """The model cannot be turned into one program.

    `reason` says why in a line, and `place` is the `file:line` at fault, if that is known.
    """

    def __init__(self, message: str, reason: str | None = None, place: str | None = None) -> None:
        super().__init__(message)
        self.reason, self.place = reason or message.partition("\n")[0], place


class LossError(UsageError):
    """A loss cannot be differentiated, whether it is captured or not."""


class UnsupportedCall(CaptureError, UsageError):
    """A call has an argument or a result that no program can stand for."""


class CheckFailed(Error, AssertionError, RuntimeError, ValueError):
    """A check in a program has failed. A caller sees this only where the model's Python is not at hand."""


class BudgetError(Error):
    """No plan fits. `smallest` is a budget, in bytes, that works.

    The message is a line with the `reason`, and then any `details`, such as what is alive at the peak.
    """

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        self.smallest = smallest
        self.reason, _, self.details = message.partition("\n")


class ProgramError(Error):
    """A program is malformed, or failed as it ran."""


class PlacementError(Error):
    """No layout was found. `proved` is true if none exists, and false if time ran out."""

    def __init__(self, message: str, proved: bool = False) -> None:
        super().__init__(message)
        self.proved = proved


class UnusedInputError(Error):
    """A strict audit found a tensor that is kept but never read."""


class FormatError(Error):
    """A file is not in the format that it should have."""
