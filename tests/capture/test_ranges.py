"""A loop over blocks of a size that varies needs a capture for each number of trips, not for each size."""

import pytest
import torch
from torch.testing import assert_close

import lastuse
from lastuse.capture.disguises import DISGUISED_BUILTINS
from lastuse.capture.ranges import SymbolicRange
from lastuse.support.patching import shadowed_builtin


def captures(function, sizes):
    fast = lastuse.compile(function, dynamic=True, whole=True)
    for size in sizes:
        x = torch.randn(size, 3)
        assert_close(fast(x), function(x))
    return fast._lastuse_forward.dispatcher.captures.count


def forwards(x):
    return torch.cat([x[start : min(start + 16, x.size(0))].softmax(0) for start in range(0, x.size(0), 16)])


def backwards(x):
    return sum(x[row] * number for number, row in enumerate(range(x.size(0) - 1, -1, -16)))


def reversed_and_counted(x):
    starts = range(1, x.size(0), 16)
    return sum(x[row] * len(starts) + x[starts[-1]] for row in reversed(starts))


@pytest.mark.parametrize("function", [forwards, backwards, reversed_and_counted])
def test_one_capture_serves_each_number_of_trips(function):
    assert captures(function, [9, 5, 15, 12]) == 1
    assert captures(function, [9, 25, 5, 30, 19, 40, 12, 45]) == 3


@pytest.mark.parametrize(
    "function",
    [
        forwards,
        backwards,
        reversed_and_counted,
        lambda x: x * len(range(20, x.size(0), 16)),
        lambda x: x * sum(range(0, x.size(0), x.size(0) // 4 + 2)),
        lambda x: x * range(0, x.size(0), 16).stop,
        lambda x: x * (16 in range(0, x.size(0), 16)),
        lambda x: x * (range(0, x.size(0), 16) == range(1)),
        lambda x: x * sum(range(0, x.size(0), 4)[1:]),
        lambda x: x[range(0, x.size(0), 8)],
        lambda x: torch.tensor(range(x.size(0), 0, -8)),
        lambda x: x * (type(range(0, x.size(0), 16)) is range),
        lambda x: x * isinstance(range(0, x.size(0), 16), range),
    ],
)
def test_each_use_of_a_range_is_eagers_at_the_ends_of_its_blocks(function):
    assert captures(function, [15, 16, 17, 2, 31, 32, 33, 20, 21]) >= 1


def test_a_range_that_is_returned_is_pythons_own():
    fast = lastuse.compile(lambda x: (x + 1, range(0, x.size(0), 4)), dynamic=True)
    for size in (9, 10):
        found = fast(torch.ones(size))[1]
        assert type(found) is range and found.stop == size


def test_other_code_of_the_module_finds_a_range_to_be_one_during_a_capture():
    with (
        shadowed_builtin(globals(), "type", DISGUISED_BUILTINS["type"]),
        shadowed_builtin(globals(), "range", SymbolicRange),
    ):
        assert type(range(3)) is range and isinstance(range(0, 9, 3), range)
        assert list(range(0, 9, 3)) == [0, 3, 6]
    assert "range" not in globals()


@pytest.mark.parametrize(
    "function",
    [lambda x, k: x[-k:], lambda x, k: x[:-k], lambda x, k: x[k - 5 :], lambda x, k: x[1 : x.size(0) - k]],
)
def test_a_slice_from_a_variable_end_is_eagers(function):
    fast = lastuse.compile(function, dynamic=True, whole=True)
    for size, k in [(9, 3), (12, 4), (7, 2), (6, 6), (4, 9), (8, 0), (9, 5), (3, 7)]:
        x = torch.randn(size, 2)
        assert_close(fast(x, k), function(x, k))


def test_the_last_rows_of_any_number_need_one_capture():
    fast = lastuse.compile(lambda x, k: x[-k:] * 2, whole=True)
    for size, k in [(9, 3), (12, 4), (7, 2), (20, 11), (8, 5)]:
        fast(torch.randn(size, 2), k)
    assert fast._lastuse_forward.dispatcher.captures.count == 2  # the first is for fixed sizes
