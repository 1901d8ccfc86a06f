"""The locks that a run has acquired and not released.

A capture that fails ends the model's code halfway. A lock that no `with` or `finally` releases would then
stay locked, and the call that runs as Python would wait for it for ever.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from lastuse.support.user_code import Origin, origin_of

_LOCK, _RECURSIVE_LOCK = type(threading.Lock()), type(threading.RLock())
_SEMAPHORE_CODE = {
    method.__code__
    for method in (
        threading.Semaphore.acquire,
        threading.Semaphore.release,
        threading.BoundedSemaphore.release,
    )
}
LOCK_METHODS = frozenset({"acquire", "release"})


class HeldLocks:
    """The locks and semaphores of `threading` that the model holds, each as often as it has acquired it."""

    def __init__(self) -> None:
        self._held: list[Any] = []
        self.has_semaphores = False  # whether the run has used any, so that returns are worth hearing

    def hear_entry(self, code: CodeType) -> None:
        """Note that the run enters `code`, which may be a semaphore's."""
        self.has_semaphores |= code in _SEMAPHORE_CODE

    def hear_native(self, caller: FrameType, method: Any) -> None:
        """Note that `caller` is about to call a native method with one of the names in `LOCK_METHODS`."""
        lock = getattr(method, "__self__", None)
        if method.__name__ == "release":
            self._forget(lock)
        elif origin_of(caller) is not Origin.MACHINERY and _may_release(caller, lock):
            self._held.append(lock)

    def hear_return(self, frame: FrameType, result: Any) -> None:
        """Note that a Python function with one of those names has returned."""
        if frame.f_code not in _SEMAPHORE_CODE:
            return
        if frame.f_code.co_name == "release":
            self._forget(frame.f_locals["self"])
        elif result:
            self._held.append(frame.f_locals["self"])

    def release(self) -> None:
        """Release all that the run still holds."""
        while self._held:
            with suppress(RuntimeError):  # this thread did not get it
                self._held.pop().release()

    def _forget(self, lock: Any) -> None:
        if lock in self._held:
            self._held.remove(lock)


def _may_release(caller: FrameType, lock: Any) -> bool:
    """Whether to release it after this `acquire` cannot take it from another thread.

    The hook sees neither the arguments nor the result. The instruction shows a call without any, which waits.
    """
    if type(lock) is _LOCK:
        return not lock.locked() or caller.f_code.co_code[caller.f_lasti + 1] == 0
    return type(lock) is _RECURSIVE_LOCK
