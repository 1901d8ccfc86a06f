"""Scripts that know nothing of lastuse, alone and under `lastuse exec`.

    python benchmarks/unchanged.py [SCRIPT ...] [--share 0.5]

Each script in `scripts/` prints its results as numbers. It runs alone first, and then with a limit of a share
of the anonymous memory that it took. Times are from start to exit, with no plans on disk.
"""

import argparse
import os
import sys
from pathlib import Path

from watching import watch

FOLDER = Path(__file__).with_name("scripts")


def compare(script, share):
    alone = watch([sys.executable, script])
    limit = int(share * alone.anonymous)
    command = [sys.executable, "-m", "lastuse", "exec", "--memory", f"{limit}MiB", script]
    limited = watch(command, env=os.environ | {"LASTUSE_PLAN_CACHE": "0"})
    found, expected = ([float(word) for word in side.output.split()] for side in (limited, alone))
    error = max(abs(one - other) / max(abs(other), 1e-3) for one, other in zip(found, expected, strict=True))
    print(
        f"| {script.stem} | {alone.anonymous:.0f} | {limit} | {limited.anonymous:.0f} | {limited.peak:.0f} "
        f"| {alone.seconds:.0f} | {limited.seconds / alone.seconds:.2f} | {error:.0e} |"
    )
    print(limited.errors.splitlines()[-1], flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scripts", nargs="*", default=sorted(path.stem for path in FOLDER.glob("*.py")))
    parser.add_argument("--share", type=float, default=0.5)
    options = parser.parse_args()
    print("| Script | Alone, anonymous MiB | Limit | Anonymous | Resident | Alone, s | Time | Error |")
    for name in options.scripts:
        compare(FOLDER / f"{name}.py", options.share)


if __name__ == "__main__":
    main()
