"""Einsum-like equations, in which users write tiling rules."""

from __future__ import annotations

import re
from dataclasses import dataclass

from lastuse.errors import UsageError

WHOLE = "*"
_TERM = re.compile(r"[A-Za-z*]*(\.\.\.)?[A-Za-z*]*")


@dataclass(frozen=True)
class Equation:
    """A parsed tiling rule: the letters of each input's and each result's dimensions."""

    inputs: tuple[str, ...]
    results: tuple[str, ...]


def parse_equation(text: object, inputs: int, results: int) -> Equation:
    """Parse a tiling rule with this many inputs and results, or raise `UsageError`."""
    sides = text.replace(" ", "").split("->") if isinstance(text, str) else []
    terms = [tuple(side.split(",")) for side in sides]
    if len(terms) != 2 or not all(_TERM.fullmatch(term) for side in terms for term in side):
        raise UsageError(f'cannot read the tiling rule {text!r}: write an equation such as "b*, * -> b*"')
    if (len(terms[0]), len(terms[1])) != (inputs, results):
        raise UsageError(f"the tiling rule {text!r} needs {inputs} term(s) before -> and {results} after it")
    return Equation(*terms)


def labels(term: str, rank: int) -> list[str] | None:
    """Return a label for each dimension, with `...` numbered from its right; None if the rank does not
    fit.
    """
    before, dots, after = term.partition("...")
    spare = rank - len(before) - len(after)
    if spare < 0 or (spare and not dots):
        return None
    return [*before, *(str(index) for index in reversed(range(spare))), *after]
