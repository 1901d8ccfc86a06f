"""With an optimizer, planned steps follow eager's."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from checks import allocated_peak, assert_same
from torch import nn, optim

import lastuse

GRADIENT_BYTES = 6 * 128 * 128 * 8


def deep():
    return nn.Sequential(
        *(layer for _ in range(6) for layer in (nn.Linear(128, 128, bias=False), nn.Tanh()))
    ).double()


def loss(model, x):
    return (model(x) - x).square().mean()


def batch():
    return torch.randn(4, 128, dtype=torch.float64)


class Normalised(optim.SGD):
    """Looks at all gradients together."""

    def step(self):
        gradients = [item.grad for group in self.param_groups for item in group["params"]]
        total = nn.utils.get_total_norm(gradients)
        for gradient in gradients:
            gradient.div_(total)
        super().step()


def training(make, clip=None, accumulate=False, **options):
    """Takes the same steps both ways, with two parameter groups and a scheduler."""
    sides = []
    for model in (first := deep(), copy.deepcopy(first)):
        groups = [{"params": model[:4].parameters(), "lr": 0.02}, {"params": model[4:].parameters()}]
        optimizer = make(groups, lr=0.01)
        sides.append((model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.8)))
    (model, optimizer, scheduler), (reference, eager, eager_scheduler) = sides
    step = lastuse.train_step(model, loss=loss, optimizer=optimizer, clip_grad_norm=clip, **options)
    for _ in range(4):
        for function in (step.accumulate, step)[not accumulate :]:
            expected = loss(reference, x := batch())
            expected.backward()
            assert_same(function(x), expected.detach(), 1e-8)
        if clip:
            assert_same(step.grad_norm, nn.utils.clip_grad_norm_(reference.parameters(), clip), 1e-8)
        eager.step()
        eager.zero_grad()
        scheduler.step()
        eager_scheduler.step()
    assert_same(model.state_dict(), reference.state_dict(), 1e-8)
    torch.testing.assert_close(optimizer.state_dict()["state"], eager.state_dict()["state"])
    assert all(item.grad is None for item in model.parameters())
    return step


ELEMENTWISE = [
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop),
    *(optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
    partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    partial(optim.AdamW, amsgrad=True, maximize=True, foreach=True),
    partial(optim.AdamW, fused=True),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", ELEMENTWISE)
def test_gradients_are_freed_as_parameters_are_updated_by_slices(make):
    budget = GRADIENT_BYTES // 2
    step = training(make, budget=budget)
    x = batch()
    assert allocated_peak(lambda: step(x)) <= step.plan.peak_bytes <= budget


@pytest.mark.parametrize("make", [optim.Adafactor, optim.Muon, Normalised])
def test_other_optimizers(make):
    step, x = training(make), batch()
    assert allocated_peak(lambda: step(x)) <= step.plan.peak_bytes


def test_clipping_holds_all_gradients_and_says_so():
    step, x = training(optim.AdamW, clip=0.01), batch()
    assert GRADIENT_BYTES <= allocated_peak(lambda: step(x)) <= step.plan.peak_bytes
    assert "clip_grad_norm needs all gradients" in str(step.plan)


def test_accumulation():
    training(optim.AdamW, accumulate=True)


def test_a_hook_on_the_optimizer_sees_every_gradient_once():
    model, seen = deep(), []
    optimizer = optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(
        lambda *_: seen.append([item.grad is not None for item in model.parameters()])
    )
    lastuse.train_step(model, loss=loss, optimizer=optimizer)(batch())
    assert seen == [[True] * 6]


def test_two_processes_average_as_distributed_data_parallel_does():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("two_processes.py")
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=2", script], capture_output=True, text=True, timeout=300
    )
    assert done.stdout.count("agrees") == 2, done.stderr
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_early_update_never_shows_through_shared_memory(is_frozen):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(64, 64), nn.Tanh())))
        model[2].weight.data = model[6].weight.data
        model[2].weight.requires_grad_(not is_frozen)
        return model, torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)

    def loss(model, x):
        return model(x).pow(2).sum()

    (model, optimizer), (eager, reference), x = make(), make(), torch.randn(8, 64)
    lastuse.train_step(model, loss=loss, optimizer=optimizer, budget="min")(x)
    loss(eager, x).backward()
    reference.step()
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
