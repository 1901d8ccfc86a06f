"""Planning under a budget gives a plan or a BudgetError, and the budget that a refusal names works."""

import random
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lastuse
from lastuse.ops import footprints, probe
from lastuse.plan import planner

KIB = 1 << 10
SHAPE = (1, 1, 256, 384)


@pytest.fixture(autouse=True)
def stop_probes_early(monkeypatch):
    """Small tensors then meet what large ones do: kernels that are too large to probe within the budget."""
    monkeypatch.setattr(footprints, "_ALWAYS_ALLOWED", 512 * KIB)
    monkeypatch.setattr(planner, "FOR_THE_LEAST", replace(planner.FOR_THE_LEAST, steps=2))  # for speed


def overlap_and_add(x):
    frames = x.flatten().unfold(0, 64, 32).sin()
    return F.fold(frames.T[None], (1, x.numel()), (1, 64), stride=(1, 32)).view_as(x)


def convolve_in_double(x):
    return F.conv2d(x.double(), x[..., :3, :3].double(), padding=1).float()


def attend(x):
    rows = x.reshape(1, 384, -1)
    return F.scaled_dot_product_attention(rows, rows, rows, is_causal=True).view_as(x)


def solve(x):
    matrix = x[0, 0] @ x[0, 0].T + torch.eye(x.size(2))
    return torch.linalg.solve(matrix, x[0, 0]).view_as(x)


# Each keeps the shape, and has a kernel with scratch or results as large as its input.
STAGES = [
    overlap_and_add,
    convolve_in_double,
    attend,
    solve,
    lambda x: F.conv2d(x, torch.ones(1, 1, 5, 5), padding=2),
    lambda x: F.conv_transpose2d(x, torch.ones(1, 1, 3, 3), padding=1),
    lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2),
    lambda x: x.flatten().sort()[0].view_as(x),
    lambda x: x - x.flatten().kthvalue(7)[0],
    lambda x: x.roll((1, 2), (2, 3)),
    lambda x: F.max_pool2d(x.mT, 3, 1, 1).mT.contiguous(),
    lambda x: F.interpolate(x.repeat(1, 1, 2, 1), x.shape[2:], mode="bicubic", antialias=True),
    lambda x: (x * 2).mul_(x.detach().double()),
    lambda x: F.group_norm(x.tanh(), 1),
]


class Stages(nn.Module):
    """The seed's own stage, after one that it draws."""

    def __init__(self, seed):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(SHAPE))
        self.stages = [random.Random(seed).choice(STAGES), STAGES[seed % len(STAGES)]]

    def forward(self, x):
        x = x + self.shift
        for stage in self.stages:
            x = stage(x.contiguous())
        return x.square().mean()


def infer(model, x, **options):
    return lastuse.compile(model, x, whole=True, **options).plan


def differentiate(model, x, **options):
    fast = lastuse.compile(model, train=True, whole=True, **options)
    fast(x).backward()
    return fast.plan


def step(model, x, **options):
    return lastuse.train_step(model, x, whole=True, **options).plan


def assert_smallest_works(plan_with, budget):
    with pytest.raises(lastuse.BudgetError) as caught:
        plan_with(budget)
    smallest = caught.value.smallest
    probe._probe.cache_clear()  # as in another process
    assert budget < smallest
    assert plan_with(smallest).peak_bytes <= smallest
    return smallest


@pytest.mark.parametrize("seed", range(len(STAGES)))
@pytest.mark.parametrize("trains", [False, True])
def test_the_smallest_budget_works(trains, seed):
    planned = (differentiate, step)[seed % 2] if trains else infer
    model, x = Stages(seed), torch.randn(SHAPE)
    exact = {"exact": True} if planned is infer and seed % 2 else {}
    budget = random.Random(seed).randrange(64)
    assert_smallest_works(lambda budget: planned(model, x, budget=budget, **exact), budget)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("budget", [0, 700 * KIB])
def test_the_smallest_budget_has_room_for_the_update(optimizer, budget):
    model, x = nn.Linear(512, 512), torch.randn(4, 512)
    options = {"loss": lambda model, x: model(x).square().mean(), "optimizer": optimizer(model.parameters())}
    smallest = assert_smallest_works(lambda budget: step(model, x, budget=budget, **options), budget)
    assert smallest < 1.2 * model.weight.nbytes


@pytest.mark.parametrize("function", [torch.fft.rfft, lambda x: x.kthvalue(7), lambda x: x.cumsum(0)])
def test_a_call_without_an_axis_is_not_overrated(function):
    x = torch.randn(1 << 18)
    smallest = assert_smallest_works(lambda budget: infer(lambda x: function(x), x, budget=budget), 0)
    assert smallest < 1.2 * infer(lambda x: function(x), x).peak_bytes


def test_a_dimension_that_ends_in_a_norm_of_two_passes_is_passed_over():
    def model(y, ids):
        rows = (y * 1).unsqueeze(1).expand(-1, 2, -1, -1).tril().index_select(1, ids % 2)
        rows[0].zero_()
        return F.group_norm(rows, 2, eps=0.1)

    y, ids = torch.randn(6, 16, 1, requires_grad=True), torch.randint(50, (16,))
    for budget in (8000, 12000, 16000, 20000, 24000):
        try:
            found = lastuse.compile(model, train=True, budget=budget)(y, ids)
        except lastuse.BudgetError as error:
            found = lastuse.compile(model, train=True, budget=error.smallest)(y, ids)
        torch.testing.assert_close(found, model(y, ids))
