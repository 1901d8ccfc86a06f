"""`map_weights` gives the model that `load_state_dict` gives, and `from_pretrained` that of transformers."""

import json
import sys

import hf_support
import pytest
import torch
import transformers
from memory_support import on_meta, unread
from safetensors.torch import load_file, save_file
from torch import nn

import lastuse


class Listed(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        weight = self.weight
        self.kept, self.get = {"list": [weight]}, lambda: weight

    def forward(self, x):
        return x @ self.kept["list"][0] @ self.get()


class Viewed(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.views = [self.weight.detach().t(), self.bias[:1]]

    def forward(self, x):
        return x @ self.views[0] + self.views[1]


class Hooked(nn.Linear):
    """Its hooks change what is loaded, derive a tensor from it, and count their calls."""

    def __init__(self):
        super().__init__(8, 8)
        self.loads = 0
        self.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(bias=state["bias"] + 1))
        self.register_load_state_dict_post_hook(Hooked.derive)

    def derive(self, keys):
        self.loads += 1
        self.weight.data.mul_(2)
        self.derived = self.weight.detach().sum(0)

    def forward(self, x):
        return super().forward(x) * self.derived + self.loads


class Versioned(nn.Linear):
    _version = 2

    def __init__(self):
        super().__init__(8, 8)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].t()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def pair(tied=False):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    if tied:
        model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("make", "make_saved", "builds_on_meta"),
    [
        (Listed, Listed, True),
        (Viewed, Viewed, False),
        (Hooked, Hooked, True),
        (lambda: nn.Sequential(Versioned()), lambda: nn.Sequential(Versioned()), True),
        (lambda: pair(tied=True), pair, True),
        (lambda: nn.LazyLinear(8), lambda: nn.Linear(8, 8), False),
    ],
)
def test_it_is_the_model_of_load_state_dict(tmp_path, make, make_saved, builds_on_meta):
    torch.save(state := make_saved().state_dict(), tmp_path / "file")
    expected, x = make(), torch.randn(3, 8)
    expected.load_state_dict(state)
    for model in (make(), on_meta(make)) if builds_on_meta else (make(),):
        assert torch.equal(lastuse.map_weights(model, tmp_path / "file")(x), expected(x))


@pytest.mark.parametrize("wraps_model", [False, True])
def test_a_module_knows_its_version_through_a_prefix(tmp_path, wraps_model):
    saved = nn.ModuleDict({"net": nn.DataParallel(Versioned())})
    torch.save({"state_dict": saved.state_dict()}, tmp_path / "file")
    model = Versioned()
    lastuse.map_weights(nn.DataParallel(model) if wraps_model else model, tmp_path / "file")
    assert torch.equal(model.weight.cpu(), saved.net.module.weight.cpu())


def test_an_earlier_optimizer_trains_the_mapped_weights(tmp_path):
    save_file((expected := pair()).state_dict(), tmp_path / "file")
    model, x = pair(), torch.randn(3, 8)
    optimizers = [torch.optim.SGD(side.parameters(), 0.1) for side in (model, expected)]
    assert len(unread(lastuse.map_weights(model, tmp_path / "file"))) == 4
    for side, optimizer in zip((model, expected), optimizers, strict=True):
        side(x).sum().backward()
        optimizer.step()
    assert torch.equal(model(x), expected(x))


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"freeze": True}])
def test_an_earlier_plan_sees_the_mapped_weights(tmp_path, options):
    model, x = nn.Linear(200, 200), torch.randn(30, 200)
    fast = lastuse.compile(model, **options)
    for number, dtype in enumerate((torch.float32, torch.bfloat16, torch.float32)):
        for _ in range(4):
            fast(x)
        save_file((expected := nn.Linear(200, 200).to(dtype)).state_dict(), tmp_path / str(number))
        lastuse.map_weights(model, tmp_path / str(number))
        torch.testing.assert_close(fast(x), expected.float()(x))
        assert "weight" in unread(model)


@pytest.mark.parametrize("make", [Listed, Viewed])
@pytest.mark.parametrize("scale", [torch.tensor(2.0), 2.0])
def test_a_scale_without_a_place_is_refused_and_nothing_changes(tmp_path, make, scale):
    torch.save(make().state_dict() | {"weight_scale": scale}, tmp_path / "file")
    model, x = make(), torch.randn(3, 8)
    before = model(x).detach()
    with pytest.raises(lastuse.FormatError, match="no place for weight_scale"):
        lastuse.map_weights(model, tmp_path / "file")
    assert torch.equal(model(x), before) and type(model.weight) is nn.Parameter and not vars(model.weight)


@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("train", [False, True])
def test_a_mapped_recurrent_layer_is_captured_whole(tmp_path, make, train):
    save_file((eager := make(96, 200, 2)).state_dict(), tmp_path / "file")
    model, x = (
        lastuse.map_weights(on_meta(lambda: make(96, 200, 2)), tmp_path / "file"),
        torch.randn(3, 2, 96),
    )
    with torch.set_grad_enabled(train):
        found, expected = lastuse.compile(model, whole=True, train=train)(x)[0], eager(x)[0]
    torch.testing.assert_close(found, expected)
    if train:
        (found.sum() + expected.sum()).backward()
        torch.testing.assert_close(model.weight_hh_l0.grad, eager.weight_hh_l0.grad)


@torch.no_grad()
@pytest.mark.parametrize("by_attribute", [True, False])
def test_a_recurrent_layer_whose_weights_were_replaced_is_captured_whole(by_attribute):
    model, x = nn.LSTM(4, 4), torch.randn(3, 2, 4)
    fast = lastuse.compile(model, whole=True)
    for eager in (nn.LSTM(4, 4), nn.LSTM(4, 4)):
        if by_attribute:
            model.load_state_dict(eager.state_dict(), assign=True)
        else:
            model._parameters.update(eager._parameters)
        for side in (fast, fast, model, fast):
            torch.testing.assert_close(side(x), eager(x))


def test_a_model_of_transformers_refuses_scales_and_keeps_its_wider_weights(tmp_path):
    state = {key: torch.randn_like(item) for key, item in hf_support.llama().state_dict().items()}
    save_file(state, path := tmp_path / "file")
    model = hf_support.llama().model.bfloat16()
    model.norm.float()
    assert torch.equal(lastuse.map_weights(model, path).norm.weight, state["model.norm.weight"])
    save_file(state | {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}, path)
    with pytest.raises(lastuse.FormatError, match=r"no place for .*weight_scale"):
        lastuse.map_weights(hf_support.llama(), path)


def change_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize(("shard_size", "listed"), [("1GB", None), ("10KB", None), ("10KB", "float16")])
def test_the_automatic_dtype_is_that_of_transformers(tmp_path, shard_size, listed):
    model = hf_support.llama().bfloat16()
    model.model.norm.float()
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    change_json(tmp_path / "config.json", lambda config: config | {"dtype": None})
    if listed:
        change_json(
            next(tmp_path.glob("*.index.json")), lambda index: index | {"metadata": {"dtype": listed}}
        )
    assert lastuse.from_pretrained(tmp_path).dtype == type(model).from_pretrained(tmp_path).dtype


CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
    written_at = {0!r}

class OwnModel(transformers.LlamaForCausalLM):
    config_class = {1}
    written_at = {0!r}
"""
PINNED, CODE_PINNED, MAIN = "a" * 40, "c" * 40, "b" * 40


@pytest.mark.parametrize("has_own_config", [False, True])
@pytest.mark.parametrize("code_revision", [None, CODE_PINNED])
def test_code_weights_and_settings_come_from_the_revision(
    tmp_path, monkeypatch, has_own_config, code_revision
):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    name, models = f"own{has_own_config:d}{bool(code_revision):d}", {}
    repository = tmp_path / "cache" / f"models--someone--{name}"
    for number, commit in enumerate((PINNED, CODE_PINNED, MAIN)):
        model = models[commit] = hf_support.llama()
        nn.init.constant_(model.lm_head.weight, number)
        model.generation_config.max_length = 100 + number
        model.save_pretrained(folder := repository / "snapshots" / commit / "inner", variant="small")
        names = {"AutoModelForCausalLM": "own.OwnModel"}
        own = {"model_type": "own", "auto_map": names | {"AutoConfig": "own.OwnConfig"}}
        changes = {"architectures": ["OwnModel"]} | (own if has_own_config else {"auto_map": names})
        change_json(folder / "config.json", lambda config, changes=changes: config | changes)
        config_class = "OwnConfig" if has_own_config else "transformers.LlamaConfig"
        (folder.parent / "own.py").write_text(CODE.format(commit, config_class))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(MAIN)
    hub = {
        "cache_dir": tmp_path / "cache",
        "local_files_only": True,
        "subfolder": "inner",
        "variant": "small",
    }
    model = lastuse.from_pretrained(
        f"someone/{name}", revision=PINNED, code_revision=code_revision, trust_remote_code=True, **hub
    )
    assert model.written_at == (code_revision or PINNED)
    assert not has_own_config or model.config.written_at == model.written_at
    assert model.generation_config.max_length == 100
    assert torch.equal(model.lm_head.weight, models[PINNED].lm_head.weight)


def test_use_safetensors_chooses_the_file(tmp_path):
    hf_support.llama().save_pretrained(tmp_path)
    other = {key: item + 1 for key, item in load_file(tmp_path / "model.safetensors").items()}
    torch.save(other, tmp_path / "pytorch_model.bin")
    model = lastuse.from_pretrained(tmp_path, use_safetensors=False)
    assert torch.equal(model.lm_head.weight, other["lm_head.weight"])
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(lastuse.FormatError, match="has no weights"):
        lastuse.from_pretrained(tmp_path, use_safetensors=True)
