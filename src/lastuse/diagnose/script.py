"""Running a user's script in this process, as `python script.py` would, under one of the tools."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

from lastuse.errors import UsageError
from lastuse.support.patching import patched


class Script:
    """A user's Python script, with its arguments.

    Read and compiled at once, so that a wrong path or a syntax error shows before torch loads.
    """

    def __init__(self, path: Path, arguments: Sequence[str]) -> None:
        self.path = path
        self._arguments = arguments
        try:
            self._code = compile(path.read_bytes(), str(path.absolute()), "exec", dont_inherit=True)
        except OSError as error:
            raise UsageError(f"cannot read the script {path}: {error.strerror}") from error
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"{path} is not a Python script: {error}") from error

    @contextmanager
    def as_main(self) -> Iterator[None]:
        """Make the script `__main__` for a block. Its variables live on after `run`."""
        main = ModuleType("__main__")
        main.__file__ = self._code.co_filename
        before = sys.modules["__main__"], sys.path[:]
        sys.modules["__main__"] = main
        sys.path.insert(0, str(self.path.resolve().parent))
        try:
            with patched(sys, "argv", [str(self.path), *self._arguments]):
                yield
        finally:
            sys.modules["__main__"], sys.path[:] = before

    def run(self) -> None:
        """Run the script. An exit with a status other than 0 raises `UsageError`."""
        try:
            exec(self._code, vars(sys.modules["__main__"]))
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise UsageError(f"{self.path} exited with {stop.code!r}") from stop
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = [frame.lineno for frame in frames if frame.filename == self._code.co_filename][-1]
            raise UsageError(f"{self.path}:{line} raised {type(error).__name__}: {error}") from error


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keep standard output clear, of what native code and child processes write too."""
    stdout = sys.stdout
    stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(original, 1)
        os.close(original)
