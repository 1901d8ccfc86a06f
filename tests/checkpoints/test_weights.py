"""`map_weights`, and plans that fetch."""

import json
import os
import random
from contextlib import suppress

import pytest
import torch
from checks import operators
from memory_support import network, on_meta, published, unread
from safetensors.torch import load_file, save_file
from torch import nn

import lastuse
from lastuse.checkpoints import reading
from lastuse.memory import warming

IDS = torch.randint(300, (3, 40))
MATRICES = {"0.weight", "1.weight", "4.weight"}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def in_shards(state, folder):
    shard_of = {key: f"part-{at % 2}.safetensors" for at, key in enumerate(state)}
    for name in set(shard_of.values()):
        save_file({key: state[key] for key in state if shard_of[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder


def pickled(state, folder):
    torch.save({key: item.t().contiguous().t() for key, item in state.items()}, folder / "model.pt")
    return folder / "model.pt"


@pytest.mark.parametrize(
    ("dtype", "save"), [(torch.float32, in_shards), (torch.bfloat16, in_shards), (torch.float16, pickled)]
)
@pytest.mark.parametrize("options", [{}, {"budget": "600KiB"}, {"freeze": True}, {"engine": "interp"}])
def test_a_plan_fetches_its_matrices_and_gives_eagers_result(tmp_path, dtype, save, options):
    eager = network().to(dtype)
    model = lastuse.map_weights(on_meta(), save(eager.state_dict(), tmp_path))
    fast = lastuse.compile(model, **options)
    torch.testing.assert_close(fast(IDS), eager.float()(IDS), rtol=1e-4, atol=1e-5)
    assert unread(model) == MATRICES and "lastuse.read_rows" in operators(fast.plan)
    assert fast.plan.resident_bytes < 20_000


def test_exact_plans_and_eager_code_give_the_same_bits(path):
    eager, model = published(network(), path), lastuse.map_weights(on_meta(), path)
    assert torch.equal(lastuse.compile(model, exact=True)(IDS), eager(IDS))
    assert torch.equal(model(IDS), eager(IDS))
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), check_stride=True)


@pytest.mark.parametrize("change", [lambda weight: weight.mul_(2), lambda weight: weight.data[3].add_(1)])
def test_a_changed_weight_stays_changed(path, change):
    eager, model = published(network(), path), lastuse.map_weights(on_meta(), path)
    fast, before = lastuse.compile(model, IDS), path.read_bytes()
    change(model[1].weight), change(eager[1].weight)
    for _ in range(6):
        torch.testing.assert_close(fast(IDS), eager(IDS), rtol=1e-4, atol=1e-5)
    assert path.read_bytes() == before


class Odd(nn.Module):
    """It returns a weight, writes a buffer, ties two names, and looks at a weight's layout."""

    def __init__(self):
        super().__init__()
        self.shown, self.strided, self.plain = (nn.Parameter(torch.randn(8, 8)) for _ in range(3))
        self.tied = self.plain
        self.register_buffer("count", torch.zeros(8, 8))

    def forward(self, x):
        self.count += 1
        return x @ self.plain @ self.tied.t() + self.strided.as_strided(
            (8,), (3,), 5
        ) + self.count, self.shown[2]


def test_what_cannot_be_fetched_is_loaded(path):
    eager, x = Odd(), torch.randn(8, 8)
    save_file({key: item for key, item in eager.state_dict().items() if key != "plain"}, path)
    model = lastuse.map_weights(on_meta(Odd), path)
    fast = lastuse.compile(model)
    for _ in range(2):
        torch.testing.assert_close(fast(x), eager(x))
    assert model.tied is model.plain and unread(model) == {"plain"}


class Scaled(nn.Linear):
    """It has state besides its parameters."""

    def __init__(self):
        super().__init__(4, 4)
        self.extra = {"scale": random.random(), "shift": torch.randn(4)}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def forward(self, x):
        return super().forward(x) * self.extra["scale"] + self.extra["shift"]


def older(key):
    return key.replace("parametrizations.weight.original0", "weight_g").replace(
        "parametrizations.weight.original1", "weight_v"
    )


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        Scaled,
        lambda: nn.BatchNorm1d(4),
        lambda: nn.LSTM(4, 4),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    ],
)
def test_modules_load_an_older_checkpoint_in_their_own_ways(tmp_path, make):
    eager, x = make().eval(), torch.randn(3, 4)
    state = {older(key): item for key, item in eager.state_dict().items() if key != "num_batches_tracked"}
    torch.save(state, tmp_path / "model.pt")
    with torch.enable_grad():
        model = lastuse.map_weights(on_meta(make).eval(), tmp_path / "model.pt")
    torch.testing.assert_close(model(x), eager(x))
    torch.testing.assert_close(lastuse.compile(model)(x), eager(x))


def test_keys_without_a_place_are_refused_and_hidden_files_are_passed_over(path):
    eager = published(network(), path)
    path.with_name(f"._{path.name}").write_bytes(b"attributes")
    with pytest.raises(lastuse.FormatError, match=r"no place for 4\.bias, 4\.weight"):
        lastuse.map_weights(on_meta()[:4], path.parent)
    assert torch.equal(lastuse.map_weights(on_meta(), path.parent)(IDS), eager(IDS))


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_pickle_is_refused_or_read_as_torch_reads_it(tmp_path):
    path = pickled(nn.Linear(3, 2).state_dict(), tmp_path)
    good, refused = path.read_bytes(), 0
    for at in range(0, len(good), 7):
        path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        try:
            model = lastuse.map_weights(nn.Linear(3, 2), path)
        except lastuse.FormatError:
            refused += 1
            continue
        with suppress(RuntimeError):  # torch also checks parts of the archive that hold no value
            torch.testing.assert_close(model.state_dict(), torch.load(path))
    assert refused


def test_replacing_the_file_is_harmless_and_an_unseen_write_is_noticed(path, monkeypatch):
    monkeypatch.setattr(reading, "protect", lambda file: None)
    eager, model = published(network(), path), lastuse.map_weights(on_meta(), path)
    fast = lastuse.compile(model, IDS)
    os.link(path, old := path.with_name("old"))
    published(network(), new := path.with_name("new"))
    new.replace(path)
    torch.testing.assert_close(fast(IDS), eager(IDS), rtol=1e-4, atol=1e-5)
    os.truncate(old, 100)
    for call in (fast, model):
        with pytest.raises(lastuse.FormatError, match="overwritten"):
            call(IDS)


def test_warming_the_page_cache_changes_no_result(path, monkeypatch):
    eager, model = published(network(), path), lastuse.map_weights(on_meta(), path)
    monkeypatch.setattr(warming, "_is_cached", lambda record: False)
    torch.testing.assert_close(lastuse.compile(model)(IDS), eager(IDS), rtol=1e-4, atol=1e-5)


def changed(path, change):
    state = {key: item.clone() for key, item in load_file(path).items()}
    change(state)
    save_file(state, path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda shard: shard.unlink(), "shard part-1.safetensors.* is missing"),
        (lambda shard: os.truncate(shard, shard.stat().st_size - 1), "part-1.safetensors is cut short"),
        (lambda shard: changed(shard, lambda state: state.pop("1.weight")), "1.weight is missing from"),
        (
            lambda shard: changed(shard, lambda state: state.update({"1.weight": torch.ones(2)})),
            r"\[2\].*\[640, 128\]",
        ),
        (lambda shard: shard.with_name("model.safetensors.index.json").write_text("{"), "not an index"),
        (
            lambda shard: shard.with_name("model.safetensors.index.json").write_text('{"weight_map": {}}'),
            "lacks 0.weight",
        ),
    ],
)
def test_a_bad_checkpoint_is_refused_and_the_model_left_as_it_was(tmp_path, spoil, message):
    model = network()
    before = list(model.parameters())
    spoil(in_shards(model.state_dict(), tmp_path) / "part-1.safetensors")
    with pytest.raises(lastuse.FormatError, match=message):
        lastuse.map_weights(model, tmp_path)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


def test_other_bad_input(tmp_path, path):
    published(network(), path)
    os.truncate(cut := pickled(network().state_dict(), tmp_path), 4000)
    torch.save(network(), whole := tmp_path / "whole.pt")
    (empty := tmp_path / "empty").mkdir()
    lacking = on_meta()
    lacking.register_buffer("scale", torch.empty(1, device="meta"), persistent=False)
    for model, source, message in [
        (on_meta(), cut, "cut short"),
        (on_meta(), whole, "more than tensors"),
        (on_meta(), empty, "no weights"),
        (on_meta(), tmp_path / "absent", "No such file"),
        (lacking, path, "no value for scale"),
        (print, path, "needs an nn.Module"),
    ]:
        with pytest.raises(lastuse.Error, match=message):
            lastuse.map_weights(model, source)
