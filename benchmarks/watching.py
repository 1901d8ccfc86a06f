"""Run a command, and watch its memory from outside."""

import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PAUSE_SECONDS = 0.01


class Sample(NamedTuple):
    """The process at one moment, in MiB."""

    at: float  # by `time.monotonic`, which all processes share
    resident: float
    anonymous: float
    peak: float


class Watched(NamedTuple):
    output: str
    errors: str
    seconds: float
    samples: list[Sample]

    @property
    def peak(self):
        return max(sample.peak for sample in self.samples)

    @property
    def anonymous(self):
        return max(sample.anonymous for sample in self.samples)


def watch(command, **options):
    """Raises if the command fails."""
    samples, began = [], time.monotonic()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(command, stdout=output, stderr=errors, **options) as process:
            while process.poll() is None:
                with suppress(OSError, KeyError):  # it is ending
                    samples.append(_sample(process.pid))
                time.sleep(_PAUSE_SECONDS)
        output.seek(0), errors.seek(0)
        watched = Watched(output.read(), errors.read(), time.monotonic() - began, samples)
    if process.returncode:
        raise RuntimeError(f"{command} ended with {process.returncode}:\n{watched.errors[-4000:]}")
    return watched


def _sample(process):
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{process}/status").read_text().splitlines())
    return Sample(
        time.monotonic(), *(int(fields[name].split()[0]) / 1024 for name in ("VmRSS", "RssAnon", "VmHWM"))
    )
