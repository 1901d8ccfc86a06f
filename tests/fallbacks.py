"""Noticing the calls that fall back to Python.

Such a call gives eager's answer and an empty plan, so a comparison with eager passes whatever the planner
does. `conftest.py` fails a test that makes one without the marker `runs_as_python`.
"""

import atexit
import os
import sys

from lastuse.compiled.failures import NotCaptured
from lastuse.language.stretches import PlannedStretch

_seen = []  # of all threads


def watch():
    """Record each call, training step and stretch of a text program that could not be captured."""
    make, explains, run_stretch = NotCaptured.__init__, NotCaptured.explains, PlannedStretch.__call__

    def make_and_record(self, *args, **kwargs):
        make(self, *args, **kwargs)
        _seen.append(self.part)

    def explains_and_forget(self, error):
        """A call that eager refuses for the same reason ends in an error, which is no fallback."""
        is_explained = explains(self, error)
        if is_explained:
            _seen[:] = [part for part in _seen if part != self.part]
        return is_explained

    def run_stretch_and_record(self, *inputs):
        results = run_stretch(self, *inputs)
        if not self._can_capture:
            _seen.append("a stretch of a text program")
        return results

    NotCaptured.__init__, NotCaptured.explains = make_and_record, explains_and_forget
    PlannedStretch.__call__ = run_stretch_and_record


def take():
    """Where and why calls have fallen back since this was last called."""
    parts = list(dict.fromkeys(_seen))
    _seen.clear()
    return parts


def forbid():
    """For a script that a test starts: end with status 1 if a call has fallen back."""
    watch()
    atexit.register(_exit_if_any)


def _exit_if_any():
    if parts := take():
        print("fell back to Python:", *parts, sep="\n  ", file=sys.stderr, flush=True)
        os._exit(1)
