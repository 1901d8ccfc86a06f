"""Compiling stops where it does not pay, and the calls still give eager's results."""

import copy
import random
import warnings

import pytest
import torch
from checks import assert_same_gradients
from torch import nn
from torch.testing import assert_close

import lastuse
from lastuse.jit import payoff
from lastuse.jit.payoff import Account, Payoff


class Tree(nn.Module):
    def __init__(self):
        super().__init__()
        self.leaf, self.join = nn.Linear(4, 8), nn.Linear(16, 8)

    def forward(self, tree):
        if isinstance(tree, tuple):
            return self.join(torch.cat([self.forward(side) for side in tree], 1)).tanh()
        return self.leaf(tree)


def grow(leaves, shapes, rows=1):
    if leaves == 1:
        return torch.randn(rows, 4)
    return grow(left := shapes.randrange(1, leaves), shapes, rows), grow(leaves - left, shapes, rows)


def captures(fast):
    call = fast._lastuse_forward
    return call.dispatcher.captures.count + call.differentiator.captures.count


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    """After three captures, whatever the clock says."""
    monkeypatch.setattr(payoff, "_SOME_DEBT", 3)
    monkeypatch.setattr(payoff, "_MOST_DEBT", 3)
    monkeypatch.setattr(payoff, "_SHARE", 0)


def told(calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calls()
    return [str(item.message) for item in caught if "lastuse" in str(item.message)]


@pytest.mark.runs_as_python
def test_a_model_over_trees_trains_as_python_and_is_told_once():
    model, shapes = Tree(), random.Random(0)
    eager, fast = copy.deepcopy(model), lastuse.apply(model, train=True)

    def train():
        for leaves in (5, 6, 7, 8, 9, 4, 8):
            tree = grow(leaves, shapes)
            model(tree).sum().backward(), eager(tree).sum().backward()

    (message,) = told(train)
    assert "stopped compiling" in message and "structure" in message and captures(fast) == 3
    assert not any("differentiator" in vars(part) for part in list(fast._lastuse_forwards)[1:])
    assert_same_gradients(model, eager, 1e-5)


@pytest.mark.runs_as_python
def test_calls_that_have_a_capture_stay_planned_and_a_much_larger_one_gets_its_own():
    fast = lastuse.compile(lambda x, scale: (x * scale).sin().sum())
    (message,) = told(lambda: [fast(torch.ones(64), 0.5 * step) for step in range(6)])
    assert "pass a number that changes as a tensor" in message and captures(fast) == 3
    planned = fast.plan
    assert_close(fast(torch.ones(64), 0.0), torch.tensor(0.0))
    assert fast.plan is not planned
    fast(torch.ones(640), 9.0)
    assert captures(fast) == 4


@pytest.mark.runs_as_python
def test_a_call_that_is_not_compiled_has_no_gradients_without_train():
    model, shapes = Tree().eval(), random.Random(0)
    fast = lastuse.compile(model)
    with pytest.warns(RuntimeWarning, match="stopped compiling"):
        results = [fast(grow(leaves, shapes)) for leaves in (5, 6, 7, 8)]
    assert not any(result.requires_grad for result in results)


@pytest.mark.runs_as_python
def test_the_modules_of_a_large_call_are_still_planned():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.scale = nn.Sequential(nn.Linear(4, 2048), nn.ReLU(), nn.Linear(2048, 4)), 0.0

        def forward(self, x):
            return self.layers(x) * self.scale

    model, x = Scaled().eval(), torch.randn(2048, 4)
    fast = lastuse.compile(model)

    def run():
        for step in range(5):
            model.scale = step + 0.5
            assert_close(fast(x), model(x).detach(), atol=1e-4, rtol=1e-4)

    (message,) = told(run)
    assert "around planned modules" in message and "scale keeps changing" in message
    assert fast.plan.eager_parts and 0 < fast.plan.peak_bytes < fast.plan.eager_bytes // 2


@pytest.mark.parametrize("options", [{"whole": True}, {"budget": "64KiB"}])
def test_a_promise_is_kept_at_the_cost_of_compiling(options):
    fast = lastuse.compile(lambda x, scale: (x[:, None] * x * scale).sin().sum(), **options)
    (message,) = told(lambda: [fast(torch.ones(256), 0.5 * step) for step in range(6)])
    assert "mostly in vain" in message and captures(fast) == 6


def test_captures_that_serve_many_calls_go_on():
    fast = lastuse.compile(lambda x, scale: x * scale)
    assert not told(lambda: [fast(torch.ones(4), scale=0.5 * (step // 4)) for step in range(24)])
    assert captures(fast) == 6


def test_a_few_calls_that_come_again_among_many_others_do_not_restart_compiling():
    for declined, pays in ((1, True), (50, False)):
        accounts = Payoff()
        made = [accounts.add(Account(argument_bytes=8, seconds=1)) for _ in range(4)]
        assert not any(accounts.pays(8) for _ in range(declined))
        for account in made:
            account.calls += 2
        assert accounts.pays(8) == pays


def test_compiling_keeps_its_share_of_a_long_time(monkeypatch):
    monkeypatch.setattr(payoff, "_SHARE", 1 / 32)
    for ago, pays in ((10, False), (1000, True)):
        accounts = Payoff()
        for _ in range(4):
            account = accounts.add(Account(argument_bytes=8, seconds=1))
            account.began -= ago
        assert accounts.pays(8) == pays
