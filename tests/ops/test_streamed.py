"""Products that read their weights from a file, against those in memory."""

import os
import random

import pytest
import torch
from memory_support import on_linux, on_meta, published
from native_support import needs_native
from torch import nn
from torch.nn import functional as F

import lastuse
from lastuse.checkpoints import reading
from lastuse.memory.records import Record
from lastuse.ops import native, streamed

pytestmark = on_linux


def mapped(path, depth, columns, dtype):
    """A layer whose weight is in a file, and the same in memory."""
    layer = published(nn.Linear(depth, columns), path, dtype)
    return lastuse.map_weights(on_meta(lambda: nn.Linear(depth, columns)), path), layer


@pytest.mark.parametrize("seed", range(60))
@torch.no_grad()
def test_any_shape_layout_and_size_of_block(tmp_path, monkeypatch, seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    monkeypatch.setattr(streamed, "BLOCK_BYTES", choose([1 << 10, 30_000, 1 << 24]))
    dtype = choose([torch.float32, torch.bfloat16, torch.float16])
    stored, layer = mapped(tmp_path / "model.safetensors", choose([5, 64, 801]), choose([3, 130, 777]), dtype)
    part = choose([slice(None), slice(1, None), (slice(None), slice(2, None))])
    transposed, natively = (
        choose([True, True, False]),
        choose([True, True, False]) and bool(native.available()),
    )
    weight = layer.weight[part] if transposed else layer.weight[part].t()
    data = torch.randn(*choose([(), (1,), (2, 3), (7,), (3, 20), (0,)]), weight.size(1))
    bias = choose([None, torch.randn(len(weight))])
    in_blocks = dtype if natively else torch.float32
    found = streamed.streamed_product(data, stored.weight[part], bias, in_blocks, transposed, natively)
    torch.testing.assert_close(found, F.linear(data, weight, bias), rtol=1e-4, atol=1e-4)
    assert not stored.weight.is_loaded


@needs_native
@torch.no_grad()
def test_a_file_that_is_cut_short_under_a_product_of_few_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "protect", lambda file: None)  # as if nothing saw the writer
    stored, _ = mapped(path := tmp_path / "model.safetensors", 512, 512, torch.bfloat16)
    os.truncate(path, 300_000)
    with pytest.raises(lastuse.FormatError, match="cut short"):
        streamed.streamed_product(torch.randn(1, 512), stored.weight, None, torch.bfloat16, True, True)


@pytest.mark.parametrize("rows", [1, 3, 400])
@pytest.mark.parametrize("dim", [0, 1])
@torch.no_grad()
def test_a_weight_that_is_fused_from_two(tmp_path, rows, dim):
    pairs = [mapped(tmp_path / f"{name}.safetensors", 96, 80, torch.bfloat16) for name in "ab"]
    stored, weight = (torch.cat([pair[side].weight for pair in pairs], dim) for side in (0, 1))
    data, natively = torch.randn(rows, weight.size(1)), bool(native.available())
    in_blocks = torch.bfloat16 if natively else torch.float32
    found = streamed.streamed_product(data, stored, None, in_blocks, True, natively)
    torch.testing.assert_close(found, F.linear(data, weight), rtol=1e-4, atol=1e-4)
    assert not stored.is_loaded


@needs_native
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "readings"), [((1,), 1), ((2, 20), 1), ((150,), 3)])
@torch.no_grad()
def test_backward_in_half_precision_rounds_once_and_reads_little(
    tmp_path, monkeypatch, dtype, rows, readings
):
    monkeypatch.setattr(streamed, "BLOCK_BYTES", 1 << 15)  # an eighth of the weight; a total has 64 rows
    stored, layer = mapped(tmp_path / "model.safetensors", 64, 2048, dtype)
    counts, window = [], Record.window
    monkeypatch.setattr(Record, "window", lambda *given: counts.append(given[2]) or window(*given))
    data, bias = torch.randn(*rows, 2048).to(dtype), torch.randn(64).to(dtype)
    found = streamed.streamed_product(data, stored.weight, bias, dtype, False, True)
    exact = data.double() @ layer.weight.double() + bias
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)
    assert sum(counts) == readings * layer.weight.numel()
