"""Ways to run a program whose releases have been placed.

An engine turns a program into a runner. A runner takes the list of `main`'s arguments, which it empties
so that it holds the only reference it was given, and a cursor. Before each kernel it writes the
instruction's number to `cursor[0]`, which is how the arena knows whose allocations it is serving.
It returns `main`'s results as a tuple.
"""

from __future__ import annotations

from collections.abc import Callable, MutableSequence
from typing import Any, TypeAlias

from lastuse.errors import UsageError
from lastuse.ir.nodes import Program

Cursor: TypeAlias = MutableSequence[int]
Runner: TypeAlias = Callable[[list[Any], Cursor], tuple[Any, ...]]

ENGINES = ("auto", "interp", "aot")


def check_engine(engine: object) -> None:
    if engine not in ENGINES:
        raise UsageError(f"there is no engine {engine!r}; choose from {', '.join(ENGINES)}")


def build_runner(program: Program, engine: str) -> Runner:
    from lastuse.engines import aot, interp

    check_engine(engine)
    return interp.build(program) if engine == "interp" else aot.build(program)
