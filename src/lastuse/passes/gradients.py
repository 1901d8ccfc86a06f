"""The end of every training program, which adds each gradient to a total that its caller owns.

The caller is reached through the program's `host`. For the parameter `%w`, whose key is 0:

    let %w.grad = lastuse.gradient(%host, 0);
    lastuse.add_to(%w.grad, %gradient);

`accumulate.py` later adds a gradient's terms one by one, so that a loop can span forward and backward.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from lastuse.ir.builder import Builder, dense
from lastuse.ir.fetching import STORED_GRADIENT
from lastuse.ir.nodes import Op, Source, Var
from lastuse.ir.operators import ADD_TO


class Gradient(NamedTuple):
    """A parameter of a program, and the value that backward computes for it."""

    parameter: Var
    value: Var


class Accumulation(NamedTuple):
    """The operations that follow backward, and by each gradient's key its total and its line of source."""

    ops: list[Op]
    totals: dict[int, Var]
    sources: dict[int, Source]


def add_to_totals(
    backward: Sequence[Op],
    gradients: Mapping[int, Gradient],
    host: Var,
    stored: Collection[int],
    existing: Collection[int] = (),
) -> Accumulation:
    """Add each gradient to the total that the host has under its key.

    A `stored` total lives in a scratch file. One that is `existing` is not asked for: it is to be an input.
    """
    made_at = {var: op.source for op in backward for var in op.results}
    found = Accumulation([], {}, {})
    for key, (parameter, value) in gradients.items():
        found.totals[key] = total = Var(f"{parameter.name}.grad", dense(parameter.tensor))
        found.sources[key] = made_at.get(value, Source())
        builder = Builder(found.sources[key], found.ops)
        if key not in existing:
            builder.define(total, STORED_GRADIENT if key in stored else "lastuse.gradient", host, key)
        builder.do(ADD_TO, total, value, **({"stored": True} if key in stored else {}))
    return found
