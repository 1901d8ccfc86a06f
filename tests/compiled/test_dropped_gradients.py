"""An optimizer's step over parameters whose gradients a call without `train=True` has dropped."""

import copy

import pytest
import torch
from checks import assert_same
from torch import nn

import lastuse


class Checked(nn.Sequential):
    def forward(self, x):
        return x if x.isnan().any() else super().forward(x)


def parts(cls=nn.Sequential):
    torch.manual_seed(0)
    backbone, head = cls(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).eval(), nn.Linear(8, 1)
    return backbone, head, torch.optim.SGD([*backbone.parameters(), *head.parameters()], 0.1)


def assert_refused(step, *modules):
    weights = [item for module in modules for item in module.parameters()]
    before = copy.deepcopy(weights)
    with pytest.raises(lastuse.UsageError, match="train=True"):
        step()
    assert_same(weights, before)


def as_function(backbone):
    return lastuse.compile(lambda x: backbone(x) * 2)


@pytest.mark.parametrize("plan", [lastuse.apply, lastuse.compile, as_function])
def test_the_step_is_refused_however_often_the_call_has_been_made(plan):
    backbone, head, optimizer = parts()
    fast, x = plan(backbone), torch.randn(4, 8)
    for _ in range(8):
        head(fast(x)).sum().backward()
        assert_refused(optimizer.step, backbone, head)
        backbone.requires_grad_(False)
        optimizer.step()
        backbone.requires_grad_(True)
        optimizer.step()


@pytest.mark.runs_as_python
def test_a_call_that_runs_as_python_drops_them_too():
    backbone, head, optimizer = parts(Checked)
    lastuse.apply(backbone)
    with pytest.warns(RuntimeWarning, match="runs as Python"):
        head(backbone(torch.randn(4, 8))).sum().backward()
    assert_refused(optimizer.step, backbone, head)


def test_a_closure_is_checked_once_it_has_run():
    backbone, head, optimizer = parts()
    lastuse.apply(backbone)
    assert_refused(lambda: optimizer.step(lambda: head(backbone(torch.randn(4, 8))).sum().backward()), head)


@pytest.mark.parametrize("other", ["a shared weight", "zeros"])
def test_other_gradients_do_not_hide_it(other):
    backbone, head, optimizer = parts()
    x = torch.randn(4, 8)
    if other == "zeros":
        backbone(x).sum().backward()
        optimizer.zero_grad(set_to_none=False)
    hidden = lastuse.compile(backbone)(x)
    head(hidden if other == "zeros" else hidden @ backbone[0].weight).sum().backward()
    assert_refused(optimizer.step, backbone, head)


def test_a_planned_step_of_the_head_is_refused():
    backbone, head, optimizer = parts()
    step = lastuse.train_step(head, loss=lambda head, x: head(x).sum(), optimizer=optimizer)
    assert_refused(lambda: step(lastuse.compile(backbone)(torch.randn(4, 8))), backbone, head)


@pytest.mark.parametrize("why", ["frozen", "no_grad", "inference_mode", "in no optimizer"])
def test_a_backbone_that_is_not_meant_to_train_is_left_alone(why):
    backbone, head, optimizer = parts()
    backbone.requires_grad_(why != "frozen")
    if why == "in no optimizer":
        optimizer = torch.optim.SGD(head.parameters(), 0.1)
    lastuse.apply(backbone)
    before = head.weight.clone()
    with getattr(torch, why, torch.enable_grad)():
        hidden = backbone(torch.randn(4, 8))
    head(hidden.clone()).sum().backward()
    optimizer.step()
    assert not head.weight.equal(before)


@pytest.mark.parametrize("is_planned", [False, True])
def test_an_evaluation_between_steps_is_left_alone(is_planned):
    backbone, head, optimizer = parts()
    fast, x = lastuse.compile(lambda x: (hidden := backbone(x), head(hidden))), torch.randn(4, 8)
    step = lastuse.train_step(backbone, loss=lambda model, x: model(x).sum(), optimizer=optimizer)
    fast(x)
    (backbone(x).sum() * 0).backward()
    optimizer.step()
    for _ in range(3):
        before = fast(x)[0]
        if is_planned:
            step(x)
        else:
            backbone(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert not fast(x)[0].equal(before)


def test_parts_that_are_trained_in_turn_are_left_alone_until_they_get_nothing():
    trunk, heads, x = nn.Linear(8, 8), nn.ModuleList(nn.Linear(8, 1) for _ in range(4)), torch.randn(4, 8)
    optimizer = torch.optim.Adam([*trunk.parameters(), *heads.parameters()])
    evaluate = lastuse.compile(lambda x: [head(trunk(x)) for head in heads])

    def train(head):
        optimizer.zero_grad()
        head(trunk(x)).sum().backward()
        optimizer.step()

    for _ in range(3):
        for head in heads:
            train(head)
        evaluate(x)
    train(heads[0])
    evaluate(x)
    assert_refused(lambda: train(heads[0]), trunk, heads)
