"""Layers that bitsandbytes or torchao have quantized in memory are captured, and leave it under a limit."""

import copy

import pytest
import torch
from checks import assert_same
from memory_support import MIB, held_bytes, on_linux
from torch import nn

import lastuse
from lastuse.memory import scratch

pytestmark = on_linux
WIDTH = 2048


class Averaged(nn.ModuleList):
    def forward(self, x):
        # With equal terms, a running sum would round the same way for every copy of a layer.
        return torch.stack([layer(x) * (1 + at / 37) for at, layer in enumerate(self)]).mean(0)


def in_8_bits(**options):
    layer = pytest.importorskip("bitsandbytes").nn.Linear8bitLt
    return layer(WIDTH, WIDTH, has_fp16_weights=False, **options).to("cpu")


def in_4_bits():
    return pytest.importorskip("bitsandbytes").nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4").to("cpu")


def by_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(layer := nn.Linear(WIDTH, WIDTH), quantization.Int8WeightOnlyConfig())
    return layer


@pytest.mark.parametrize(
    ("make", "trains"),
    [
        (in_8_bits, False),
        (lambda: in_8_bits(threshold=3.0), False),
        (in_8_bits, True),
        (in_4_bits, True),
        (by_torchao, False),
    ],
)
def test_they_are_one_plan_and_leave_memory(make, trains):
    with lastuse.limit("1000GiB"):
        scratch.evict([], among=False)  # what earlier tests have left would leave in the weights' place
    layer = make().train(trains).requires_grad_(False)
    count = 48 if make is in_4_bits else 24  # 96 MiB
    model = Averaged(copy.deepcopy(layer) for _ in range(count)).train(trains)
    fast = lastuse.compile(model, train=trains, memory=held_bytes() - 24 * MIB)
    for _ in range(2):
        x = torch.randn(3, WIDTH, requires_grad=trains)
        with torch.set_grad_enabled(trains):
            found, expected = fast(x), Averaged([layer] * count)(x)
        torch.testing.assert_close(found, expected)
        if trains:
            given = torch.randn(3, WIDTH)
            assert_same(*(torch.autograd.grad(item, x, given) for item in (found, expected)), 1e-5)
    assert fast.plan.fetched_bytes + fast.plan.process.pinned_bytes >= 96 * MIB > 8 * fast.plan.resident_bytes


class Repointing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4))
        self.kept = self.weight.data

    def forward(self, x):
        self.weight.data = self.kept
        return x @ self.weight


@pytest.mark.parametrize("is_replaced", [True, False])
@torch.no_grad()
def test_giving_a_weight_its_own_data_is_planned_only_while_that_is_so(is_replaced):
    fast = lastuse.compile(model := Repointing(), x := torch.ones(4), whole=True)
    assert fast(x).tolist() == [4] * 4
    if is_replaced:
        model.kept = torch.zeros(4, 4)
    else:
        model.kept.data = torch.zeros(4, 4)
    with pytest.raises(lastuse.CaptureError, match=r"\.data of weight"):
        fast(x)


class Returning(nn.Linear):
    def forward(self, x):
        return super().forward(x), self.weight


@pytest.mark.parametrize("options", [{"engine": "interp"}, {}, {"train": True}])
def test_a_weight_that_the_call_returns_stays_in_its_file(tmp_path, options):
    torch.save((reference := Returning(64, 64)).state_dict(), tmp_path / "a.pt")
    model = lastuse.map_weights(Returning(64, 64), tmp_path / "a.pt").requires_grad_(False).eval()
    x = torch.randn(2, 64, requires_grad="train" in options)
    torch.testing.assert_close(found := lastuse.compile(model, **options)(x), reference(x))
    assert found[1] is model.weight and not model.weight.is_loaded
    if x.requires_grad:
        assert_same(*(torch.autograd.grad(item[0].sum(), x) for item in (found, reference(x))))
