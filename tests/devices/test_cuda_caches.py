"""A GPU's cache that does not fit waits on the host."""

import pytest
import torch
from cache_support import CASES, GREEDY, contents, decoder, prompt
from checks import operators
from cuda_support import MIB, limit_with, needs_gpu, within
from torch.testing import assert_close

import lastuse
from lastuse.jit import limit
from lastuse.memory import offloading

pytestmark = needs_gpu
OPTIONS = {**GREEDY, "output_logits": True, "return_dict_in_generate": True}


def on_gpu(inputs):
    return {name: item.cuda() for name, item in inputs.items()}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_cache_gives_eagers_logits(case, monkeypatch):
    make, options = CASES[case]
    model = make(attn_implementation="eager") if case == "encoder-decoder" else make()  # for alignment
    model, inputs = model.cuda(), on_gpu(prompt(1 if case == "cropped" else 2))
    expected = model.generate(**inputs, **OPTIONS, **options)
    monkeypatch.setattr(limit, "_MOST_FOR_RESULTS", 0)
    fast = lastuse.apply(model, memory=limit_with(256 * MIB))
    found = model.generate(**inputs, **OPTIONS, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    cache = getattr(found.past_key_values, "cross_attention_cache", found.past_key_values)
    assert case == "beams" or all(map(offloading.is_on_host, contents(cache)))
    if case in ("plain", "shared heads", "sliding", "cropped"):
        assert "lastuse.append_in_store" in operators(fast.plan)
    fast.remove()


def test_a_cache_larger_than_the_limit():
    model, inputs = decoder(num_hidden_layers=30).cuda(), on_gpu(prompt(4, 400))
    expected = model.generate(**inputs, **OPTIONS)
    logits, needed = (
        torch.stack(expected.logits).cpu(),
        sum(x.nbytes for x in contents(expected.past_key_values)),
    )
    del expected
    fast = lastuse.apply(model, memory=(most := limit_with(needed * 2 // 3)))
    found = within(most, lambda: model.generate(**inputs, **OPTIONS))
    assert_close(torch.stack(found.logits).cpu(), logits, rtol=1e-3, atol=1e-3)
    fast.remove()


def test_it_grows_where_it_is_unless_someone_else_could_see_it(monkeypatch):
    monkeypatch.setattr(limit, "_MOST_FOR_RESULTS", 0)
    fast = lastuse.apply(model := decoder().cuda(), memory=limit_with(256 * MIB))
    ids = prompt()["input_ids"].cuda()
    model.requires_grad_(False)
    cache = model(ids).past_key_values

    def source_after_a_token():
        model(ids[:, :1], past_key_values=cache)
        return offloading.source_of(cache.layers[0].keys)

    assert source_after_a_token() is source_after_a_token()
    seen = cache.layers[0].keys[:, :, -1]
    before = seen.cpu()
    cache.crop(-2)
    assert source_after_a_token() is not offloading.source_of(seen)
    source_after_a_token()
    assert torch.equal(seen.cpu(), before)
    fast.remove()


@torch.no_grad()
def test_one_that_is_too_large_for_a_budget_is_told_of_the_limit():
    lastuse.apply(model := decoder().cuda(), budget="16KiB")
    with pytest.raises(lastuse.BudgetError, match=r"results alone take .* memory= .* caches"):
        model(**on_gpu(prompt(1, 200)), logits_to_keep=1)
