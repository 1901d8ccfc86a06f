"""Short calls do not go on running in the tiles of a default plan for long ones."""

import copy
import random

import pytest
import torch
from checks import assert_same, assert_same_gradients
from torch import nn

import lastuse
from lastuse.analysis.profile import loop_bounds


class Pooled(nn.Module):
    """Each layer mixes the positions of a text, so its loops go over the batch."""

    def __init__(self):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(3))
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).softmax(1) + x
        return x.square().mean()


def trips(plan):
    bounds = (loop_bounds(op, plan.sizes) for op in plan.function.body.ops if op.name == "for")
    return max((extent / step for extent, step in bounds), default=1)


def for_long_texts(model, **options):
    fast = lastuse.compile(model, **options)
    for length in (200, 256):
        if (loss := fast(torch.randn(32, length, 128))).requires_grad:
            loss.backward()
    model.zero_grad()
    assert trips(fast.plan) >= 4
    return fast


@pytest.mark.parametrize("train", [False, True])
def test_short_calls_get_a_plan_with_fewer_trips_and_long_ones_keep_theirs(train):
    eager = copy.deepcopy(model := Pooled())
    with torch.set_grad_enabled(train):
        large = (fast := for_long_texts(model, train=train)).plan
        plans = []
        for length in (30, 30, 30, 30, 24, 250):
            x = torch.randn(32, length, 128)
            assert_same(found := fast(x), expected := eager(x), 1e-5)
            plans.append(fast.plan)
            if train:
                found.backward(), expected.backward()
                assert_same_gradients(model, eager, 1e-4)
    assert [plan is large for plan in plans] == [True, True, True, False, False, True]
    assert plans[3] is plans[4] and 2 * trips(plans[3]) <= trips(large)
    assert plans[3].peak_bytes <= large.peak_bytes


@torch.no_grad()
def test_plans_for_short_calls_are_made_ever_more_rarely():
    fast, lengths, seen = for_long_texts(Pooled()), random.Random(0), {}
    for _ in range(60):
        fast(torch.randn(32, lengths.randint(2, 128), 128))
        seen[id(fast.plan)] = fast.plan
    assert 2 <= len(seen) <= 5


@pytest.mark.parametrize("options", [{"dynamic": True}, {"budget": "8MiB"}])
@torch.no_grad()
def test_a_plan_that_was_asked_for_serves_all_shorter_calls(options):
    large = (fast := for_long_texts(Pooled(), **options)).plan
    for _ in range(8):
        fast(torch.randn(32, 30, 128))
    assert fast.plan is large
