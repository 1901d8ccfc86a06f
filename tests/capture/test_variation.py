import copy

import pytest
import torch
from checks import assert_same_gradients
from torch import nn
from torch.testing import assert_close

import lastuse


def captures(fast):
    return fast._lastuse_forward.dispatcher.captures.count


def test_sizes_that_were_tied_may_part():
    fast = lastuse.compile(lambda a, b: a.sum(1) + b.sum(), dynamic=True)
    for rows, others in ((3, 3), (5, 2), (4, 4), (2, 7)):
        a, b = torch.randint(9, (rows, 6)), torch.randint(9, (others, 6))
        assert_close(fast(a, b), a.sum(1) + b.sum())
    assert captures(fast) == 2


def test_two_floating_point_tensors_that_are_alike_by_chance_are_not_tied():
    fast = lastuse.compile(lambda a, b: a.sum(1) + b.sum(), dynamic=True)
    for rows, others in ((5, 5), (4, 2)):
        a, b = torch.randn(rows, 6), torch.randn(others, 6)
        assert_close(fast(a, b), a.sum(1) + b.sum())
    assert captures(fast) == 1


class Padding(nn.Linear):
    def forward(self, x):
        return nn.functional.pad(super().forward(x), (0, 1)).square().mean()


class Normalising(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).sin().mean()


@pytest.mark.parametrize("make", [lambda: Padding(4, 4), lambda: Normalising(4)])
def test_one_training_capture_serves_larger_and_smaller_batches(make):
    model = make()
    eager, step = copy.deepcopy(model), lastuse.train_step(model, dynamic=True)
    for rows in (6, 3, 40):
        (loss := eager(x := torch.randn(rows, 4))).backward()
        assert_close(
            (step(x), model.weight.grad, model.state_dict()), (loss, eager.weight.grad, eager.state_dict())
        )
        assert_same_gradients(model, eager, 1e-5)
    assert step._dispatcher.captures.count == 1


def append(state, row):
    state["rows"] = torch.cat([state["rows"], row])
    return state["rows"].cumsum(0)[-1]


@pytest.mark.parametrize("budget", [None, 60_000])
def test_a_growing_argument_is_planned_ahead_as_far_as_the_budget_allows(budget):
    fast = lastuse.compile(append, dynamic=True, budget=budget, exact=True)
    state, seen = {"rows": torch.ones(400, 32)}, set()
    for count in range(401, 431):
        assert_close(fast(state, torch.ones(1, 32)), torch.full((32,), float(count)))
        seen.add(fast.plan)
    assert len(seen) == 1 and fast.plan.peak_bytes <= (budget or 10**6)


@pytest.mark.parametrize(("width", "budget", "plans"), [(8, None, 2), (1 << 17, None, 4), (8, "1MiB", 4)])
def test_small_sizes_are_planned_far_ahead_unless_there_is_a_budget(width, budget, plans):
    fast, seen = lastuse.compile(lambda x: x.sum(1), budget=budget), set()
    for rows in (2, 3, 9, 27):
        assert_close(fast(torch.ones(rows, width)), torch.full((rows,), float(width)))
        seen.add(fast.plan)
    assert len(seen) == plans
