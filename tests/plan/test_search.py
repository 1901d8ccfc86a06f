"""The search has a plan at hand, keeps to its allowance, and leaves no garbage."""

import gc
import logging
import re

import pytest
import torch
from checks import check_training
from torch import nn

import lastuse
from lastuse.ir.kinds import kind_of
from lastuse.ir.nodes import Op, Var
from lastuse.ir.types import tensor
from lastuse.ops import table
from lastuse.plan import by_budget
from lastuse.plan.policies import FOR_A_FIRST_LOOK, FOR_A_REFUSAL, SearchEffort


@pytest.fixture(autouse=True)
def no_plans_on_disk(monkeypatch):
    monkeypatch.setenv("LASTUSE_PLAN_CACHE", "0")


class Coupled(nn.Sequential):
    """No loop over the batch can span it."""

    def __init__(self, layers):
        blocks = (
            (nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16), nn.BatchNorm1d(16)) for _ in range(layers)
        )
        super().__init__(*(layer for block in blocks for layer in block))


def loss(model, x):
    return model(x).square().mul(x).mean()


def test_the_simple_plan_serves_where_the_search_has_no_allowance(monkeypatch):
    for name in ("FOR_A_FIRST_LOOK", "FOR_A_BUDGET", "FOR_A_REFUSAL"):
        monkeypatch.setattr(
            by_budget,
            name,
            SearchEffort(policy=100_000, per_operation=0, bettering=0, hopeless=-1, keeps_misses=True),
        )
    step = check_training(Coupled(12), lambda: [torch.randn(512, 16)], loss, 1e-3, budget="3MiB")
    assert step.plan.decisions.policy.method == "checkpoints" and step.plan.eager_bytes > 6 << 20


def test_a_refusal_keeps_to_the_allowance_of_work(caplog):
    with caplog.at_level(logging.INFO, "lastuse.plan.search"), pytest.raises(lastuse.BudgetError):
        lastuse.train_step(Coupled(24), torch.randn(512, 16), loss=loss, budget="200KiB")
    work = sum(int(re.search(r"work (\d+)", message)[1]) for message in caplog.messages)
    first, last = FOR_A_FIRST_LOOK, FOR_A_REFUSAL
    assert 0 < work <= first.hopeless + first.policy + last.total + last.hopeless + last.policy


def test_a_search_leaves_no_operations_to_the_collector():
    model, x = Coupled(4), torch.randn(512, 16)
    gc.collect(), gc.disable()
    try:
        step = lastuse.train_step(model, x, loss=loss, budget="min")
        gc.set_debug(gc.DEBUG_SAVEALL), gc.collect()
        garbage = sum(type(item) is Op for item in gc.garbage)
    finally:
        gc.set_debug(0), gc.garbage.clear(), gc.enable()
    assert garbage <= len(list(step.plan.function.body.walk()))


def test_equal_layers_are_measured_once(monkeypatch):
    measure, counts = table.TorchOperators._measured, []
    monkeypatch.setattr(table.TorchOperators, "_measured", lambda *args: counts.append(1) or measure(*args))
    measured = []
    for layers in (3, 12):
        counts.clear()
        lastuse.compile(Coupled(layers).eval(), torch.randn(64, 16), budget="64MiB")
        measured.append(len(counts))
    assert 0 < measured[0] == measured[1]


def test_kinds_tell_apart_all_but_the_variables():
    x, y, wide = (
        Var("x", tensor("float32", [4])),
        Var("y", tensor("float32", [4])),
        Var("w", tensor("float32", [5])),
    )

    def add(*args, **options):
        return Op("aten.add.Tensor", args, options, (Var("sum", x.type),))

    calls = [add(x, y), add(x, x), add(x, wide), add(x, 1), add(x, 1.0), add(x, True), add(x, y, alpha=2)]
    assert len(set(map(kind_of, calls))) == len(calls)
    assert kind_of(add(y, x)) is kind_of(calls[0])
