"""What the collector would free of the objects made since it last ran, found without freeing it."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from typing import Any


def young_garbage() -> list[Any]:
    """Young objects that no reference from outside the young generation leads to.

    This is the collector's own method: an object with more references than other young objects
    account for is referred to from outside.
    """
    young = gc.get_objects(0)
    young.append(object())  # shows how many references come from the counting itself
    from_inside = Counter(map(id, gc.get_referents(*young)))
    counts = list(map(sys.getrefcount, young))
    garbage = {id(value): value for value in young[:-1]}
    frontier = [
        key for key, count in zip(garbage, counts, strict=False) if count - counts[-1] > from_inside[key]
    ]
    while frontier:
        reached = [garbage.pop(key) for key in frontier]
        frontier = list(garbage.keys() & set(map(id, gc.get_referents(*reached))))
    return list(garbage.values())
