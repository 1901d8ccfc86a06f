"""The exhaustiveness check of matches, after Maranget's "Warnings for pattern matching"."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lastuse.ir.nodes import WILDCARD, Pattern
from lastuse.ir.types import DataType

_MAX_STEPS = 1_000_000


class TooComplex(Exception):
    """The signal that the check gave up, since it takes exponential time on some matches."""


def unmatched(patterns: Sequence[Pattern], owners: Mapping[str, DataType]) -> Pattern | None:
    """Find a value that none of the patterns fits, if there is one.

    `patterns` are well typed, and `owners` has the type of each constructor.
    """
    pending: list[tuple[list[tuple[Pattern, ...]], int, tuple[tuple[str, int], ...]]]
    pending = [([(pattern,) for pattern in patterns], 1, ())]
    steps = 0
    while pending:
        rows, width, chosen = pending.pop()
        steps += len(rows) * width
        if steps > _MAX_STEPS:
            raise TooComplex
        if not rows:
            return _example([*chosen, *[(WILDCARD.name, 0)] * width])
        if not any(all(item.name == WILDCARD.name for item in row) for row in rows):
            groups: dict[str, list[tuple[Pattern, ...]]] = {}
            for row in rows:
                groups.setdefault(row[0].name, []).append(row)
            for name, arity in reversed(_cases(groups, owners)):
                kept = [(*row[0].items, *row[1:]) for row in groups.get(name, ()) if name != WILDCARD.name]
                kept += [(*[WILDCARD] * arity, *row[1:]) for row in groups.get(WILDCARD.name, ())]
                pending.append((kept, width - 1 + arity, (*chosen, (name, arity))))
    return None


def _cases(
    groups: Mapping[str, list[tuple[Pattern, ...]]], owners: Mapping[str, DataType]
) -> list[tuple[str, int]]:
    """The constructors to try in the first column. One that no row names stands for all the others."""
    named = next((rows[0][0] for name, rows in groups.items() if name != WILDCARD.name), WILDCARD)
    if named.name not in owners:
        return [(named.name, len(named.items))]
    cases = [(name, len(fields)) for name, fields in owners[named.name].constructors]
    return [case for case in cases if case[0] not in groups][:1] or cases


def _example(chosen: list[tuple[str, int]]) -> Pattern:
    made: list[Pattern] = []
    for name, arity in reversed(chosen):
        made.append(Pattern(name, tuple([made.pop() for _ in range(arity)])))
    return made.pop()
