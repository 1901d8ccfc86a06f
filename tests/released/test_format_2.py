"""The files in `format_2/` were written by a release and must never be written again: users have such files.

`released_models.SAVED` says what each holds.
"""

import json
from pathlib import Path

import pytest
import torch
from checks import assert_same, tensors
from memory_support import on_linux
from released_models import SAVED, mlp, rows
from safetensors import safe_open

import lastuse
from lastuse.jit.as_json.plans import machine

FOLDER = Path(__file__).with_name("format_2")


def path_of(name):
    return FOLDER / f"{name}.lastuse"


def assert_serves(loaded, saved):
    """Results, changes to the arguments, and the weights and buffers afterwards are those of the model."""
    model = saved.model()
    for size in saved.sizes:
        own, others = saved.arguments(size), saved.arguments(size)
        with torch.no_grad():
            assert_same(tensors((loaded(*own), own)), tensors((model(*others), others)), 1e-5)
        if budget := saved.options.get("budget"):
            assert loaded.plan.peak_bytes <= loaded.plan.budget == budget
    assert_same(dict(sorted(loaded.state_dict().items())), dict(sorted(model.state_dict().items())), 1e-6)


def test_every_file_is_tested():
    assert {path.stem for path in FOLDER.iterdir()} == SAVED.keys()


@pytest.mark.parametrize("name", SAVED)
def test_on_another_machine_it_gives_the_same_results_and_is_saved_again(name, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr("lastuse.saved.load.machine", lambda: {**machine(), "processor": "another"})
        lastuse.load(path_of(name)).save(tmp_path / "again")
        assert_serves(lastuse.load(path_of(name)), SAVED[name])
    assert_serves(lastuse.load(tmp_path / "again"), SAVED[name])


@pytest.mark.parametrize("name", sorted(SAVED.keys() - {"frozen", "mapped"}))  # those two hold no plan
def test_on_the_machine_that_wrote_it_it_gives_the_same_results(name, monkeypatch):
    """There the stored plan is used, unless lastuse knows that it has changed since."""
    with safe_open(path_of(name), "pt") as file:
        writer = json.loads(file.metadata()["lastuse.description"])["planned"]["machine"]
    same = {key: writer[key] for key in ("torch", "processor", "gpus", "settings")}
    monkeypatch.setattr("lastuse.saved.load.machine", lambda: machine() | same)
    assert_serves(lastuse.load(path_of(name)), SAVED[name])


@on_linux
@pytest.mark.parametrize("name", ["tiled_dynamic", "mapped", "stateful"])
def test_under_a_limit_it_gives_the_same_results(name):
    assert_serves(lastuse.load(path_of(name), memory="auto"), SAVED[name])


def test_ties_kept_results_and_exactness_come_back():
    stateful, exact, (x,) = lastuse.load(path_of("stateful")), lastuse.load(path_of("exact")), rows(64)
    assert stateful.tied.weight is stateful.first.weight
    assert_same(exact(x), mlp()(x).detach())
    assert_same(exact.kept, {"1": mlp()[:2](x).detach()})
