import json
import subprocess
import sys


def test_the_demo_saves_memory_with_identical_results():
    done = subprocess.run(
        [sys.executable, "-m", "lastuse", "demo", "--json"], capture_output=True, check=True
    )
    eager, exact, budgeted = json.loads(done.stdout).values()
    assert exact["error"] == 0
    assert budgeted["error"] < 1e-5
    assert budgeted["planned_bytes"] < exact["planned_bytes"] < eager["peak_bytes"]
