"""A capture that stops halfway through the model leaves nothing half done."""

import contextlib
import logging
import sys
import threading

import pytest
import torch

import lastuse

pytestmark = [pytest.mark.runs_as_python, pytest.mark.filterwarnings("ignore:lastuse cannot capture")]
LOCKS = [
    threading.Lock,
    threading.RLock,
    threading.Condition,
    threading.Semaphore,
    threading.BoundedSemaphore,
]
STOPS = {
    "print": lambda x: print("called"),
    "log": lambda x: logging.getLogger("stopping").error("called"),
    "value": lambda x: bool(x.sum()),
}


def call_thrice(function):
    """In a thread, so that a deadlock fails the test."""
    fast, found = lastuse.compile(function), []
    thread = threading.Thread(
        target=lambda: found.extend(fast(torch.ones(1)).item() for _ in range(3)), daemon=True
    )
    thread.start()
    thread.join(30)
    assert found == [2, 2, 2]


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("kind", LOCKS)
@pytest.mark.parametrize("has_finally", [False, True])
def test_a_lock_is_released_once(kind, stop, has_finally):
    lock, act = kind(), STOPS[stop]

    def plain(x):
        lock.acquire()
        act(x)
        lock.release()
        return x * 2

    def careful(x):
        lock.acquire()
        try:
            act(x)
        finally:
            lock.release()
        return x * 2

    call_thrice(careful if has_finally else plain)
    assert lock.acquire(False)
    assert kind is not threading.Semaphore or not lock.acquire(False)


@pytest.mark.parametrize("kind", LOCKS)
def test_a_lock_that_another_thread_holds_stays_locked(kind):
    lock = kind()

    def function(x):
        print(lock.acquire(False))
        return x * 2

    lock.acquire()
    call_thrice(function)
    assert kind is not threading.Semaphore or not lock.acquire(False)
    lock.release()


@contextlib.contextmanager
def announced():
    try:
        yield
    finally:
        print("left")


@pytest.mark.parametrize("stop", STOPS)
def test_what_is_written_on_the_way_out_appears_once_in_each_call(stop, capsys):
    act = STOPS[stop]

    def function(x):
        with announced():
            try:
                act(x)
            finally:
                print("finally")
        return x * 2

    call_thrice(function)
    assert [word for word in capsys.readouterr().out.split() if word != "called"] == ["finally", "left"] * 3


def test_a_loop_that_tries_again_comes_to_an_end():
    def function(x):
        while True:
            with contextlib.suppress(BaseException):
                print("called")
                return x * 2

    call_thrice(function)


@pytest.mark.parametrize("stop", STOPS)
def test_the_default_dtype_and_a_debuggers_hook_are_as_before(stop):
    act = STOPS[stop]

    def function(x):
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        act(x)
        torch.set_default_dtype(before)
        return x * 2

    def tracer(*event):
        return None

    outer = sys.gettrace()
    sys.settrace(tracer)
    try:
        lastuse.compile(function)(torch.ones(1))
        assert (torch.get_default_dtype(), sys.gettrace(), sys.getprofile()) == (torch.float32, tracer, None)
    finally:
        sys.settrace(outer)
        torch.set_default_dtype(torch.float32)
