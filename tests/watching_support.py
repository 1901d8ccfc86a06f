"""Watching what runs elsewhere: another thread, or a script whose memory is read from outside."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

MIB = 1 << 20
# A script calls `pause(note)` to be measured. Its limits are relative to `held()`, since imports vary.
_PRELUDE = """
import sys, warnings
import torch
from torch import nn
import lastuse
from lastuse.support.available import status_bytes
MIB = 1 << 20
warnings.simplefilter("error", RuntimeWarning)
def held():
    return status_bytes("VmRSS")
def pause(note=0):
    print(note, flush=True)
    sys.stdin.readline()
"""


class Pause(NamedTuple):
    """The number that the script gave, and the process's bytes at that moment."""

    note: int
    peak: int
    anonymous: int


def comes_true(condition):
    """Waits up to 20 s for another thread to bring it about."""
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())


def pauses_of(script, *arguments, **variables):
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | variables, text=True, bufsize=1, **pipes) as process:
        pauses = []
        for line in process.stdout:
            pauses.append(Pause(int(line), *(_status(process.pid, name) for name in ("VmHWM", "RssAnon"))))
            process.stdin.write("\n")
    assert process.returncode == 0
    return pauses


def _status(process, field):
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))
