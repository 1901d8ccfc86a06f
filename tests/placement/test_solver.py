import math
import os
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from placement.problems import jigsaw, least_by_brute_force, model_like, scattered, small

import lastuse
from lastuse import PlacementError
from lastuse.placement import Buffer, check, height, lower_bound, native, solve
from lastuse.placement.solver import solve_repeatably


def checked_height(buffers, offsets, capacity=None):
    check(buffers, offsets, capacity)
    assert all(type(offset) is int for offset in offsets)
    return height(buffers, offsets)


def undecidable():
    """A problem, and a capacity that the search can neither meet nor rule out in any reasonable time."""
    rng = random.Random(0)
    loads, buffers = np.zeros(300, int), []
    for _ in range(20_000):
        lower, size = rng.randrange(290), rng.randint(50, 900)
        upper = lower + rng.randint(2, 10)
        if loads[lower:upper].max() + size <= 10_000:
            loads[lower:upper] += size
            buffers.append(Buffer(lower, upper, size))
    return buffers, 10_000


@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_the_answer_equals_brute_force(first_seed):
    above_the_bound = 0
    for seed in range(first_seed, first_seed + 250):
        buffers = small(seed)
        least = least_by_brute_force(buffers)
        if least is not None:
            assert checked_height(buffers, solve(buffers, time_limit=60)) == least, seed
            check(buffers, solve(buffers, least, time_limit=60), least)
            above_the_bound += least > lower_bound(buffers)
        if least != 0:
            with pytest.raises(PlacementError) as refusal:
                solve(buffers, None if least is None else least - 1, time_limit=60)
            assert refusal.value.proved, seed
    assert above_the_bound > 25


@pytest.mark.parametrize("seed", range(6))
def test_a_jigsaw_is_put_together_forwards_and_backwards(seed):
    pieces = jigsaw(seed, 80)
    for buffers in (pieces, [Buffer(-piece.upper, -piece.lower, piece.size) for piece in pieces]):
        assert checked_height(buffers, solve(buffers, 256, time_limit=60)) == 256


@pytest.mark.parametrize("saved", [0, 0.1, 0.3])
@pytest.mark.parametrize("count", [400, 3000, 20_000])
def test_models_come_within_a_hundredth_of_the_bound(count, saved):
    for seed in range(2):
        buffers = model_like(seed, count, saved)
        assert checked_height(buffers, solve_repeatably(buffers)) <= 1.01 * lower_bound(buffers)


def test_a_thousand_layers_that_each_need_a_search_are_all_mended():
    buffers = model_like(6, 40_000)
    assert checked_height(buffers, solve_repeatably(buffers)) <= 1.01 * lower_bound(buffers)


def test_a_layout_repeats_and_does_not_depend_on_the_order_of_rows():
    buffers = scattered(1, 300)
    shuffled = random.Random(0).sample(buffers, len(buffers))
    offsets = solve_repeatably(buffers)
    assert checked_height(buffers, offsets) > lower_bound(buffers)
    assert solve_repeatably(buffers) == offsets
    assert set(zip(shuffled, solve_repeatably(shuffled), strict=True)) == set(
        zip(buffers, offsets, strict=True)
    )


def test_nothing_more_is_tried_once_the_bound_is_met(monkeypatch):
    monkeypatch.delattr(native, "search")
    monkeypatch.setattr(native, "first_fit", None)
    chain = [Buffer(time, time + 2, 128, 64) for time in range(100)]
    assert height(chain, solve(chain, time_limit=math.inf)) == height(chain, solve_repeatably(chain)) == 256


def test_a_large_problem_is_proved_impossible_by_a_small_part():
    chain = [Buffer(time, time + 2, 2) for time in range(30_000)]
    buffers = chain + [Buffer(20_000, 20_001, 1, 8)] * 3
    assert checked_height(buffers, solve(buffers, time_limit=math.inf)) == 17
    with pytest.raises(PlacementError, match="at least 17") as refusal:
        solve(buffers, 16)
    assert refusal.value.proved


def test_the_top_buffer_needs_no_padding():
    buffers = [Buffer(0, 1, size, 64) for size in (65, 128, 100)]
    assert checked_height(buffers, solve(buffers)) == 128 + 128 + 65


def test_room_under_a_fixed_buffer_is_used():
    assert solve([Buffer(0, 4, 2, offset=6), Buffer(0, 2, 6), Buffer(2, 4, 6)]) == [6, 0, 0]


def test_buffers_that_collide_with_nothing_still_lie_within_the_capacity():
    buffers = [Buffer(0, 2, 0), Buffer(1, 1, 9), Buffer(0, 2, 4), Buffer(0, 2, 0, offset=2)]
    assert solve(buffers) == solve_repeatably(buffers) == solve(buffers, 9) == [0, 0, 0, 2]
    assert solve([]) == solve([], 0) == solve_repeatably([]) == []
    assert solve_repeatably([Buffer(0, 1, 0)]) == [0]
    with pytest.raises(PlacementError, match="at least 9"):
        solve(buffers, 8)


def test_huge_numbers_are_exact():
    buffers = [Buffer(-(2**63), 2**63 - 1, 2**58 + 1), Buffer(2**62, 2**62 + 1, 2**58 + 2)]
    assert checked_height(buffers, solve(buffers, 10**30)) == 2**59 + 3
    with pytest.raises(lastuse.Error, match="add up to more"):
        solve([Buffer(0, 1, 2**60)] * 9)


def test_fixed_buffers_that_collide_are_named():
    buffers = [Buffer(0, 1, 4), Buffer(0, 3, 4, offset=0), Buffer(2, 5, 4, offset=3)]
    with pytest.raises(PlacementError, match="fixed buffers 1 and 2 collide at time 2") as refusal:
        solve(buffers)
    assert refusal.value.proved


@pytest.mark.parametrize("time_limit", [0, 0.2])
def test_running_out_of_time_proves_nothing(time_limit):
    buffers, capacity = undecidable()
    with pytest.raises(PlacementError, match="one may exist") as refusal:
        solve(buffers, capacity, time_limit)
    assert not refusal.value.proved
    check(buffers, solve(buffers, time_limit=time_limit))


def test_an_interrupt_ends_the_search_and_its_thread():
    buffers, capacity = undecidable()
    assert native.available()
    threads = threading.active_count()
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            solve(buffers, capacity, time_limit=600)
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, handler)
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([(0, 1, 2)],), "buffer 0 must be a Buffer"),
        ((None,), "a sequence of Buffer"),
        (([], -1), "capacity cannot be negative"),
        (([], 1.5), "as a capacity"),
        (([], None, -1), "time limit"),
        (([], None, math.nan), "time limit"),
        (([], None, "3"), "time limit"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(lastuse.Error, match=message):
        solve(*arguments)


def test_without_a_compiler_the_heuristics_remain(monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    assert solve([]) == []
    buffers = model_like(0, 3000, 0.1)
    assert checked_height(buffers, solve_repeatably(buffers)) <= 1.01 * lower_bound(buffers)
    with pytest.raises(PlacementError, match="compiler") as refusal:
        solve(*undecidable(), time_limit=0.1)
    assert not refusal.value.proved


def test_a_missing_compiler_is_reported_once_and_torch_is_not_imported(tmp_path):
    script = """
import sys
from lastuse.placement import Buffer, solve
print([solve([Buffer(0, 2, 4), Buffer(1, 3, 2)]) for _ in range(2)], "torch" in sys.modules)
"""
    environment = {**os.environ, "CXX": str(tmp_path / "none"), "LASTUSE_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "[[0, 4], [0, 4]] False\n"
    assert done.stderr.count("lastuse: buffers are placed by heuristics alone") == 1
