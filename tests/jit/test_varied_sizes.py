"""Sizes that vary need few captures, few plans and no new search."""

import copy
import logging

import hf_support
import pytest
import torch
from checks import assert_same, assert_same_gradients
from memory_support import on_linux
from torch import nn
from watching_support import pauses_of

import lastuse


@pytest.fixture(autouse=True)
def no_plans_on_disk(monkeypatch):
    monkeypatch.setenv("LASTUSE_PLAN_CACHE", "0")


def logged(caplog, start):
    return [message for message in caplog.messages if message.startswith(start)]


def stack():
    layers = (nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(6))
    return nn.Sequential(*layers)


@pytest.mark.parametrize("budget", [None, "1500KiB"])
def test_a_fixed_capture_takes_over_the_decisions_of_the_last(budget, caplog):
    model = stack()
    eager, fast = copy.deepcopy(model), lastuse.compile(model, train=True, dynamic=False, budget=budget)
    tried = []
    for rows in (400, 420):
        caplog.clear()
        with caplog.at_level(logging.INFO, "lastuse"):
            fast(x := torch.randn(rows, 32)).sum().backward()
        eager(x).sum().backward()
        tried.append([message.split(", ", 1)[1].partition(":")[0] for message in logged(caplog, "limit")])
        model.zero_grad() if rows == 400 else assert_same_gradients(model, eager, 1e-5)
        eager.zero_grad()
    assert 0 < 3 * len(tried[1]) <= len(tried[0]) and tried[1][0] in tried[0]


def test_a_padded_batch_is_taken_to_vary_in_training(caplog):
    model = hf_support.llama().train()
    eager, fast = copy.deepcopy(model), lastuse.apply(model, train=True, budget="64MiB")
    with caplog.at_level(logging.INFO, "lastuse"):
        for length in (21, 13, 25, 9):
            ids, mask = torch.randint(1, 50, (2, length)), torch.ones(2, length, dtype=torch.long)
            mask[0, -3:] = 0
            for side in (model, eager):
                side(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False).loss.backward()
    assert fast._lastuse_forward.differentiator.captures.count == len(logged(caplog, "planned")) == 1
    assert_same_gradients(model, eager, 1e-4)


def test_a_size_is_planned_ahead_to_the_multiple_that_the_model_asks_for():
    def halved(x):
        if x.size(0) % 8:
            raise ValueError("not a multiple of 8")
        return x.reshape(-1, 8).sum(1)

    fast = lastuse.compile(halved, budget="1MiB")
    fast(torch.ones(24)), fast(torch.ones(40))
    plan = fast.plan
    assert_same(fast(torch.ones(56)), torch.full((7,), 8.0))
    assert fast.plan is plan


class TwoResults(nn.Linear):
    def forward(self, x):
        scores = super().forward(x).tanh()
        return scores.sum(), scores * 2


@on_linux
def test_a_wrong_guess_of_the_seed_is_made_once_and_its_replay_serves_the_next_call(caplog):
    model = TwoResults(8, 8)
    eager = copy.deepcopy(model)
    lastuse.apply(model, train=True, memory="auto")
    plans = []
    with caplog.at_level(logging.INFO, "lastuse"):
        for rows in (6, 6, 9):
            x = torch.randn(rows, 8)
            model(x)[1].square().sum().backward(), eager(x)[1].square().sum().backward()
            plans.append(len(logged(caplog, "planned")))
    assert plans == [2, 2, 3]
    assert_same_gradients(model, eager, 1e-5)


def test_a_cache_with_no_room_to_grow_is_refused_and_not_planned_at_each_token(caplog):
    class Cache:
        pass

    def append(cache, row):
        cache.keys = torch.cat([cache.keys, row])
        return cache.keys.sum(0)

    cache, fast = Cache(), lastuse.compile(append, dynamic=True, budget=310 * 1024)
    cache.keys = torch.ones(300, 256)
    with caplog.at_level(logging.INFO, "lastuse"), pytest.raises(lastuse.BudgetError):
        for _ in range(12):
            fast(cache, torch.ones(1, 256))
    assert 1 <= len(logged(caplog, "planned")) <= 2


GROWING = """
    import logging, os
    os.environ["LASTUSE_PLAN_CACHE"] = "0"
    class Cache:
        pass
    lastuse.compile(nn.Linear(2, 2).eval(), torch.ones(2, 2), dynamic=True)  # imports
    plans = []
    class Counting(logging.Handler):
        def emit(self, record):
            plans.extend([record] * record.msg.startswith("planned"))
    logging.getLogger("lastuse").addHandler(Counting()), logging.getLogger("lastuse").setLevel(logging.INFO)
    def append(cache, row):
        for at, keys in enumerate(cache.layers):
            cache.layers[at] = torch.cat([keys, row])
        return sum(keys.sum(0) for keys in cache.layers)
    limit, cache = held() + 60 * MIB, Cache()
    fast = lastuse.compile(append, dynamic=True, memory=limit)
    cache.layers = [torch.ones(2, 16384) for _ in range(8)]
    for length in range(3, 170):
        assert fast(cache, torch.ones(1, 16384))[0] == 8 * length
    assert len(plans) <= 3, len(plans)
    pause(limit)
"""

CONVOLUTIONS = """
    import os
    os.environ["LASTUSE_PLAN_CACHE"] = "0"
    widths = [4, 32, 48, 64, 32, 8]
    pairs = zip(widths, widths[1:])
    blocks = ((nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(8, b), nn.SiLU()) for a, b in pairs)
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    lastuse.compile(nn.Linear(2, 2), train=True)(torch.ones(2, 2)).sum().backward()  # imports
    limit = held() + 24 * MIB
    lastuse.apply(model, train=True, memory=limit)
    for size in ((64, 64), (56, 72), (72, 56)):
        model(torch.randn(8, 4, *size)).square().mean().backward()
    pause(limit)
"""


@on_linux
@pytest.mark.parametrize("script", [GROWING, CONVOLUTIONS], ids=["cache", "convolutions"])
def test_planning_under_a_tight_limit_stays_inside_it(script):
    (last,) = pauses_of(script)
    assert last.peak <= last.note


def test_training_after_calls_of_varied_length_is_captured_once():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8))
    fast = lastuse.compile(model, train=True)
    with torch.no_grad():
        fast(torch.zeros(2, 5, dtype=torch.long)), fast(torch.zeros(2, 7, dtype=torch.long))
    for length in (9, 12):
        tokens = torch.randint(50, (2, length))
        found, expected = (torch.autograd.grad(call(tokens).sum(), model[0].weight) for call in (fast, model))
        torch.testing.assert_close(found, expected)
    assert fast._lastuse_forward.differentiator.captures.count == 1
