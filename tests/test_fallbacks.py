"""A test fails if a call falls back to Python and the test did not ask for that."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fallbacks
import pytest
import torch
from torch import nn

import lastuse

pytestmark = pytest.mark.filterwarnings("ignore:lastuse cannot capture")
must_fail = pytest.mark.xfail(raises=pytest.fail.Exception, strict=True, reason="it falls back unasked")


def branching(x):
    return x + 1 if x.sum() > 0 else x


def call():
    assert lastuse.compile(branching)(torch.ones(1)).item() == 2


def call_in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()


def example():
    assert lastuse.compile(branching, torch.ones(1)).plan.eager_parts


def step_that_is_not_one_program():
    model = nn.Linear(1, 1)
    model.weight.register_hook(lambda gradient: gradient * 2)
    lastuse.train_step(model, loss=lambda model, x: model(x).sum())(torch.ones(1))
    assert model.weight.grad.item() == 2


WAYS = [call, call_in_a_thread, example, step_that_is_not_one_program]


@must_fail
@pytest.mark.parametrize("fall_back", WAYS)
def test_a_fallback_fails_the_test(fall_back):
    fall_back()


@pytest.mark.runs_as_python
@pytest.mark.parametrize("fall_back", WAYS)
def test_a_marked_test_may_fall_back(fall_back):
    fall_back()


def test_a_call_that_eager_refuses_too_is_no_fallback():
    with pytest.raises(lastuse.CaptureError):
        lastuse.compile(nn.Linear(2, 2).eval())(torch.ones(3))
    assert fallbacks.take() == []


def test_a_fallback_fails_a_process_that_the_test_starts():
    script = """
import fallbacks, torch, lastuse
fallbacks.forbid()
try:
    lastuse.compile(lambda x: x + 1 if x.sum() > 0 else x)(torch.ones(1))
except RuntimeWarning:
    print("raised", flush=True)
"""
    folder = Path(fallbacks.__file__).parent
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "raised\n")
    assert "fell back to Python" in done.stderr
