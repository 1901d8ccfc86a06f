"""Ordinary files: training checkpoints, prefixes, every dtype, and each format of `torch.save`."""

import argparse
import collections
import ctypes
import mmap
import os
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from memory_support import on_meta, unread
from safetensors.torch import save_file
from torch import nn

import lastuse
from lastuse.checkpoints.reading import DTYPES
from lastuse.memory import leases, mappings, warming


def small():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 2))


def prefixed(prefix, state):
    return {prefix + key: item for key, item in state.items()}


def assert_holds(model, state):
    torch.testing.assert_close(list(model.state_dict().values()), list(state.values()), rtol=0, atol=0)


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Settings(dict):
    """A dict of the user's own."""


ODDS = [argparse.Namespace(a=1), np.arange(3), np.float64(1), nn.Linear(1, 1), torch.eye(2).to_sparse(), {1}]
FORMS = {
    "tuple": lambda state: (state, {"state": {}}, 3),
    "training": lambda state: {"model": state, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
    "objects": lambda state: {"state_dict": state, "odds": [*ODDS, collections.deque([1]), b"x", print]},
    "own dict": lambda state: Settings(net=collections.defaultdict(list, state)),
    "list": lambda state: {"stages": [None, state], "loss": torch.tensor(1.0)},
    "beside": lambda state: state | {"epoch": 3},
    "wrapped": lambda state: prefixed("_orig_mod.module.", state),
    "averaged": lambda state: {"ema": prefixed("module.", state) | {"n_averaged": torch.tensor(3)}},
    "wrapped inside": lambda state: {key.replace("2.", "2._orig_mod."): item for key, item in state.items()},
    "attribute": lambda state: {"state_dict": prefixed("net.", state) | {"loss.weight": torch.ones(2)}},
    "teacher": lambda state: {"teacher": {key: torch.ones(1) for key in state}, "student": state},
    "parameters": lambda state: {key: nn.Parameter(item, False) for key, item in state.items()},
}


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_weights_are_found(tmp_path, form, options):
    state = small().state_dict()
    torch.save(form(state), path := tmp_path / "checkpoint", **options)
    model = lastuse.map_weights(on_meta(small), path)
    assert_holds(model, state)
    assert len(unread(model)) == 6


def test_a_wrapped_model_takes_a_plain_file(tmp_path):
    save_file(state := small().state_dict(), tmp_path / "file")
    assert_holds(lastuse.map_weights(nn.DataParallel(small()), tmp_path / "file"), state)


def test_nothing_that_a_file_names_is_run(tmp_path):
    state, trap = small().state_dict(), Trap(tmp_path / "sprung")
    torch.save({"model": state, "hook": trap}, path := tmp_path / "file")
    assert_holds(lastuse.map_weights(small(), path), state)
    torch.save(state | {"0._extra_state": [trap]}, path)
    with pytest.raises(lastuse.FormatError, match="mkdir, which lastuse does not unpickle"):
        lastuse.map_weights(small(), path)
    assert not trap.path.exists()


@pytest.mark.parametrize(
    "form",
    [
        lambda model, ema: {"model": model, "ema": prefixed("module.", ema)},
        lambda model, ema: {"state_dict": prefixed("model.", model) | prefixed("ema.", ema)},
    ],
)
def test_a_key_chooses_where_two_fit(tmp_path, form):
    states = {"model": small().state_dict(), "ema": small().state_dict()}
    torch.save(form(**states), path := tmp_path / "file")
    with pytest.raises(lastuse.UsageError, match=r"key='\S*model' or key='\S*ema'"):
        lastuse.map_weights(small(), path)
    for key, state in states.items():
        assert_holds(lastuse.map_weights(small(), path, key=key), state)
    with pytest.raises(lastuse.UsageError, match="no weights under key='best'"):
        lastuse.map_weights(small(), path, key="best")


def test_a_layer_of_a_larger_model_must_be_asked_for(tmp_path):
    save_file((whole := small()).state_dict(), path := tmp_path / "file")
    with pytest.raises(lastuse.UsageError, match="key='2'"):
        lastuse.map_weights(nn.Linear(16, 2), path)
    assert_holds(lastuse.map_weights(nn.Linear(16, 2), path, key="2"), whole[2].state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_from_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters({"settings": settings}, logger=False)
            self.net = small()

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

    trainer = lightning.Trainer(
        max_steps=1, default_root_dir=tmp_path, logger=False, accelerator="cpu", enable_progress_bar=False
    )
    trainer.fit(
        task := Task(argparse.Namespace(folder=tmp_path)), torch.utils.data.DataLoader(torch.randn(4, 8), 4)
    )
    for model in (small(), Task(None)):
        assert_holds(lastuse.map_weights(model, tmp_path / "checkpoints"), task.state_dict())


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("dtype", [*DTYPES.values(), torch.float4_e2m1fn_x2], ids=str)
def test_every_dtype(tmp_path, dtype, save):
    data = torch.randint(2, (3, 16), dtype=torch.uint8)
    state = {"value": data.view(dtype), "empty": data[:0].clone().view(dtype), "odd": data[0, :3].clone()}
    save(state, tmp_path / "file")
    model = nn.Module()
    for name, tensor in state.items():
        model.register_buffer(name, torch.empty_like(tensor, device="meta"))
    lastuse.map_weights(model, tmp_path / "file")
    assert torch.equal(model.value.view(torch.uint8), data) and torch.equal(model.odd, data[0, :3])


def test_without_a_crc_and_packed_again(tmp_path):
    state = small().state_dict()
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(state, tmp_path / "bare")
    torch.save(state, tmp_path / "first")
    with zipfile.ZipFile(tmp_path / "first") as source, zipfile.ZipFile(tmp_path / "again", "w") as target:
        for name in reversed(source.namelist()):
            target.writestr(name, source.read(name))
    for name in ("bare", "again"):
        assert_holds(lastuse.map_weights(small(), tmp_path / name), state)


def test_the_old_format_is_planned_and_is_refused_when_cut_short(tmp_path):
    eager, x = nn.Linear(300, 300), torch.randn(2, 300)
    torch.save(eager.state_dict(), path := tmp_path / "file", _use_new_zipfile_serialization=False)
    with torch.no_grad():
        torch.testing.assert_close(
            lastuse.compile(lastuse.map_weights(nn.Linear(300, 300), path))(x), eager(x)
        )
    for size in (path.stat().st_size - 1, 200):
        os.truncate(path, size)
        with pytest.raises(lastuse.FormatError, match=r"cut short|damaged"):
            lastuse.map_weights(nn.Linear(300, 300), path)


@torch.no_grad()
def test_with_only_what_windows_has(tmp_path, monkeypatch):
    eager, x = nn.Linear(300, 300), torch.randn(20, 300)
    lastuse.compile(eager, x).save(tmp_path / "saved")
    save_file(eager.state_dict(), tmp_path / "safe")
    torch.save(eager.state_dict(), tmp_path / "pickled")
    for name in ("pread", "preadv", "sendfile", "RWF_NOWAIT"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr(mmap, "MAP_PRIVATE")
    monkeypatch.setattr(mappings, "libc", ctypes.CDLL)  # which raises when it is given no name
    monkeypatch.setattr(leases, "leases_library", lambda: None)
    monkeypatch.setattr(warming, "sys", SimpleNamespace(platform="win32"))
    models = [lastuse.map_weights(nn.Linear(300, 300), tmp_path / name) for name in ("safe", "pickled")]
    torch.save({}, tmp_path / "pickled")
    for model in (*models, *map(lastuse.compile, models), lastuse.load(tmp_path / "saved")):
        torch.testing.assert_close(model(x), eager(x))
