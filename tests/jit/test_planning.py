"""Plans are kept on disk, and one that is read back is the plan that would have been made."""

import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models
import torch
from checks import assert_same
from torch import nn

import lastuse
from lastuse.jit import planning
from lastuse.support.file_cache import FileCache


@pytest.fixture
def made(tmp_path, monkeypatch):
    """The requests that reached the planner."""
    requests, make = [], planning._made
    monkeypatch.setenv("LASTUSE_PLAN_CACHE", str(tmp_path))
    monkeypatch.setattr(planning, "WORTH_KEEPING_SECONDS", 0)
    monkeypatch.setattr(planning, "_made", lambda request: requests.append(request) or make(request))
    return requests


def layers(width=256):
    return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32)).eval()


def compiled(model=None, rows=128, **options):
    """Source lines are part of a program, so every model is compiled on this one."""
    model, x = model or layers(), torch.randn(rows, 32)
    fast = lastuse.compile(model, x, **options)
    torch.testing.assert_close(fast(x), model(x))
    return fast


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"budget": "80KiB"},
        {"freeze": True},
        {"dynamic": True, "budget": "min"},
        {"memory": "64GiB", "budget": "1MiB"},
    ],
)
def test_a_model_with_other_weights_gets_the_kept_plan(made, options):
    first, second = compiled(**options), compiled(**options)
    assert len(made) == 1 and second.stats == first.stats
    assert second.plan.breakdown == first.plan.breakdown
    assert "memory" in options or second.plan.to_json() == first.plan.to_json()


def test_generation_and_training_from_kept_plans(made):
    ids, counts = torch.randint(100, (1, 6)), []
    for _ in range(2):
        model = tiny_models.gpt2().eval()
        expected = model.generate(ids, max_new_tokens=3)
        assert torch.equal(lastuse.compile(model).generate(ids, max_new_tokens=3), expected)
        model, x = layers(), torch.randn(128, 32)
        expected = torch.autograd.grad(model(x).square().mean(), model[0].weight)[0]
        lastuse.train_step(model, loss=lambda model, x: model(x).square().mean(), budget="300KiB")(x)
        torch.testing.assert_close(model[0].weight.grad, expected)
        assert_same(model[0].weight.grad, expected, 1e-5)
        counts.append(len(made))
    assert counts[0] == counts[1] >= 3


def test_whatever_a_plan_follows_from_is_in_its_key(made, monkeypatch):
    threads = torch.get_num_threads()
    changes = [
        {},
        {"model": layers(128)},
        {"model": layers().requires_grad_(False)},
        {"model": nn.Sequential(layers()[0], nn.GELU("tanh"), layers()[2]).eval()},
        {"rows": 129},
        {"budget": "1MiB"},
        {"exact": True},
        {"arena": False},
        {"freeze": True},
    ]
    for options in changes:
        compiled(**options)
    monkeypatch.setattr(planning, "_source_digest", lambda: "another release")
    compiled()
    torch.set_num_threads(threads + 1)
    try:
        compiled()
    finally:
        torch.set_num_threads(threads)
    assert len(made) == len(changes) + 2


def test_a_refusal_is_kept(made):
    errors = []
    for _ in range(2):
        with pytest.raises(lastuse.BudgetError) as caught:
            compiled(budget=100)
        errors.append((str(caught.value), caught.value.smallest))
    assert len(made) == 1 and errors[0] == errors[1]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"??" + data[101:]]
)
def test_a_damaged_entry_is_made_again(made, tmp_path, damage):
    compiled()
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    compiled(), compiled()
    assert len(made) == 2


def reaching(data):
    function = data["plan"]["function"]
    function["text"] = function["text"].replace("aten.linear.default", "aten.from_file.default")


@pytest.mark.parametrize("edit", [reaching, lambda data: data["plan"].update(block_sizes=[64]), dict.clear])
def test_an_entry_with_a_right_digest_is_still_checked(made, tmp_path, edit):
    compiled(exact=True)
    data = json.loads(zlib.decompress(next(tmp_path.iterdir()).read_bytes()[32:]))
    edit(data)
    FileCache(tmp_path, 1 << 20).put(planning._key(made[0]), json.dumps(data).encode())
    compiled(exact=True)
    assert len(made) == 2


def test_a_folder_that_cannot_be_used_keeps_nothing(made, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LASTUSE_PLAN_CACHE", str(tmp_path / "file"))
    compiled(), compiled()
    assert len(made) == 2


def test_the_entries_last_used_are_kept_and_other_files_left_alone(tmp_path):
    cache = FileCache(tmp_path, 3500)
    (tmp_path / "notes").write_bytes(bytes(9000))
    for age, key in enumerate("abc"):
        cache.put(key, os.urandom(1000))
        os.utime(cache._path(key), (age, age))
    cache.get("a")
    cache.put("d", os.urandom(1000))
    assert [key for key in "abcd" if cache.get(key)] == [*"acd"] and (tmp_path / "notes").exists()


def test_readers_see_whole_entries_while_others_write_and_trim(tmp_path):
    def use(number):
        cache, key = FileCache(tmp_path, 200), str(number % 5)
        cache.put(key, key.encode() * 1000)
        return cache.get(key) in (None, key.encode() * 1000)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(60)))
