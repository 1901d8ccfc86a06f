"""Attention's backward in half precision, on CPUs with and without instructions for it."""

import copy

import pytest
import torch
from native_support import needs_native
from torch import nn

import lastuse
from lastuse.ir.attention import ON_CPU_BACKWARD
from lastuse.passes.native.products import Native

pytestmark = needs_native


class Attention(nn.Module):
    def __init__(self, key_heads):
        super().__init__()
        self.query = nn.Parameter(torch.randn(2, 96, 8, 32))
        self.key, self.value = (nn.Parameter(torch.randn(2, 96, key_heads, 32)) for _ in range(2))

    def forward(self, mask):
        parts = (item.transpose(1, 2) for item in self.parameters())
        return nn.functional.scaled_dot_product_attention(*parts, mask, 0.0, mask is None, enable_gqa=True)


def squared(model, mask):
    return model(mask).float().square().sum()


def summed(model, mask):
    return model(mask).sum()


def backward_dtypes(step):
    return {op.results[0].tensor.dtype for op in step.plan.function.body.walk() if op.name == ON_CPU_BACKWARD}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("key_heads", "is_masked", "loss", "budget"),
    [(8, False, squared, None), (2, True, squared, None), (8, True, summed, "1MiB")],
)
def test_gradients_are_as_near_to_float64_as_eagers(monkeypatch, dtype, key_heads, is_masked, loss, budget):
    monkeypatch.setattr(Native, "has_instructions", lambda self, dtype: False)
    torch.manual_seed(0)
    model, mask = Attention(key_heads).to(dtype), torch.rand(2, 1, 96, 96) < 0.7 if is_masked else None
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    step = lastuse.train_step(model, loss=loss, budget=budget)
    step(mask)
    loss(eager, mask).backward()
    loss(exact, mask).backward()
    assert backward_dtypes(step) == {"float32"}
    for ours, theirs, true in zip(*(item.parameters() for item in (model, eager, exact)), strict=True):
        assert (ours.grad - true.grad).norm() <= 1.1 * (theirs.grad - true.grad).norm()


def test_with_instructions_it_stays_narrow(monkeypatch):
    monkeypatch.setattr(Native, "has_instructions", lambda self, dtype: True)
    step = lastuse.train_step(Attention(8).bfloat16(), loss=squared)
    step(None)
    assert backward_dtypes(step) == {"bfloat16"}
