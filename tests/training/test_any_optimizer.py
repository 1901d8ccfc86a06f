"""`train_step` with hooks, subclasses and lists of optimizers, with a limit and without."""

import copy

import pytest
import torch
from memory_support import network, on_linux, tight
from torch import nn, optim

import lastuse
from lastuse.devices.cpu.device import Cpu
from lastuse.memory.access import is_in_scratch

pytestmark = on_linux
IDS = torch.randint(300, (3, 40))


class Named(optim.AdamW):
    def describe(self):
        return "only adds to its base"


class Signed(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.div_(parameter.grad.norm())
        super().step()


def loss(model, ids):
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())


def adamw(parameters, cls=optim.AdamW):
    return cls(parameters, 1e-2, eps=1e-4)


def clipping(optimizer, model):
    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    optimizer.register_step_pre_hook(clip)
    return optimizer


CASES = {
    "subclass": lambda model: [adamw(model.parameters(), Named)],
    "own step": lambda model: [Signed(model.parameters(), 0.1, momentum=0.5)],
    "hook": lambda model: [clipping(adamw(model.parameters()), model)],
    "list": lambda model: [adamw(model[:2].parameters()), optim.SGD(model[2:].parameters(), 0.1)],
    "hook over a list": lambda model: [
        adamw(model[:2].parameters()),
        clipping(optim.SGD(model[2:].parameters(), 0.1), model),
    ],
}


def eager_step(model, optimizers):
    loss(model, IDS).backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(Cpu, "update_elements", 50_000)


@pytest.mark.parametrize("is_limited", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_steps_follow_eagers(case, is_limited):
    eager = network()
    model = copy.deepcopy(eager)
    references, optimizers = CASES[case](eager), CASES[case](model)
    for _ in range(3):
        eager_step(eager, references)
    step = lastuse.train_step(model, loss=loss, optimizer=optimizers, memory=tight() if is_limited else None)
    for _ in range(3):
        step(IDS)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)
    assert all(item.grad is None for item in model.parameters())
    if case != "own step":
        assert is_in_scratch(optimizers[0].state[model[1].weight]["exp_avg"]) == is_limited


def test_hooks_that_come_later_still_run_before_and_after_the_update():
    model, seen = network(), []
    optimizer = clipping(adamw(model.parameters()), model)
    step = lastuse.train_step(model, loss=loss, optimizer=optimizer, memory=tight())
    step(IDS)

    def look(*_):
        seen.append((model[1].weight.detach().clone(), model[1].weight.grad is not None))

    optimizer.register_step_pre_hook(look), optimizer.register_step_post_hook(look)
    before = model[1].weight.detach().clone()
    step(IDS)
    (first, has_first), (second, has_second) = seen
    assert torch.equal(first, before) and torch.equal(second, model[1].weight) and has_first and has_second
    assert not torch.equal(first, second)


def test_a_parameter_in_two_optimizers_is_refused():
    model = network()
    with pytest.raises(lastuse.UsageError, match="same parameter"):
        lastuse.train_step(
            model, loss=loss, optimizer=[adamw(model.parameters()), adamw(model[1].parameters())]
        )
