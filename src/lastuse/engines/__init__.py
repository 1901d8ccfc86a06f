"""The engines, each of which runs a program whose releases have been placed.

An engine turns a program into a runner, as `ir.runner` defines one.
All engines work on the objects of `refcount.objects`, and call each other's functions through `Code`.
"""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lastuse.errors import UsageError
from lastuse.ir.nodes import Program
from lastuse.ir.ownership import is_flat
from lastuse.ir.runner import Cursor, Runner
from lastuse.support.recursion import room_for_nesting

if TYPE_CHECKING:
    from lastuse.engines.linker import Linker
    from lastuse.refcount.objects import Code

ENGINES = ("auto", "interp", "vm", "aot")


def check_engine(engine: object) -> None:
    """Raise `UsageError` unless this is the name of an engine."""
    if engine not in ENGINES:
        raise UsageError(f"there is no engine {engine!r}; choose from {', '.join(ENGINES)}")


def load(linker: Linker, engine: str) -> Code:
    """Make every function of the linker's program callable, and return `main`."""
    check_engine(engine)
    with room_for_nesting():
        import_module(f"lastuse.engines.{'aot' if engine == 'auto' else engine}").load(linker)
    return linker.codes["main"]


def listing(program: Program, engine: str) -> str:
    """Return a program's bytecode (`vm`) or Python source (`aot`), for reading.

    Externs need not be supplied.
    """
    from lastuse.engines import aot, bytecode
    from lastuse.engines.linker import Linker

    linker = Linker(replace(program, supplied=dict.fromkeys(program.externs, print)))
    with room_for_nesting():
        return bytecode.disassemble(linker) if engine == "vm" else aot.source_text(linker)


def build_runner(program: Program, engine: str) -> Runner:
    """Load a program into an engine, and return its runner.

    An error in a flat program passes as the kernel raised it. In any other it is a `ProgramError`.
    """
    from lastuse.engines.linker import Linker
    from lastuse.refcount.calls import enter, forget_frames
    from lastuse.refcount.turns import TURN

    linker = Linker(program, is_flat=is_flat(program))
    main, single = load(linker, engine), len(program.main.body.results) == 1

    def on_the_heap(inputs: list[Any], cursor: Cursor, _: int) -> Any:
        with TURN:
            return enter(main, inputs, cursor, may_cycle=True)

    start = main.entry if linker.is_flat else on_the_heap

    def run(inputs: list[Any], cursor: Cursor) -> tuple[Any, ...]:
        try:
            results = start(inputs, cursor, 1)
        except BaseException as error:
            forget_frames(error)
            raise
        return (results,) if single else results

    return run
