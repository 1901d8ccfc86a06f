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
    queries, depth = chooser.choice([queries, 5]), chooser.choice([depth, depth, 64])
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
    rounding = torch.finfo(half).eps if half else 1e-4
    is_paired = (
        kernels.has_pairs and half is torch.bfloat16 and queries > 5
    )  # which rounds weights, as ATen does
    torch.testing.assert_close(found.float(), expected, rtol=rounding, atol=rounding if is_paired else 1e-4)


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf, -3e38])
@pytest.mark.parametrize("place", [0, 299, slice(256), slice(None)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [3, 13])
def test_special_scores(kernels, special, place, dtype, queries):
    query, key, value = (torch.randn(1, 1, rows, 8, dtype=dtype) for rows in (queries, 300, 300))
    mask = torch.zeros(1, 1, queries, 300, dtype=dtype)
    mask[..., 1, place] = special
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(query, key, value, mask)
    found = native.attend(query, key, value, mask, None, None, (0, 1, 2, 3))
    loosely = {"rtol": 1.6e-2, "atol": 2e-3} if dtype is torch.bfloat16 and queries > 3 else {}
    torch.testing.assert_close(found, expected, equal_nan=True, **loosely)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_plan_takes_the_kernel_in_half_precision(queries):
    operands = tuple(torch.randn(2, 4, rows, 16, dtype=torch.bfloat16) for rows in (queries, 50, 50))
    fast = assert_like_eager(lambda *given: F.scaled_dot_product_attention(*given), operands, 2e-2)
    assert count(fast, "lastuse.attend") == (queries == 1 or "bfloat16" not in native.available().outdone_in)


@pytest.mark.parametrize("queries", [2, 30])
def test_the_totals_are_those_of_the_softmax(kernels, queries):
    query, key, value = (torch.randn(2, 3, rows, 16) for rows in (queries, 300, 300))
    totals = torch.empty(2, 3, queries)
    kernels.operators.attend_totalling(totals, query, key, value, None, None, None, (0, 1, 2, 3))
    torch.testing.assert_close(totals, (query @ key.mT / 4).logsumexp(3))


@pytest.mark.parametrize("budget", ["1GiB", "min"])
def test_plans_use_the_kernels_without_freezing(budget):
    weight = torch.randn(512, 512) / 20

    def model(x):
        heads = (x @ weight).relu().view(1, -1, 8, 64).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).mean(3)

    fast = assert_like_eager(model, (torch.randn(1, 300, 512),), budget=budget)
    assert count(fast, "lastuse.attend") and (budget == "min" or count(fast, "lastuse.product"))
