"""Compare lastuse with its peers: memory in one fresh process, and time in another.

Run as a module, this is such a process. It reports on standard output, one JSON object a line.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from time import perf_counter
from typing import Any

from lastuse import errors

_ALONE = "alone:"  # starts the name of a task that runs one side


@dataclass(frozen=True)
class Job:
    """A description of one benchmark.

    `plans` has the options of `lastuse.compile` or `train_step` for each of lastuse's sides.
    """

    model: str
    plans: dict[str, dict[str, Any]] = field(default_factory=lambda: {"lastuse": {}})
    batch: int | None = None
    seq: int | None = None
    train: bool = False
    peers: Sequence[str] = ()
    rounds: int = 5

    @property
    def names(self) -> list[str]:
        """The names of the sides that are compared."""
        return ["eager", *self.peers, *self.plans]

    @property
    def steps(self) -> int:
        """How often `run` reports progress."""
        return len(self.names) + self.rounds


def run(
    job: Job, progress: Callable[[], Any] = lambda: None, tasks: Sequence[str] = ("memory", "time")
) -> dict[str, dict[str, Any]]:
    """Run a benchmark, and return the figures of each side."""
    if any(options.get("memory") is not None for options in job.plans.values()):
        return _apart(job, progress)
    figures: dict[str, dict[str, Any]] = {name: {} for name in job.names}
    for task in tasks:
        for message in in_fresh_process(job, task):
            for name, found in message.items():
                figures[name].update(found)
            if task == "memory" or not message:
                progress()
    return figures


def _apart(job: Job, progress: Callable[[], Any]) -> dict[str, dict[str, Any]]:
    """A limit is on a whole process, so each side gets its own, one after another."""
    figures = {}
    for name in job.names:
        (figures[name],) = in_fresh_process(job, f"{_ALONE}{name}")
        progress()
    eager = median(figures["eager"]["times"])
    for side in figures.values():
        times = side.pop("times")
        side |= {"seconds": median(times), "ratio": median(times) / eager}
        side["spread"] = (min(times) / eager, max(times) / eager)
    return figures


def in_fresh_process(job: Job, task: str) -> Iterator[dict[str, Any]]:
    """Run one task of a benchmark in a new Python process, and yield what it reports."""
    from lastuse.measuring.memory import ENVIRONMENT

    environment = {**os.environ, **(ENVIRONMENT if task == "memory" else {})}
    command = [sys.executable, "-m", __name__, task, json.dumps(asdict(job))]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            message = json.loads(line)
            if "message" in message:
                raise getattr(errors, message["error"])(message["message"])
            yield message
    if process.returncode:
        raise errors.Error(f"the process that measures {task} ended with status {process.returncode}")


def _sides(job: Job) -> Iterator[tuple[str, Any]]:
    from lastuse.measuring import sides
    from lastuse.measuring.models import ModelOptions, load_model

    model, args = load_model(job.model, ModelOptions(job.batch, job.seq, job.train))
    yield "eager", sides.eager(model, args, job.train)
    for name in job.peers:
        yield name, sides.PEERS[name](model, args, job.train)
    for name, options in job.plans.items():
        yield name, sides.planned(model, args, job.train, **options)


def _memory(job: Job) -> Iterator[dict[str, Any]]:
    from lastuse.measuring import memory, sides

    expected = None
    for name, side in _sides(job):
        before = memory.settle()
        found = side.call()
        expected, cuda = expected or found, any(item.is_cuda for item in found)
        figures = {"error": sides.error(found, expected, job.train)}
        del found
        side.release()
        figures["kept_bytes"] = max(memory.settle() - before, 0) if name != "eager" else 0
        figures["peak_bytes"] = memory.working_bytes(side.call, side.release, warm_ups=0, cuda=cuda)
        if side.planned is not None:
            plan = side.planned.plan
            figures |= {"planned_bytes": plan.peak_bytes, "estimated_eager_bytes": plan.eager_bytes}
            figures |= {"arena_bytes": plan.arena_bytes, "lower_bound_bytes": plan.lower_bound_bytes}
            figures |= asdict(side.planned.stats)
        side.release()
        yield {name: figures}


def _time(job: Job, report: Callable[[dict[str, Any]], None]) -> Iterator[dict[str, Any]]:
    from lastuse.measuring.timing import interleaved

    calls, start = {}, perf_counter()
    for name, side in _sides(job):
        calls[name] = side.call
        if side.planned is not None:
            yield {name: {"compile_seconds": perf_counter() - start}}
        start = perf_counter()
    yield {
        name: asdict(timing) for name, timing in interleaved(calls, job.rounds, lambda: report({})).items()
    }


def _alone(job: Job, name: str) -> Iterator[dict[str, Any]]:
    """The process's peak is read before eager runs for the comparison."""
    from lastuse.measuring import memory, sides, timing
    from lastuse.measuring.models import ModelOptions, Weights, load_model

    options = job.plans.get(name)
    weights = Weights.of(options.get("memory") if options else None)
    model, args = load_model(job.model, ModelOptions(job.batch, job.seq, job.train, weights))
    eager = sides.eager(model, args, job.train)
    if options is not None:
        side = sides.planned(model, args, job.train, **options)
    else:
        side = sides.PEERS[name](model, args, job.train) if name in job.peers else eager
    _, *times = (timing.seconds(side.call) for _ in range(job.rounds + 1))
    figures = {"times": times, "peak_bytes": memory.status_bytes("VmHWM"), "error": 0.0}
    if side.planned is not None:
        figures["planned_bytes"] = side.planned.plan.memory_bytes
    if side is not eager:
        figures["error"] = sides.error(side.call(), eager.call(), job.train)
    yield figures


def _main(task: str, description: str) -> None:
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the model prints stays out of the reports

    def report(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=channel)

    job = Job(**json.loads(description))
    try:
        if task.startswith(_ALONE):
            messages = _alone(job, task.removeprefix(_ALONE))
        else:
            messages = _memory(job) if task == "memory" else _time(job, report)
        for message in messages:
            report(message)
    except errors.Error as error:
        report({"error": type(error).__name__, "message": str(error)})
    except Exception as error:
        report({"error": "UsageError", "message": f"{job.model} failed: {type(error).__name__}: {error}"})


if __name__ == "__main__":
    _main(*sys.argv[1:])
