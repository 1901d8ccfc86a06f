import random
import re
from itertools import combinations

import numpy as np
import pytest

import lastuse
from lastuse import PlacementError
from lastuse.placement import Buffer, check, height, lower_bound

BUFFERS = [Buffer(0, 2, 4, offset=0), Buffer(2, 4, 3), Buffer(3, 5, 3, alignment=2)]


def test_the_measures_of_a_valid_layout():
    check(BUFFERS, [0, 3, 0], capacity=6)
    assert height(BUFFERS, [0, 4, 0]) == 7
    assert lower_bound(BUFFERS) == 6


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 2, 0], "buffers 'b' and 'c' collide at time 3: they take the bytes [2, 5) and [0, 3)"),
        ([0, 0, 3], "buffer 'c' is at 3, which is not a multiple of its alignment, 2"),
        ([1, 3, 0], "buffer 'a' is at 1, but is fixed at 0"),
        ([0, 4, 0], "buffer 'b' ends at 7, beyond the capacity of 6 bytes"),
        ([0, -3, 0], "buffer 'b' is at -3, which is no offset"),
        ([0, None, 0], "buffer 'b' is at None, which is no offset"),
    ],
)
def test_each_rule_names_its_buffers(offsets, message):
    with pytest.raises(PlacementError, match=re.escape(message)):
        check(BUFFERS, offsets, 6, ids="abc")


def test_every_buffer_needs_an_offset():
    with pytest.raises(lastuse.Error, match="3 buffers, but 2 offsets"):
        check(BUFFERS, [0, 3])


def test_it_agrees_with_comparing_every_pair():
    rng = random.Random(0)
    verdicts = set()
    for _ in range(1000):
        buffers = [Buffer(*sorted(rng.choices(range(8), k=2)), rng.randrange(5)) for _ in range(6)]
        offsets = rng.choices(range(12), k=6)
        cells = [
            {
                (time, offset + byte)
                for time in range(buffer.lower, buffer.upper)
                for byte in range(buffer.size)
            }
            for buffer, offset in zip(buffers, offsets, strict=True)
        ]
        collides = any(one & other for one, other in combinations(cells, 2))
        verdicts.add(collides)
        if collides:
            with pytest.raises(PlacementError, match="collide"):
                check(buffers, offsets)
        else:
            check(buffers, offsets)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((2, 1, 4), "less than lower"),
        ((0, 1, -4), "size cannot be negative"),
        ((0, 1, 4.0), "size must be an integer"),
        ((0, True, 4), "upper must be an integer"),
        ((0, 1, 4, 0), "alignment must be at least 1"),
        ((0, 1, 4, 1, -1), "offset cannot be negative"),
        ((0, 1, 4, 4, 2), "not a multiple of alignment"),
        ((0, 1, 2**64), "at most"),
        ((0, 2**63, 1), "64-bit"),
    ],
)
def test_a_buffer_refuses_what_makes_no_sense(fields, message):
    with pytest.raises(lastuse.Error, match=message):
        Buffer(*fields)


def test_numpy_integers_become_ones_that_cannot_overflow():
    assert lower_bound([Buffer(*np.array([0, 1, 2**31 - 1], np.int32))] * 2) == 2**32 - 2
