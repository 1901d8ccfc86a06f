"""The peak of a whole process under `memory=`, and its time beside eager's.

    python benchmarks/process.py JOB [LIMIT ...] [--rounds N] [--alone] [--cold] [--chart FILE]

Each side has a process of its own from start to end, with default `malloc` settings, and the sides take
turns. The first round compiles, so its time is given apart. A limit of `smallest` is the one that a refusal
names. With `--cold` the checkpoint leaves the page cache before each phase. A limit of `checkpointing` is
eager with gradient checkpointing, and one of `offload` is Accelerate's offload of every weight to the disk.
"""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

MIB = 2**20
phases = {}  # of the job that this process runs


def start(name, memory):
    import jobs

    phases.update(jobs.JOBS[name][0](memory))
    return list(phases)


def run(phase):
    began = time.perf_counter()
    result = phases[phase]()
    return time.perf_counter() - began, result


def peaks():
    import jobs

    from lastuse.support.available import status_bytes

    peak = status_bytes("VmHWM") / MIB
    text = f"peak {peak:.0f} MiB"
    for plan in (item.plan for item in jobs.plans):
        sizes = plan.memory_bytes, plan.peak_bytes, plan.fetched_bytes, plan.spilled_bytes
        text += "; last plan: bound {:.0f}, working {:.0f}, fetched {:.0f}, spilled {:.0f}".format(
            *(size / MIB for size in sizes)
        )
    return peak, text


def refusal(name):
    import lastuse

    try:
        run(start(name, 1)[0])
    except lastuse.BudgetError as error:
        return f"{error.smallest // MIB}MiB"
    raise AssertionError("a limit of one byte was accepted")


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def smallest(name):
    with new_process() as process:
        return process.submit(refusal, name).result()


def evict(name):
    import checkpoints

    for path in checkpoints.folder_of(name).iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reading_seconds(name):
    import checkpoints

    evict(name)
    began, room = time.perf_counter(), bytearray(8 * MIB)
    for path in checkpoints.folder_of(name).iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(room):
                pass
    return time.perf_counter() - began


def disagreement(found, expected):
    if isinstance(expected[0], float):
        return f"within {max(abs(a / b - 1) for a, b in zip(found, expected, strict=True)):.0e}"
    return "the same" if found == expected else "DIFFERENT"


def measure(name, limits, rounds, cold):
    """Prints the figures, and returns each side's peak and the time of its last phase."""
    sides = {limit: new_process() for limit in limits}
    names, *_ = [side.submit(start, name, limit).result() for limit, side in sides.items()]
    seconds, results = {}, {}
    for _ in range(rounds + 1):
        for phase in names:
            for limit, side in sides.items():
                if cold:
                    evict(name)
                took, result = side.submit(run, phase).result()
                seconds.setdefault((limit, phase), []).append(took)
                results.setdefault(limit, []).extend(result)
    points = {}
    for limit, side in sides.items():
        agreement, (peak, text) = (
            disagreement(results[limit], results[limits[0]]),
            side.submit(peaks).result(),
        )
        print(f"{name} {limit or 'eager'}: {text}; results {agreement}")
        for phase in names:
            (first, *times), (_, *others) = seconds[limit, phase], seconds[limits[0], phase]
            ratios = sorted(own / other for own, other in zip(times, others, strict=True))
            steady = f", then {median(times):.2f} s" if times else ""
            ratio = f", {median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})" if times else ""
            print(f"  {phase}: first {first:.2f} s{steady}{ratio}")
        points[limit or "eager"] = peak, median(times or [first])
        side.shutdown()
    return points


def chart(name, points, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    limited = sorted(point for label, point in points.items() if label[0].isdigit())
    axes.plot(*zip(*limited, strict=True), "o-", label="lastuse, under a limit")
    for label, point in points.items():
        if not label[0].isdigit():
            axes.plot(*point, "s", label=label)
    axes.set(title=name, xlabel="the process's peak, MiB", ylabel="seconds", xlim=(0, None))
    axes.set_ylim(0, 1.15 * max(seconds for _, seconds in points.values()))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)


def main():
    import jobs

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs.JOBS)
    parser.add_argument("limits", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="without eager")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--chart", metavar="FILE")
    options = parser.parse_args()
    limits = options.limits or [jobs.JOBS[options.job][1]]
    limits = [smallest(options.job) if limit == "smallest" else limit for limit in limits]
    if options.cold:
        print(f"reading the checkpoint takes {reading_seconds(options.job):.2f} s")
    points = measure(options.job, [None, *limits][options.alone :], options.rounds, options.cold)
    if options.chart:
        chart(options.job, points, options.chart)


if __name__ == "__main__":
    main()
