"""`memory=`."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from memory_support import MIB, network, on_linux, on_meta, published, tight
from torch import nn

import lastuse
from lastuse.memory.access import is_in_scratch
from lastuse.memory.ledger import HOST_LEDGER

pytestmark = on_linux
IDS = torch.randint(300, (3, 40))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("is_tight", [False, True])
def test_weights_leave_memory_only_where_the_limit_is_tight(is_tight):
    eager = network()
    model = copy.deepcopy(eager)
    fast = lastuse.compile(model, memory=tight() if is_tight else "auto")
    for _ in range(2):
        torch.testing.assert_close(fast(IDS), eager(IDS), rtol=1e-4, atol=1e-5)
        model[1].weight.data.mul_(2), eager[1].weight.data.mul_(2)
    assert is_in_scratch(model[1].weight) == is_tight
    assert fast.plan.memory_bytes <= fast.plan.process.limit_bytes


def test_a_limit_that_cannot_be_met_names_one_that_can():
    model = network()
    with pytest.raises(lastuse.BudgetError, match=r"does not fit in 1.0 MiB: it holds") as refusal:
        lastuse.compile(model, IDS, memory="1MiB")
    smallest = refusal.value.smallest
    assert HOST_LEDGER.limit_bytes != MIB
    assert lastuse.compile(model, IDS, memory=smallest).plan.memory_bytes <= smallest


def test_a_budget_holds_beside_the_limit():
    assert lastuse.compile(network(), IDS, memory=tight(), budget="500KiB").plan.peak_bytes <= 500 << 10
    with pytest.raises(lastuse.BudgetError, match=r"no plan fits in 1.0 KiB"):
        lastuse.compile(network(), IDS, memory=tight(), budget="1KiB")


def free_bytes():
    HOST_LEDGER.tidy()
    return HOST_LEDGER.room().free_bytes


def test_a_process_that_grows_gets_a_smaller_plan_and_at_last_a_warning():
    model, x = nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 1)), torch.randn(5000, 8)
    fast = lastuse.compile(model, x, memory=tight())
    first, room = fast.plan.peak_bytes, free_bytes()
    held = [np.ones(room - first // 2, np.uint8)]
    expected = fast(x)
    assert fast.plan.peak_bytes < first / 2
    held.append(np.ones(64 * MIB, np.uint8))
    with pytest.warns(RuntimeWarning, match="since this call was planned"):
        assert torch.equal(fast(x), expected)


def test_a_plan_that_has_run_stays_while_the_process_grows_into_its_margin(recwarn):
    model, x = nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 1)), torch.randn(5000, 8)
    fast = lastuse.compile(model, x, memory=tight())
    plan, room = fast.plan, free_bytes()
    expected = fast(x)
    _held = np.ones(room - plan.peak_bytes + 6 * MIB, np.uint8)
    assert torch.equal(fast(x), expected)
    assert fast.plan is plan and not recwarn


def test_spare_memory_pins_weights_and_the_report_says_so(tmp_path):
    def wide():
        return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8)))

    published(wide(), path := tmp_path / "model.safetensors", torch.float32)
    model, x = lastuse.map_weights(on_meta(wide), path), torch.randn(2, 2048)
    some, every = (lastuse.compile(model, x, memory=tight() + more).plan for more in (0, 400 * MIB))
    assert every.fetched_bytes == 0 < some.fetched_bytes <= 128 * MIB
    assert "pinned weights" in str(every) and "Fetched" in str(some) and "Fetched" not in str(every)
    process = json.loads(some.to_json())["process"]
    assert sum(process["breakdown"].values()) == some.memory_bytes
    assert [read["name"] for read in process["reads"]] == [f"{layer}.weight" for layer in range(8)]
    assert "7.weight" in some._repr_html_()


@pytest.mark.parametrize("memory", ["plenty", -1, True, 1.5])
def test_a_limit_must_be_a_size(memory):
    with pytest.raises(lastuse.UsageError, match="limit on memory"):
        lastuse.compile(network(), memory=memory)


def test_a_whole_process_runs_trains_and_saves_a_model_that_is_larger_than_its_room(tmp_path):
    script = Path(__file__).with_name("limited_process.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    limit, peak, weights = json.loads(done.stdout)
    assert peak <= limit < peak + weights
