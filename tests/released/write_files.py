"""Writes the files of `format_2/` and `pickles/` with whichever lastuse is imported, and overwrites none.

They were written by commit 77843a8, on one thread. A later release adds files under new names.
"""

import contextlib
import copy
import json
import pickle
import re
import sys
import tempfile
import types
from pathlib import Path

import torch

import lastuse
from lastuse.memory.access import is_in_scratch
from lastuse.saved import container

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
from memory_support import on_meta, published, tight  # noqa: E402
from released_models import SAVED, llama, mlp, tokens, wave  # noqa: E402

BUDGET = 64 << 10


def without_folders(write):
    """A program names the source file of each operation. Only the file's own name is kept."""

    def write_short_names(path, description, storages):
        text = re.sub(r"/[\w./-]+/(\w+\.py)", r"\1", json.dumps(description))
        write(path, json.loads(text), storages)

    return write_short_names


def mapped(folder):
    published(mlp(), path := Path(tempfile.mkdtemp(dir=folder), "model.safetensors"))
    return lastuse.map_weights(on_meta(mlp), path)


def applied(model, **options):
    """The model itself, once it has been called."""
    lastuse.apply(model, **options)
    model(wave(64, model[0].in_features))
    return model


def trained_in_scratch():
    """The model, and its optimizer after one step that changes no weight."""
    model = mlp(128)
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    step = lastuse.train_step(
        model, loss=lambda model, x: model(x).sum(), optimizer=optimizer, memory=tight()
    )
    step(wave(1, 128))
    assert is_in_scratch(model[0].weight)
    assert is_in_scratch(optimizer.state[model[0].weight]["momentum_buffer"])
    return applied(model, train=True, memory="auto"), optimizer


def pretrained(folder):
    with contextlib.chdir(folder):
        llama().bfloat16().save_pretrained("llama")
        model = lastuse.from_pretrained("llama", dtype=torch.float32)
    lastuse.apply(model, memory="auto")
    model.generate(tokens(3), max_new_tokens=2)
    return model


def with_own_forward():
    """Its `forward` was set on the instance before lastuse's stand-in was."""
    model = mlp()
    model[1].forward = torch.nn.functional.gelu
    return applied(model)


def pickled(folder):
    x = wave(64, 4)
    return {
        "compiled": lastuse.compile(mlp(), x, budget=BUDGET, dynamic=True, keep="1", whole=True),
        "compiled_frozen": lastuse.compile(mlp(), x, freeze=True),
        "compiled_train": lastuse.compile(mlp(), x, train=True),
        "compiled_memory": lastuse.compile(mapped(folder), x, memory="16GiB"),
        "compiled_function": lastuse.compile(torch.sin, x),
        "compiled_part": torch.nn.Sequential(lastuse.compile(mlp(), x)).eval(),
        "applied": applied(mlp(), budget=BUDGET),
        "applied_copy": copy.deepcopy(applied(mlp(), budget=BUDGET)),
        "applied_result": lastuse.apply(mlp(), x, budget=BUDGET),
        "applied_own_forward": with_own_forward(),
        "applied_train": applied(mlp().train(), train=True, budget="256KiB"),
        "applied_memory": applied(mapped(folder), memory="auto"),
        "applied_pipeline": lastuse.apply(types.SimpleNamespace(model=mlp())),
        "loaded": lastuse.load(HERE / "format_2" / "tiled_dynamic.lastuse"),
        "loaded_memory": lastuse.load(HERE / "format_2" / "mapped.lastuse", memory="auto"),
        "mapped": mapped(folder),
        "pretrained": pretrained(folder),
        "scratch": trained_in_scratch(),
    }


def main(folder):
    container.write = without_folders(container.write)
    for name, saved in SAVED.items():
        if not (path := HERE / "format_2" / f"{name}.lastuse").exists():
            model = mapped(folder) if name == "mapped" else saved.model()
            with torch.no_grad():
                lastuse.compile(model, saved.arguments(saved.sizes[0]), whole=True, **saved.options).save(
                    path
                )
    for name, item in pickled(folder).items():
        if not (path := HERE / "pickles" / f"{name}.pickle").exists() and name != "scratch":
            path.write_bytes(pickle.dumps(item))
        by_torch = ("compiled", "applied", "applied_train", "applied_memory", "loaded", "scratch")
        if not (path := HERE / "pickles" / f"{name}.pt").exists() and name in by_torch:
            torch.save(item, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
