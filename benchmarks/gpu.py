"""Run the CUDA tests, and measure lastuse beside eager, checkpointing and Inductor, into one JSON file.

    ./run gpu [CASE ...] [--out FILE] [--minutes 7.5] [--card SIZE] [--simulated]

Each part runs in a process of its own, with a share of the time, so one that fails or hangs stops no other.
`--simulated` uses the tests' simulated device and small models. Its times mean nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch
from gpu_cases import CASES

HOME = Path(__file__).parents[1]
TESTS = [str(path) for path in sorted((HOME / "tests/devices").glob("test_cuda*.py"))]
MIB = 1 << 20


def run(command, seconds):
    """What it printed, and why it failed if it did. Interrupting it first lets pytest write its report."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(
            [sys.executable, *command], stdout=output, stderr=errors, cwd=HOME, process_group=0
        )
        failure = ""
        for wait, then in ((seconds, signal.SIGINT), (3, signal.SIGKILL)):
            try:
                child.wait(max(wait, 0))
                break
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, then)
                failure = f"out of time after {seconds:.0f} s"
        output.seek(0)
        errors.seek(0)
        if child.wait() and not failure:
            failure = f"exit status {child.returncode}: {errors.read()[-2000:]}"
        return output.read(), failure


def run_tests(simulated, seconds):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"]
        _, failure = run(["-m", "pytest", *options, *["--simulated-gpu"] * simulated, *TESTS], seconds)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    cases = [case for case in cases if case.get("name")]
    faults = {
        case.get("name"): item.text for case in cases for item in case if item.tag in ("failure", "error")
    }
    skipped = sum(case.find("skipped") is not None for case in cases)
    found = {"passed": len(cases) - len(faults) - skipped, "skipped": skipped, "failed": faults}
    return {**found, "error": failure} if failure else found


def run_case(name, sides, size, options, seconds):
    """The figures of each side, and the case's `size`, which an earlier process may have found."""
    flags = ["--halvings", str(size.get("halvings", 0)), *["--simulated"] * options.simulated]
    flags += ["--card", options.card] if options.card else []
    output, failure = run([str(HOME / "benchmarks/gpu_cases.py"), name, *sides, *flags], seconds)
    found = {side: {"error": failure} for side in sides}
    for line in output.splitlines():
        if line.startswith('{"'):
            found.update(json.loads(line))
    return found


def limited_sides(name):
    """`memory` moves the weights, so it is the last of its process."""
    return ["eager", "budget", *["memory"] * ("llama" in name)]


def other_sides(name):
    checkpoints = CASES[name].trains and "resnet" not in name  # transformers' ResNet has no checkpointing
    return [*["checkpointing"] * checkpoints, "default"]


class Stage(NamedTuple):
    """One round of the cases, or without `sides` the tests. It has a share of the time."""

    share: float
    sides: Callable | None = None


# What matters most comes first. Inductor may compile for minutes.
STAGES = (
    Stage(0.4, limited_sides),
    Stage(0.25),
    Stage(0.2, other_sides),
    Stage(0.15, lambda _: ["inductor"]),
)


def show(name, sides):
    for side, figures in sides.items():
        if "error" in figures:
            print(f"{name:18} {side:14} {figures['error'].strip().splitlines()[0][:80]}", flush=True)
        elif side != "size":
            memory = (
                f"{figures[key] / MIB:9.1f}"
                for key in ("working_bytes", "max_memory_allocated", "max_memory_reserved")
            )
            errors = (
                f"{figures[key]:8.1e}" for key in ("relative_error", "gradient_error") if key in figures
            )
            print(f"{name:18} {side:14}", *memory, f"{1e3 * figures['seconds']:9.1f}", *errors, flush=True)


def run_stage(stage, results, options, end):
    """Yields whenever `results` has more. A case may take up to twice its share of the time until `end`."""
    if stage.sides is None:
        tests = results["tests"] = run_tests(options.simulated, end - time.monotonic())
        print(
            f"tests: {tests['passed']} passed, {len(tests['failed'])} failed",
            tests.get("error", ""),
            flush=True,
        )
        yield
        return
    for place, (name, found) in enumerate(results["cases"].items()):
        waiting = len(results["cases"]) - place
        seconds = (end - time.monotonic()) * (1 if waiting == 1 else min(2 / waiting, 0.7))
        sides = run_case(name, stage.sides(name), found.get("size", {}), options, seconds)
        found.update(sides)
        show(name, sides)
        yield


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: tests {' '.join(CASES)}")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--card", metavar="SIZE", help="size the cases for this much of the GPU")
    parser.add_argument("--simulated", action="store_true")
    options = parser.parse_args()
    chosen = options.cases or ["tests", *CASES]
    if unknown := set(chosen) - {"tests", *CASES}:
        parser.error(f"there is no case {min(unknown)}")
    if not options.simulated and not torch.cuda.is_available():
        parser.error(
            f"torch {torch.__version__} sees no GPU; set PYTHON to one that does, or pass --simulated"
        )

    end, names = time.monotonic() + 60 * options.minutes, [name for name in chosen if name in CASES]
    device = "simulated" if options.simulated else torch.cuda.get_device_name()
    results = {"device": device, "torch": torch.__version__, "cases": {name: {} for name in names}}
    stages = [stage for stage in STAGES if (names if stage.sides else "tests" in chosen)]
    print(f"{'':33}   working allocated  reserved (MiB)  ms    error of gradients")
    for place, stage in enumerate(stages):
        share, now = stage.share / sum(item.share for item in stages[place:]), time.monotonic()
        for _ in run_stage(stage, results, options, now + share * (end - now)):
            options.out.write_text(json.dumps(results, indent=1))
    print(f"wrote {options.out}")
    return int("error" in results.get("tests", {}))


if __name__ == "__main__":
    sys.exit(main())
