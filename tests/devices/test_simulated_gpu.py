"""Run the CUDA tests, and some that are written for any device, on the simulated one.

A process cannot be rid of it again, so they get one of their own. To run all of a file there:

    ./run test --simulated-gpu --on-gpu tests/training/test_step.py
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import simulated_gpu
import torch

TESTS = Path(__file__).parents[1]
RANDOM = "plan/test_random_budgets.py::test_"
STEP = "training/test_step.py::test_"
FOR_ANY_DEVICE = [
    "compiled/test_reuse_hazards.py",
    "training/test_optimizers.py",
    f"{STEP}a_language_model_with_tied_weights_and_ignored_labels[0.0]",
    f"{STEP}batch_norm_is_updated_once_though_it_is_recomputed[False]",
    *(f"{RANDOM}exact_plans_give_the_same_bits[{seed}]" for seed in range(24)),
    *(f"{RANDOM}any_budget_gives_the_same_results[{seed}]" for seed in range(6)),
    f"{RANDOM}any_budget_gives_the_same_gradients[1]",
]
# These are about the host's arena or processes, or count bytes without a GPU's rounding.
FOR_THE_HOST = """custom_operator_keeps planned_call_inside_another memory_levels_off written_in_place
    forked_child two_processes""".split()


@pytest.mark.skipif(
    bool(torch.version.cuda or torch.version.hip) or simulated_gpu.is_installed(),
    reason="needs torch's CPU build",
)
@pytest.mark.parametrize("release", simulated_gpu.BUILDS)
def test_on_the_simulated_device(release, monkeypatch):
    """The tests for any device have budgets with no room for a workspace that each product takes."""
    monkeypatch.delenv("PYTHONWARNINGS")  # each test there is checked for fallbacks by itself
    chosen = sorted(TESTS.glob("devices/test_cuda*.py"))
    if simulated_gpu.BUILDS[release].keeps_workspace:
        chosen += [TESTS / name for name in FOR_ANY_DEVICE]
    options = ["-q", "-rs", "--simulated-gpu", "--on-gpu", "-k", f"not ({' or '.join(FOR_THE_HOST)})"]
    options += ["--simulated-release", release]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options, *map(str, chosen)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]
    assert re.search(r"\d+ passed", done.stdout) and "needs a CUDA GPU" not in done.stdout
