import random

import pytest
import torch
from native_support import assert_like_eager, count, needs_native
from torch.nn import functional as F

from lastuse.ops import native

pytestmark = needs_native


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("half", [None, torch.bfloat16, torch.float16])
def test_attention_of_odd_sizes_strides_and_masks(kernels, seed, half):
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys, depth = (chooser.choice(sizes) for sizes in ([1, 13, 200], [1, 21, 256, 530], [1, 8, 35]))
    queries, depth = (min(queries, 5), chooser.choice([depth, 128])) if half else (queries, depth)
    query = torch.randn(2, queries, 4, depth).transpose(1, 2)
    key = torch.randn(2, chooser.choice([1, 2, 4]), keys, depth)
    key, value = chooser.sample([key, torch.randn_like(key.mT.contiguous()).mT], 2)
    shape = [chooser.choice([1, size]) for size in (2, 4, queries, keys)]
    mask = chooser.choice([None, torch.randn(shape), torch.rand(shape) < 0.6, torch.ones(shape).bool()])
    offset, scale = chooser.choice([None, 0, 70]) if mask is None else None, chooser.choice([None, 1.0])
    seen = mask if offset is None else torch.ones(queries, keys).tril(offset).bool()
    given = [item.to(half) for item in (query, key, value)]
    expected = F.scaled_dot_product_attention(
        *(item.float() for item in given), seen, scale=scale, enable_gqa=True
    )
    found = native.attend(*given, mask, offset, scale, (0, 2, 1, 3))
    assert found.dtype == given[0].dtype
    torch.testing.assert_close(
        found.float(), expected, rtol=torch.finfo(half).eps if half else 1e-4, atol=1e-4
    )


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf, -3e38])
@pytest.mark.parametrize("place", [0, 299, slice(256), slice(None)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_special_scores(kernels, special, place, dtype):
    query, key, value = (torch.randn(1, 1, rows, 8, dtype=dtype) for rows in (3, 300, 300))
    mask = torch.zeros(1, 1, 3, 300, dtype=dtype)
    mask[..., 1, place] = special
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(query, key, value, mask)
    found = native.attend(query, key, value, mask, None, None, (0, 1, 2, 3))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_plan_takes_the_kernel_for_few_queries_in_half_precision():
    for queries, uses in ((1, 1), (40, 0)):
        operands = tuple(torch.randn(2, 4, rows, 16, dtype=torch.bfloat16) for rows in (queries, 50, 50))
        fast = assert_like_eager(lambda *given: F.scaled_dot_product_attention(*given), operands, 2e-2)
        assert count(fast, "lastuse.attend") == uses


@pytest.mark.parametrize("budget", ["1GiB", "min"])
def test_plans_use_the_kernels_without_freezing(budget):
    weight = torch.randn(512, 512) / 20

    def model(x):
        heads = (x @ weight).relu().view(1, -1, 8, 64).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).mean(3)

    fast = assert_like_eager(model, (torch.randn(1, 300, 512),), budget=budget)
    assert count(fast, "lastuse.attend") and (budget == "min" or count(fast, "lastuse.product"))
