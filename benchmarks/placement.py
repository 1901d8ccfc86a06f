"""Hold the placement solver to its targets: python benchmarks/placement.py [DATA]

DATA holds the folders minimalloc/ and idealloc/. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from lastuse import PlacementError
from lastuse.placement import Buffer, check, height, lower_bound, native, solve
from lastuse.placement.csv import read_csv
from lastuse.placement.solver import solve_repeatably

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests" / "placement"))

from problems import least_by_brute_force, model_like, small  # noqa: E402

FORMS = {
    "as given": lambda buffers: buffers,
    "shuffled": lambda buffers: random.Random(0).sample(buffers, len(buffers)),
    "reversed": lambda buffers: [replace(one, lower=-one.upper, upper=-one.lower) for one in buffers],
}


def verdict(met: bool, target: str) -> bool:
    print(f"{'met' if met else 'MISSED'}: {target}\n", flush=True)
    return met


def fits(buffers: list[Buffer], capacity: int) -> bool | None:
    """`None` if time ran out."""
    try:
        offsets = solve(buffers, capacity, time_limit=20)
    except PlacementError as error:
        return False if error.proved else None
    check(buffers, offsets, capacity)
    return True


def planned(buffers: list[Buffer]) -> tuple[float, float]:
    """The waste and the seconds of the solver that plans use."""
    start = time.perf_counter()
    offsets = solve_repeatably(buffers)
    seconds = time.perf_counter() - start
    check(buffers, offsets)
    return height(buffers, offsets) / lower_bound(buffers) - 1, seconds


def minimalloc(files: list[Path]) -> bool:
    problems = [(read_csv(file).buffers, int(file.suffixes[0][1:])) for file in files]
    met = len(files) == 11
    print(f"{'seconds':10}" + "".join(f"{file.name[0]:>7}" for file in files) + "  total  fit")
    for name, transform in FORMS.items():
        times, fitted = [], 0
        for buffers, capacity in problems:
            start = time.perf_counter()
            fitted += bool(fits(transform(buffers), capacity))
            times.append(time.perf_counter() - start)
        print(f"{name:10}" + "".join(f"{seconds:7.3f}" for seconds in [*times, sum(times)]) + f"{fitted:5}")
        met &= fitted == len(files) and sum(times) <= 20
    return verdict(met, "all eleven MiniMalloc problems fit, in 20 s in all")


def pack(file: Path) -> tuple[list[int], float, float]:
    """The offsets, seconds and peak MiB of the whole command."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "lastuse", "pack", str(file), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        offsets = list(json.load(process.stdout)["offsets"].values())
        usage = os.wait4(process.pid, 0)[2]
    return offsets, time.perf_counter() - start, usage.ru_maxrss / 1024


def idealloc(files: list[Path]) -> bool:
    met = len(files) == 4
    packed = [pack(file) for file in files]  # First, since a child's peak memory starts from its parent's.
    for file, (offsets, seconds, mebibytes) in zip(files, packed, strict=True):
        buffers = read_csv(file).buffers
        check(buffers, offsets)
        waste = height(buffers, offsets) / lower_bound(buffers) - 1
        plan_waste, plan_seconds = planned(buffers)
        print(
            f"{file.stem:26}{len(buffers):6} buffers  pack: {waste:.3%} {seconds:5.1f} s {mebibytes:4.0f} MiB"
            f"  as in a plan: {plan_waste:.3%} {plan_seconds:.2f} s"
        )
        met &= waste <= 0.01 and seconds < 30 and mebibytes < 1024
    return verdict(met, "the four idealloc problems are within 1% of the bound, each in 30 s and 1 GiB")


def models() -> bool:
    met = True
    for count in (400, 4000, 40_000):
        results = [planned(model_like(seed, count, saved)) for seed in range(8) for saved in (0, 0.1, 0.3)]
        waste, seconds = map(max, zip(*results, strict=True))
        print(f"{count:6} buffers, worst of {len(results)}: {waste:.3%} {seconds:.2f} s")
        met &= waste <= 0.01 and seconds < 1
    return verdict(met, "model-like problems are within 1% of the bound, each in 1 s")


def brute_force(count: int = 2000) -> bool:
    agreed = 0
    for seed in range(count):
        buffers = small(seed)
        least = least_by_brute_force(buffers)
        expected = {2**20: False} if least is None else {max(least - 1, 0): False, least: True}
        agreed += all(fits(buffers, capacity) is answer for capacity, answer in expected.items())
    return verdict(agreed == count, f"{agreed} of {count} small problems are answered as by brute force")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=ROOT.parent / "shared" / "data" / "placement")
    data = parser.parse_args().data
    hard, real = (sorted((data / name).glob("*.csv")) for name in ("minimalloc", "idealloc"))
    if not hard or not real:
        parser.error(f"{data} lacks minimalloc/*.csv or idealloc/*.csv")
    native.available()  # Build before anything is timed.
    sys.exit(not all([minimalloc(hard), idealloc(real), models(), brute_force()]))


if __name__ == "__main__":
    main()
