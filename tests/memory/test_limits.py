"""Which limit holds, and who gives way under it."""

import copy
import gc
import threading

import pytest
import torch
from memory_support import MIB, held_bytes, network, on_linux, tight
from torch import nn
from watching_support import pauses_of

import lastuse
from lastuse.devices.cpu import arena
from lastuse.memory.access import is_in_scratch
from lastuse.memory.ledger import HOST_LEDGER

pytestmark = on_linux
IDS, GIB = torch.randint(300, (3, 40)), 1 << 30


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def heavy():
    """96 MiB."""
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(6))).eval()


def test_the_smallest_limit_holds_until_its_block_ends():
    with lastuse.limit(90 * GIB):
        with lastuse.limit("80GiB"), lastuse.limit(100 * GIB):
            assert HOST_LEDGER.limit_bytes == 80 * GIB
            assert lastuse.compile(network(), IDS, memory=85 * GIB).plan.process.limit_bytes == 80 * GIB
        gc.collect()
        assert HOST_LEDGER.limit_bytes == 90 * GIB
    assert HOST_LEDGER.limit_bytes is None


@pytest.mark.parametrize("memory", [None, "plenty", -1, True])
def test_a_limit_must_be_a_size(memory):
    with pytest.raises(lastuse.UsageError, match="limit"):
        lastuse.limit(memory)
    assert HOST_LEDGER.limit_bytes is None


def test_a_model_that_was_planned_before_plans_inside_a_later_limit():
    model, x = nn.Sequential(nn.Linear(8, 4096), nn.GELU(), nn.Linear(4096, 1)).eval(), torch.randn(8192, 8)
    fast = lastuse.compile(model, budget="1GiB")
    expected = [fast(x) for _ in range(6)][-1]  # enough for a shortcut
    assert fast.plan.peak_bytes > 120 * MIB
    with lastuse.limit(limit := tight()):
        torch.testing.assert_close(fast(x), expected)
        assert fast.plan.peak_bytes < 90 * MIB and fast.plan.memory_bytes <= limit
    fast(x)
    assert fast.plan.peak_bytes > 120 * MIB


def test_a_limit_goes_with_its_model_and_with_remove():
    lastuse.compile(network(), IDS, memory=tight())
    assert lastuse.compile(network(), IDS).plan.process.limit_bytes is None
    fast = lastuse.apply(model := network(), IDS, memory=tight())
    lastuse.apply(model, memory=90 * GIB).remove()
    assert HOST_LEDGER.limit_bytes is None and fast.plan.process.limit_bytes


def test_the_limit_that_a_refusal_names_replaces_the_refused_one():
    model, large = nn.Linear(1, 4096).eval(), torch.ones(12288, 1)
    fast = lastuse.compile(model, large[:2], memory=tight())
    with pytest.raises(lastuse.BudgetError) as refusal:
        fast(large)
    assert HOST_LEDGER.limit_bytes is not None
    assert lastuse.compile(model, memory=refusal.value.smallest)(large).shape == (12288, 4096)


def test_automatic_limits_agree_and_are_shared_among_ranks(monkeypatch):
    with lastuse.limit("auto"):
        whole = HOST_LEDGER.limit_bytes
        assert lastuse.compile(network(), IDS, memory="auto").plan.process.limit_bytes == whole
    gc.collect()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with lastuse.limit("auto"):
        assert HOST_LEDGER.limit_bytes < held_bytes() + whole // 3


def test_an_idle_models_weights_give_way():
    """In a process of its own, which has no other thread and nothing else to move."""
    script = """
        from lastuse.memory.access import is_in_scratch
        torch.set_grad_enabled(False)
        def heavy():
            return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(6))).eval()
        lastuse.compile(nn.Linear(2, 2).eval(), torch.ones(2, 2))  # imports
        limit, x = held() + 300 * MIB, torch.randn(1, 2048)
        for kind in ("made under the limit", "planned", "unplanned"):
            idle = None if kind == "made under the limit" else heavy()
            with lastuse.limit(limit):
                idle = idle or heavy()
                expected = idle(x)
                if kind == "planned":
                    lastuse.apply(idle)
                assert not is_in_scratch(idle[0].weight), kind
                assert lastuse.compile(nn.Linear(1, 4096).eval())(torch.ones(12288, 1)).nbytes == 192 * MIB
                assert is_in_scratch(idle[0].weight), kind
                torch.testing.assert_close(idle(x), expected)
        pause(limit)
    """
    (last,) = pauses_of(script)
    assert last.peak <= last.note


def test_weights_that_another_thread_may_be_using_keep_their_storage():
    gc.collect()
    limit, used, done = held_bytes() + 300 * MIB, heavy(), threading.Event()

    def use():
        while not done.is_set():
            used[0].weight.detach()[0].sum()

    (thread := threading.Thread(target=use)).start()
    try:
        with pytest.raises(lastuse.BudgetError):
            lastuse.compile(nn.Linear(1, 4096).eval(), torch.ones(12288, 1), memory=limit)
    finally:
        done.set(), thread.join()
    assert not any(map(is_in_scratch, used.parameters()))


def test_a_hopeless_limit_leaves_other_models_in_peace():
    other = heavy()
    with pytest.raises(lastuse.BudgetError):
        lastuse.compile(network(), IDS, memory="1MiB")
    assert not any(map(is_in_scratch, other.parameters()))


def test_a_copy_of_a_limited_model_has_its_own_limit():
    lastuse.apply(model := network().eval(), memory=90 * GIB)
    expected, twin = model(IDS), copy.deepcopy(model)
    del model
    gc.collect()
    assert torch.equal(twin(IDS), expected) and HOST_LEDGER.limit_bytes == 90 * GIB


def test_an_idle_arena_goes_with_the_last_plan_that_could_fill_it():
    def planned(rows):
        layers = nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 8)).eval()
        (fast := lastuse.compile(layers, exact=True))(torch.randn(rows, 8))
        return fast

    gc.collect(), arena.release()
    before, _small, large = arena.mapped_bytes(), planned(16), planned(40_000)
    assert arena.mapped_bytes() - before > 300 * MIB
    del large
    gc.collect()
    assert arena.mapped_bytes() - before < MIB


def test_a_tight_limit_gets_the_pages_that_loading_the_libraries_has_touched():
    script = """
        model, x = nn.Linear(8, 8).eval(), torch.ones(2, 8)
        expected = lastuse.compile(model)(x)
        before = status_bytes("RssFile")
        assert torch.equal(lastuse.compile(model, memory=held() + 16 * MIB)(x), expected)
        pause(before - status_bytes("RssFile"))
    """
    (last,) = pauses_of(script)
    assert last.note > 16 * MIB
