"""Seeded placement problems, and a brute force to hold the solver against."""

import random
from functools import cache
from itertools import count

from lastuse.placement import Buffer


def small(seed):
    """A crowded problem in few bytes. By turns it has mixed alignments, one alignment, or fixed offsets."""
    rng = random.Random(seed)
    room, loads, buffers = rng.randint(4, 10), [0] * rng.randint(3, 18), []
    alignments = [[1], [1], [1, 1, 2, 3, 4], [2], [1, 1, 1, 2]][seed % 5]
    for _ in range(rng.randint(4, 60)):
        lower = rng.randrange(len(loads))
        life = range(lower, min(lower + rng.randint(1, 5), len(loads)))
        size, alignment = rng.randint(1 + seed % 2, 5), rng.choice(alignments)
        for _ in range(rng.choice([1, 1, 1, 2])):
            if max(loads[time] for time in life) + size > room:
                break
            for time in life:
                loads[time] += size
            is_fixed = seed % 5 == 4 and rng.random() < 0.12
            offset = rng.randrange(0, room - size + 1, alignment) if is_fixed else None
            buffers.append(Buffer(life.start, life.stop, size, alignment, offset))
    return buffers


def fits_by_brute_force(buffers, capacity):
    """Try every offset of every buffer, in order of time."""
    buffers = sorted(buffers, key=lambda buffer: buffer.lower)

    @cache
    def fits_from(index, placed):
        if index == len(buffers):
            return True
        buffer = buffers[index]
        alive = frozenset(entry for entry in placed if entry[0] > buffer.lower)
        offsets = range(0, capacity, buffer.alignment) if buffer.offset is None else [buffer.offset]
        return any(
            offset + buffer.size <= capacity
            and all(offset + buffer.size <= start or end <= offset for _, start, end in alive)
            and fits_from(index + 1, alive | {(buffer.upper, offset, offset + buffer.size)})
            for offset in offsets
        )

    return fits_from(0, frozenset())


def least_by_brute_force(buffers):
    """The least capacity that fits, or `None` if fixed buffers collide."""
    fixed = [buffer for buffer in buffers if buffer.offset is not None]
    if not fits_by_brute_force(fixed, 2**60):
        return None
    return next(capacity for capacity in count() if fits_by_brute_force(buffers, capacity))


def jigsaw(seed, pieces, side=256):
    """A square cut into pieces, five at a time in a pinwheel. They fit `side` bytes with none to spare."""
    rng = random.Random(seed)
    rectangles = [(0, side, side)]
    while len(rectangles) < pieces:
        rectangles.sort(key=lambda piece: min(piece[1] - piece[0], piece[2]))
        lower, upper, size = rectangles.pop()
        early, late = sorted(rng.sample(range(lower + 1, upper), 2))
        low, high = sorted(rng.sample(range(1, size), 2))
        rectangles += [(lower, late, low), (late, upper, high), (early, upper, size - high)]
        rectangles += [(lower, early, size - low), (early, late, high - low)]
    return [Buffer(*rectangle) for rectangle in rectangles]


def model_like(seed, count, saved=0.0):
    """Repeated layers of short lives. With `saved`, that share of the first half is read again in reverse."""
    rng = random.Random(seed)
    base = rng.choice([1 << 18, 3 << 16, 50_000])

    def operation():
        length = 1 + rng.choice([1, 1, 2, 2, 3, 4, rng.randint(1, 20), rng.randint(1, 20)])
        size = rng.choice([base, base, 2 * base, 3 * base, 4 * base, base // 64, rng.randint(1, 4 * base)])
        return length, size, rng.random() < saved

    forward, backward = ([operation() for _ in range(40)] for _ in range(2))
    buffers = []
    for time in range(count):
        is_forward = not saved or time < count // 2
        length, size, is_saved = (forward if is_forward else backward)[time % 40]
        upper = count - time + rng.randint(1, 4) if is_forward and is_saved else time + length
        buffers.append(Buffer(time, upper, size, 64))
    return buffers


def scattered(seed, count):
    """Lives and sizes at random, with mixed alignments and a few fixed buffers that do not collide."""
    rng = random.Random(seed)
    buffers = [Buffer(10 * step, 10 * step + 7, 50, 4, 4 * rng.randrange(60)) for step in range(seed % 3 * 4)]
    for _ in range(count):
        lower = rng.randrange(count)
        length = rng.choice([1, 2, 3, rng.randint(1, 30), rng.randint(1, count)])
        buffers.append(Buffer(lower, lower + length, rng.randint(1, 200), rng.choice([1, 1, 4, 6, 64])))
    return buffers
