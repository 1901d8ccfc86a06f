"""Threads that wait for the disk while the caller's kernels run."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")


class Workers:
    """Up to `count` threads, which take jobs in their order. Leaving its `with` block waits for all jobs.

    A `ThreadPoolExecutor` would refuse the jobs of a server's threads once the main thread has ended.
    """

    def __init__(self, count: int) -> None:
        self._count, self._threads = count, list[threading.Thread]()
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        for _thread in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        """Queue a job, and start another thread if there are too few."""
        self._jobs.put((future := Future[_T](), job))
        if len(self._threads) < self._count:
            self._threads.append(
                thread := threading.Thread(target=self._work, name="lastuse-disk", daemon=True)
            )
            thread.start()
        return future

    def _work(self) -> None:
        while item := self._jobs.get():
            future, job = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
            del item, future, job  # they hold a buffer
