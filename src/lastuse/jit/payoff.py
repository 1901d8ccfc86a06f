"""Whether another capture of a model is likely to pay for the time that it takes.

A capture that has served one call is a debt of 1, and one that has served ten a debt of a tenth. Once the
debts have piled up, compiling gets a small share of the time, and calls without a capture run as Python.
While those are the most, a capture that serves again proves nothing, so all the time spent counts.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_SOME_DEBT, _MOST_DEBT = 8, 18  # the first is enough where it has taken `_NOTICEABLE_SECONDS`
_NOTICEABLE_SECONDS = 2
_REMEMBERED = 128  # captures
_SHARE = 1 / 32  # of the time, which compiling may take even if it never pays
_LARGER = 2  # a call whose arguments are this many times larger than any so far may well need a plan


@dataclass
class Account:
    """What one capture has cost, with its plans, and what it has served."""

    argument_bytes: int = 0
    eager_bytes: int = 0  # the most working memory that eager would take for one of its calls
    calls: int = 1
    seconds: float = 0.0
    began: float = field(default_factory=time.monotonic)

    @contextmanager
    def charged(self) -> Iterator[None]:
        """Add the time that the block takes to the cost."""
        start = time.monotonic()
        try:
            yield
        finally:
            self.seconds += time.monotonic() - start


class Unprofitable(Exception):
    """The signal that a call has no capture, and that making one would not pay."""

    def __init__(self, reason: str, eager_bytes: int) -> None:
        self.reason = reason  # what keeps changing, and what the caller could do about it
        self.eager_bytes = eager_bytes  # about the most that the call takes if it runs as it is written


class Payoff:
    """The accounts of one model's recent captures."""

    def __init__(self) -> None:
        self._accounts: deque[Account] = deque(maxlen=_REMEMBERED)
        self._declined = 0  # calls for which a capture would not pay

    def add(self, account: Account) -> Account:
        """Enter the account of a new capture, and return it."""
        self._accounts.append(account)
        return account

    def pays(self, argument_bytes: int) -> bool:
        """Whether to capture a call whose tensor arguments have these bytes."""
        accounts = list(self._accounts)
        if not accounts or argument_bytes > _LARGER * max([item.argument_bytes for item in accounts]):
            return True
        is_rare = self._declined > sum([item.calls for item in accounts])
        debts = [1 if is_rare else 1 / item.calls for item in accounts]
        # The first capture also pays for imports.
        wasted_seconds = sum([item.seconds * debt for item, debt in zip(accounts, debts, strict=True)][1:])
        if sum(debts) < (_MOST_DEBT if wasted_seconds < _NOTICEABLE_SECONDS else _SOME_DEBT):
            return True
        pays = wasted_seconds <= _SHARE * (time.monotonic() - accounts[0].began)
        self._declined += not pays
        return pays

    @property
    def eager_bytes(self) -> int:
        """About the most that a declined call takes. Attention grows with the square of its arguments."""
        return _LARGER**2 * max([item.eager_bytes for item in list(self._accounts)], default=0)
