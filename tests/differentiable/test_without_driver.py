"""`train=True` where the native driver cannot be had."""

import copy

import pytest
import torch
from checks import assert_same_gradients
from torch import nn

import lastuse


@pytest.mark.parametrize("engine", ["auto", "aot", "vm", "interp"])
@pytest.mark.parametrize("is_scalar", [False, True])
def test_every_engine_runs_every_order(engine, is_scalar, monkeypatch):
    monkeypatch.setattr("lastuse.jit.executable.link", lambda function, pinned: None)
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)), torch.randn(4, 8)
    reference = copy.deepcopy(model)
    fast = lastuse.compile(lambda x: model(x).sum() if is_scalar else model(x), train=True, engine=engine)
    for function in (fast, reference):
        loss = function(x).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(model, reference, 1e-5)
