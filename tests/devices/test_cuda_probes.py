"""Probes on a GPU stay inside the limit, see only their own kernel, and count a workspace once."""

import threading
from contextlib import nullcontext

import pytest
import torch
from checks import operators
from cuda_support import MIB, held_bytes, needs_gpu, within, workspace_bytes
from torch import nn
from torch.profiler import ProfilerActivity, profile

import lastuse
from lastuse.measuring.memory import working_bytes
from lastuse.ops import probe

pytestmark = needs_gpu


@pytest.fixture(autouse=True)
def unprobed():
    probe._probe.cache_clear()


def test_the_workspace_is_what_a_small_product_takes():
    x = torch.ones(8, 8, device="cuda")
    taken = working_bytes(lambda: x @ x, cuda=True) - 512
    assert taken <= workspace_bytes() <= taken + 2 * MIB * bool(taken)


@pytest.mark.parametrize(
    "multiply",
    [nn.functional.linear, lambda x, weight: torch.addbmm(x[0, 0], x[None], weight.T[None])],
    ids=["modelled", "found by a probe"],
)
def test_a_product_that_is_too_large_to_probe_has_one_workspace(multiply):
    x, weight = torch.ones(4, 1024, device="cuda"), torch.zeros(16384, 1024, device="cuda")
    fast = lastuse.compile(multiply, (x, weight), budget=workspace_bytes() + 2 * MIB)
    assert "for" not in operators(fast.plan)
    assert working_bytes(lambda: fast(x, weight), cuda=True) <= fast.plan.peak_bytes


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize(
    "function",
    [lambda x: x[:, -256:].sin().sum(), lambda x: x[:, ::2].amax(0), lambda x: x.sum(1)],
    ids=["wide gaps", "narrow gaps", "no gaps"],
)
def test_planning_stays_inside_the_limit(function, budget):
    x = torch.ones(2048, 8192, device="cuda")  # 64 MiB
    limit = (held_bytes() + 48 * MIB) * 8 // 7
    within(limit, lambda: lastuse.compile(function, x, memory=limit, budget=budget))


def test_a_part_with_gaps_is_probed_without_them():
    x = torch.ones(2048, 8192, device="cuda")
    plan = lastuse.compile(lambda x: x[:, :16].histc(), x, budget="1MiB").plan
    assert plan.peak_bytes < 64 << 10


def test_a_kernel_is_not_probed_if_its_scratch_would_pass_the_budget():
    """Its operand and its results fit."""
    x, weight = torch.ones(8, 16, 256, 240, device="cuda"), torch.ones(1, 16, 1, 1, device="cuda")  # 30 MiB
    taken = working_bytes(lambda: torch.conv2d(x, weight), cuda=True)
    budget = x.nbytes + taken - 4 * MIB if taken > 8 * MIB else x.nbytes
    within(
        held_bytes() + budget, lambda: lastuse.compile(torch.conv2d, (x, weight), budget=budget, exact=True)
    )


def test_what_another_thread_allocates_is_not_scratch(monkeypatch):
    def beside_another_thread(name):
        def call(*args, **kwargs):
            other = threading.Thread(target=lambda: torch.empty(8 * MIB, dtype=torch.uint8, device="cuda"))
            other.start(), other.join(), turns.append(name)
            return kernel(name)(*args, **kwargs)

        return call

    x, kernel, turns = torch.randn(32, 64, device="cuda"), probe.kernel, []
    monkeypatch.setattr(probe, "kernel", beside_another_thread)
    assert lastuse.compile(lambda x: x.tanh().sum(0), x).plan.peak_bytes <= 2 * x.nbytes
    assert turns


@pytest.mark.parametrize("is_profiled", [False, True])
def test_scratch_is_found_under_a_profiler_too(is_profiled):
    x, weight = torch.randn(2, 64, 32, 32, device="cuda"), torch.randn(2, 64, 3, 3, device="cuda")
    with profile(activities=[ProfilerActivity.CPU]) if is_profiled else nullcontext():
        fast = lastuse.compile(torch.conv2d, (x, weight), exact=True)
    taken = working_bytes(lambda: fast(x, weight), cuda=True)
    assert taken <= fast.plan.peak_bytes <= taken + (2 * MIB if taken > MIB else 0)


def test_planning_leaves_the_peak_statistics_alone():
    peak = torch.empty(8 * MIB, device="cuda").nbytes + torch.cuda.memory_allocated()
    lastuse.compile(torch.erf, torch.ones(3, device="cuda"))
    assert torch.cuda.max_memory_allocated() >= peak
