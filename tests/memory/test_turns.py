"""The queue of calls, on a device of 100 bytes."""

import threading
import time
from contextlib import contextmanager

import pytest

from lastuse.memory import turns as module
from lastuse.memory.turns import Claim, Turns


@pytest.fixture
def turns():
    return Turns(lambda needed: needed <= 100)


@contextmanager
def calling(turns, order, name, hold=None, **claim):
    """A call on another thread, which has started or is in the queue when the block begins."""

    def call():
        with turns.taken(Claim(**claim)):
            order.append(name)
            if hold:
                hold.wait()

    queued = len(turns._waiting)
    (thread := threading.Thread(target=call, daemon=True)).start()
    while name not in order and len(turns._waiting) <= queued:
        time.sleep(0.001)
    yield
    thread.join(20)
    assert not thread.is_alive()


def test_calls_that_fit_run_side_by_side(turns):
    order = []
    with turns.taken(Claim(60)), calling(turns, order, "beside", needed_bytes=40):
        pass
    assert order == ["beside"] and turns.reserved_bytes == 0


def test_a_large_call_waits_and_no_small_one_overtakes_it(turns):
    order, first = [], turns.taken(Claim(60))
    first.__enter__()
    with calling(turns, order, "large", needed_bytes=100), calling(turns, order, "small", needed_bytes=1):
        time.sleep(0.1)
        assert order == []
        first.__exit__(None, None, None)
    assert order == ["large", "small"]


def test_a_backward_goes_first(turns):
    order, first = [], turns.taken(Claim(exclusive=True))
    first.__enter__()
    with (
        calling(turns, order, "forward", needed_bytes=80),
        calling(turns, order, "backward", needed_bytes=80, is_backward=True),
    ):
        first.__exit__(None, None, None)
    assert order == ["backward", "forward"]


def test_a_call_inside_another_does_not_wait(turns):
    with turns.taken(Claim(100)), turns.taken(Claim(exclusive=True)), turns.taken(Claim(100)):
        assert turns.reserved_bytes == 200


def test_nobody_waits_for_a_call_that_is_waiting_for_them(turns, monkeypatch):
    monkeypatch.setattr(module, "STALLED_SECONDS", 0.1)
    order = []
    with turns.taken(Claim(100)), calling(turns, order, "needed", needed_bytes=100):
        pass
    assert order == ["needed"]


@pytest.mark.parametrize("comes", [True, False])
def test_planning_waits_for_another_threads_backward_but_not_for_ever(turns, monkeypatch, comes):
    monkeypatch.setattr(module, "BACKWARD_SECONDS", 60 if comes else 0.5)
    order, saved = [], turns.expect_backward()
    with calling(turns, order, "planning", exclusive=True):
        order.append("between")
        if comes:
            del saved
    assert order == ["between", "planning"]


def test_a_call_that_fails_while_it_waits_leaves_the_queue():
    def fits(needed):
        raise KeyboardInterrupt

    turns, order, hold = Turns(fits), [], threading.Event()
    with calling(turns, order, "running", hold):
        with pytest.raises(KeyboardInterrupt), turns.taken(Claim(1)):
            pass
        hold.set()
    assert not turns._waiting and not turns.running
