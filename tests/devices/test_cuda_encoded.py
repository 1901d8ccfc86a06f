"""Encoded weights cross to a GPU as their blocks, and are decoded there."""

import numpy as np
import pytest
import torch
from checks import assert_same
from cuda_support import MIB, held_bytes, limit_with, needs_gpu, within, workspace_bytes
from quantized_support import any_bytes, awq, fp8, gptq, save
from torch import nn

import lastuse
from lastuse.checkpoints.quantized import plain_state_dict
from lastuse.checkpoints.reading import read_checkpoint
from lastuse.checkpoints.weights import give_weights
from lastuse.memory import decoding, link, offloading, scaled
from lastuse.memory.access import recipe_of
from lastuse.memory.host import HostMemory
from lastuse.memory.link import Link
from lastuse.memory.recipes import Recipe
from lastuse.memory.records import Record
from lastuse.memory.tensor import StoredTensor

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore:.*(in training mode|encountered in)")]
WIDTH = 1024


@pytest.fixture
def crossed(monkeypatch):
    sizes, upload = [], Link.upload
    monkeypatch.setattr(Link, "upload", lambda *args: sizes.append(args[1].nbytes) or upload(*args))
    return sizes


def encoding_named(name):
    if name in scaled.KINDS:
        return scaled.scaled_encoding(name, 32)
    return pytest.importorskip("lastuse.checkpoints.gguf_files").encoding_named(name)


@pytest.mark.parametrize(
    "name", [*scaled.KINDS, "Q4_0", "Q8_0", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ2_S", "IQ4_XS"]
)
def test_random_blocks_are_decoded_as_on_the_host_and_inside_their_scratch(name, crossed):
    encoding, like = encoding_named(name), torch.empty(300, 768, device="meta")
    blocks = any_bytes(encoding.bytes_of(like.numel())).cpu()
    store = HostMemory(blocks)
    store.is_writable = False
    on_host = StoredTensor.dense(Recipe.whole(Record(store, 0, encoding, like.numel())), like)
    weight = on_host.cuda()
    for is_pinned in (False, True):
        for part in (np.s_[:], np.s_[3, 5:700], np.s_[2:290, 250:260]):
            found = weight[part].read().cpu()
            torch.testing.assert_close(found, on_host[part].read(), rtol=0, atol=0, equal_nan=True)
        crossed.clear()
        room = held_bytes() + like.nbytes + decoding.scratch_bytes(like.numel())
        within(room, weight.read)
        assert sum(crossed) == (0 if is_pinned else len(blocks))
        offloading.source_of(weight).pin()
    assert offloading.source_of(weight).pin_bytes == len(blocks)


class Adapted(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.table = nn.Embedding(64, WIDTH).requires_grad_(False)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, False) for _ in range(layers)).requires_grad_(
            False
        )
        self.gains = nn.Parameter(torch.ones(layers, WIDTH))

    def forward(self, ids):
        x = self.table(ids)
        for layer, gain in zip(self.layers, self.gains, strict=True):
            x = x + layer(x * gain).tanh() / 4
        return x.square().mean()


def encoded(path, model, tensors, settings):
    give_weights(model, plain_state_dict(read_checkpoint(save(path, tensors)), settings, model, "a"), "a")
    return model


def both(path, write, layers, **options):
    """A model on the GPU whose layers are alike, and its twin with decoded weights on the host."""
    with torch.device("cpu"):
        layer, table = write(WIDTH, WIDTH, **options), write(64, WIDTH, **options)
        tensors = {f"layers.{at}.{key}": item for at in range(layers) for key, item in layer.tensors.items()}
        tensors |= {f"table.{key}": item for key, item in table.tensors.items()}
        model = encoded(path, Adapted(layers), tensors | {"gains": torch.ones(layers, WIDTH)}, layer.settings)
        (reference := Adapted(layers)).load_state_dict(model.state_dict())
    return model.cuda().eval(), reference


IDS = torch.arange(0, 64, 16)


@pytest.mark.parametrize(("write", "options"), [(gptq, {"desc_act": True}), (fp8, {})])
def test_an_adapter_trains_in_a_limit_through_weights_that_cross_encoded(tmp_path, crossed, write, options):
    model, reference = both(tmp_path / "a.safetensors", write, 16, **options)
    limit = limit_with(48 * MIB + workspace_bytes() // 2)  # a plan gets only three quarters of the room
    step = lastuse.train_step(model, loss=lambda model, ids: model(ids), memory=limit)
    for _ in range(2):
        crossed.clear(), model.zero_grad()
        loss = within(limit, lambda: step(IDS.cuda()))
    (expected := reference(IDS.cpu())).backward()
    assert_same([loss.cpu(), model.gains.grad.cpu()], [expected.detach(), reference.gains.grad], 1e-3)
    assert 0 < sum(crossed) < 1.2 * step.plan.fetched_bytes < 3 * 16 * MIB


def test_pinned_weights_stay_encoded_and_a_budget_counts_their_decoding(tmp_path, crossed):
    (model, reference), before = both(tmp_path / "a.safetensors", awq, 6), held_bytes()
    fast, ids = lastuse.compile(model, budget=(budget := 4 * MIB + workspace_bytes())), IDS.cuda()
    fast(ids)
    crossed.clear()
    assert_same(within(held_bytes() + budget, lambda: fast(ids)).cpu(), reference(IDS.cpu()).detach(), 1e-4)
    assert sum(crossed) == len(ids) * WIDTH * 4  # the table's rows
    assert sum(offloading.source_of(layer.weight).pin_bytes for layer in model.layers) < 6 * MIB
    assert held_bytes() - before < 6 * MIB + link.held_bytes(ids.device)


def test_a_merge_decodes_the_weight_for_good(tmp_path):
    model, reference = both(tmp_path / "a.safetensors", awq, 1)
    offloading.source_of(weight := model.layers[0].weight).pin()
    weight.data += 1
    assert recipe_of(weight).encoded_size is None
    assert torch.equal(weight.cpu(), reference.layers[0].weight + 1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.empty(16, 256, 512, dtype=torch.bfloat16).transpose(1, 2))

    def forward(self, x, ends):
        return torch._grouped_mm(x, self.up, ends)


def test_only_the_experts_that_have_tokens_are_decoded(tmp_path):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU lacks grouped products")
    with torch.device("cpu"):
        tensors = {"up_blocks": any_bytes(16, 256, 16, 16), "up_scales": any_bytes(16, 256, 16) % 4 + 120}
        model = encoded(tmp_path / "a.safetensors", Experts(), tensors, {"quant_method": "mxfp4"})
        x, ends = (
            torch.randn(3, 512).bfloat16(),
            torch.tensor([0, 5, 5]).bincount(minlength=16).cumsum(0).int(),
        )
        expected = model(x, ends).detach()
    fast, inputs = lastuse.compile(model.cuda().eval()), (x.cuda(), ends.cuda())
    fast(*inputs)
    assert fast.plan.peak_bytes < 3 * MIB + workspace_bytes()
    assert_same(within(held_bytes() + fast.plan.peak_bytes, lambda: fast(*inputs)).cpu(), expected, 3e-2)
