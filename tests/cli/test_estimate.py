import json
import sys

import pytest
import transformers
from quantized_support import gptq, write_model

import lastuse
from lastuse.cli import main
from lastuse.memory.access import is_encoded, recipe_of

MIB = 1 << 20
MODEL = """
import torch
from torch import nn

class Mean(nn.Module):
    def forward(self, x):
        return x.mean()

def make():
    print("chatter")
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(64, 1 << 18), nn.Tanh(), nn.Linear(1 << 18, 1), Mean())
        return model, torch.empty(16, 64)
"""


@pytest.fixture
def estimate(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["lastuse", "estimate", *words])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code or 0, *capsys.readouterr())

    return run


def test_the_largest_batches_and_the_totals(estimate):
    status, output, _ = estimate("model.py:make", "--fits", "8GiB", "--json")
    facts = json.loads(output)
    eager, each = facts["eager"], 2 * MIB + 256  # two activations, and a row of the input
    assert status == 0
    assert eager["working"]["activations"] == facts["eager_bytes"] == 32 * MIB
    assert eager["process_bytes"] == facts["resident_bytes"] + 32 * MIB + eager["overhead_bytes"]
    room = (8 << 30) - eager["overhead_bytes"] - eager["resident"]["weights"]
    assert facts["largest_batch"]["eager"] == room // each
    assert facts["largest_batch"]["lastuse"] > 10 * facts["largest_batch"]["eager"]


def test_training_as_a_table_and_no_fit(estimate):
    status, output, _ = estimate("model.py:make", "--train", "--optimizer", "AdamW", "--fits", "100MiB")
    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 1
    assert "weights 66.0 MiB 66.0 MiB" in rows
    assert "optimizer state 132.0 MiB 132.0 MiB" in rows
    assert "Largest batch in 100.0 MiB none none" in rows


def test_a_model_from_the_hub_needs_only_its_configuration(estimate, tmp_path):
    sizes = {"vocab_size": 1 << 20, "n_embd": 1 << 14, "n_layer": 1, "n_head": 4}
    transformers.GPT2Config(**sizes, architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path / "large")
    status, output, _ = estimate("hf:large", "--batch", "2", "--seq", "16", "--json")
    facts = json.loads(output)
    assert status == 0
    assert facts["eager"]["resident"]["weights"] > 64 << 30
    assert facts["eager"]["working"]["results"] == 128 * MIB


@pytest.mark.parametrize("options", [[], ["--train", "--lora"]])
def test_a_quantized_checkpoint_counts_as_what_lastuse_holds_of_it(estimate, tmp_path, options):
    (tmp_path / "small").mkdir()
    write_model(tmp_path / "small", gptq, group_size=128)
    recipes = [recipe_of(item) for item in lastuse.from_pretrained("small").parameters() if is_encoded(item)]
    facts = json.loads(estimate("hf:small", "--seq", "8", "--json", *options)[1])
    assert facts["stored_bytes"] == sum(recipe.records[0].nbytes for recipe in recipes) > 0
    assert facts["eager"]["resident"]["weights"] < 2 * sum(recipe.count for recipe in recipes)
    assert any("7 weights are taken to stay quantized by gptq" in note for note in facts["notes"])


def test_a_quantization_that_is_left_out_is_named(estimate, tmp_path):
    (tmp_path / "small").mkdir()
    write_model(tmp_path / "small", gptq, edit=lambda tensors, settings: settings.update(quant_method="aqlm"))
    assert "quantized by aqlm, which this estimate leaves out" in estimate("hf:small", "--seq", "8")[1]


@pytest.mark.parametrize(
    "words",
    [
        ["absent.py:make"],
        ["model.py:make", "--fits", "plenty"],
        ["model.py:make", "--optimizer", "adam"],
        ["model.py:make", "--train", "--optimizer", "newton"],
    ],
)
def test_bad_input_gets_one_message(estimate, words):
    status, output, errors = estimate(*words)
    assert (status, output, errors.count("\n")) == (2, "", 1)
