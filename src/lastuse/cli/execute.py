"""`lastuse exec`: run an unchanged script inside a limit on memory."""

from __future__ import annotations

import atexit
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from pkgutil import get_importer
from types import ModuleType
from typing import Annotated

import typer

from lastuse.cli.options import Limit
from lastuse.errors import UsageError
from lastuse.support.available import resident, status_bytes
from lastuse.support.importing import after_import
from lastuse.support.progress import say, waited_seconds
from lastuse.support.units import format_bytes, parse_memory

# All that follows the script's name is the script's.
UP_TO_THE_SCRIPT = {"allow_interspersed_args": False}
_BLOCK_BYTES = 512  # in which `getrusage` counts


class Handover(BaseException):
    """An exception that carries the script out of the parser, which would swallow its errors."""

    def __init__(self, run: Callable[[], None]) -> None:
        self.run = run


def execute(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python script, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Its arguments.")] = None,
    memory: Limit = "auto",
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
) -> None:
    """Run an unchanged script inside a limit on memory, with each model that it calls planned."""
    limit = parse_memory(memory)
    resident()  # refuses a system that has no limits, before the script begins
    if not is_module and not os.access(script, os.R_OK):
        raise UsageError(f"cannot read the script {script}")
    sys.path[0] = str(Path.cwd() if is_module else Path(script).resolve().parent)
    if is_module and not find_spec(script.partition(".")[0]):
        raise UsageError(f"there is no module named {script}")
    sys.argv[:] = [script, *(arguments or ())]
    assert limit is not None
    raise Handover(partial(_run, script, is_module, limit))


def _run(script: str, is_module: bool, memory: int | str) -> None:
    """Torch is left for the script to import, which may first set variables of the environment for it."""
    atexit.register(_report, os.getpid())
    after_import("torch", partial(_set_limit, memory))
    try:
        _run_as_main(script, is_module)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def _run_as_main(script: str, is_module: bool) -> None:
    """`runpy`'s public functions would put back the old `__main__` while threads still need the script's."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    if is_module:
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
    elif get_importer(script):  # a folder or an archive
        sys.path[0] = os.path.abspath(script)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        main.__file__ = path = os.path.abspath(script)
        main.__loader__ = SourceFileLoader("__main__", path)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _set_limit(memory: int | str) -> None:
    from lastuse.compiled.unasked import plan_called_modules
    from lastuse.memory.limits import limit

    limit(memory)
    plan_called_modules()


def _report(process: int) -> None:
    import resource

    if os.getpid() == process:  # and not a child that it has forked
        usage = resource.getrusage(resource.RUSAGE_SELF)
        with suppress(OSError, ValueError):  # so that this line comes last; Python reports a failure
            sys.stdout.flush()
        say(
            f"peak {format_bytes(status_bytes('VmHWM'))}, "
            f"read {format_bytes(usage.ru_inblock * _BLOCK_BYTES)}, "
            f"written {format_bytes(usage.ru_oublock * _BLOCK_BYTES)}, compiling {waited_seconds():.1f} s"
        )
