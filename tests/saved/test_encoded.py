"""A saved file keeps encoded weights so."""

import json

import pytest
import safetensors
import torch
from checks import assert_same
from gguf_support import write_model as write_gguf
from hf_support import llama, prompts
from memory_support import unread
from quantized_support import awq, gptq, write_model

import lastuse

INPUTS = {"input_ids": prompts(1, 6)["input_ids"], "use_cache": False, "return_dict": False}


def from_gguf(folder):
    write_gguf(folder / "a.gguf", types=("Q4_K", "Q4_1", "Q6_K"))
    return lastuse.from_pretrained(folder, gguf_file="a.gguf")


def from_planes(folder, write, dtype, **options):
    write_model(folder, write, **options)
    return lastuse.from_pretrained(folder, dtype=dtype)


def format_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["lastuse.format"])


@pytest.mark.parametrize(
    "opened",
    [
        from_gguf,
        lambda folder: from_planes(folder, awq, torch.bfloat16),
        lambda folder: from_planes(folder, gptq, torch.float32, desc_act=True),
    ],
)
@torch.no_grad()
def test_weights_stay_encoded_in_the_file_and_after_loading(tmp_path, opened):
    expected = (fast := lastuse.compile(model := opened(tmp_path)))(**INPUTS)
    fast.save(path := tmp_path / "saved.lastuse")
    count = sum(item.numel() for item in model.parameters())
    assert path.stat().st_size < 1.5 * count and format_of(path) == 3
    for _ in ("as saved", "saved again over itself"):
        loaded = lastuse.load(path)
        assert_same(loaded(**INPUTS), expected, 2e-2 if model.dtype == torch.bfloat16 else 1e-5)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert any("q_proj" in name for name in unread(loaded))
        loaded.save(path)
    assert path.stat().st_size < 1.5 * count


def test_a_model_without_them_gets_the_format_that_older_versions_read(tmp_path):
    with torch.no_grad():
        (fast := lastuse.compile(llama()))(**INPUTS)
    fast.save(tmp_path / "saved.lastuse")
    assert format_of(tmp_path / "saved.lastuse") == 2
