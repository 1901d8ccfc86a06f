"""Caches that grow in place, and caches in a store."""

import copy

import pytest
import torch
from cache_support import CASES, GREEDY, contents, decoder, prompt
from checks import operators
from memory_support import on_linux
from torch.testing import assert_close

import lastuse
from lastuse.jit import limit
from lastuse.memory import access
from lastuse.ops import caches, native


@pytest.fixture
def no_room_for_results(monkeypatch):
    monkeypatch.setattr(limit, "_MOST_FOR_RESULTS", 0)
    monkeypatch.setattr(caches, "BLOCK_BYTES", 100_000)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("in_store", [False, pytest.param(True, marks=on_linux)])
def test_generation_gives_eagers_logits(case, in_store, request):
    make, options = CASES[case]
    model, inputs = make(), prompt(1 if case == "cropped" else 2)
    options = {**GREEDY, **options, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options)
    if in_store:
        request.getfixturevalue("no_room_for_results")
    fast = lastuse.apply(model, memory="64GiB" if in_store else None)
    found = model.generate(**inputs, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    cache = getattr(found.past_key_values, "cross_attention_cache", found.past_key_values)
    if case != "beams":  # which are reordered between calls
        assert all(map(access.is_in_scratch, contents(cache))) == in_store
    if case in ("plain", "written-out attention", "static"):
        held = sum(item.nbytes for item in contents(cache)) * in_store
        assert held <= fast.plan.fetched_bytes <= 2 * held  # a plan is made for a longer cache
    if case == "plain":
        assert fast.plan.spilled_bytes == held // cache.get_seq_length()
    if case in ("plain", "shared heads", "written-out attention", "sliding", "cropped"):
        assert ("lastuse.append_in_store" if in_store else "lastuse.append") in operators(fast.plan)
    fast.remove()


def feed(model, cache, token):
    return model(torch.tensor([[token]]), past_key_values=cache).logits


@pytest.mark.parametrize("engine", ["auto", "interp"])
@torch.no_grad()
def test_a_cache_stays_where_it_is_unless_someone_else_could_see_it(engine):
    reference, model = decoder(), decoder()
    fast, ids = lastuse.apply(model, engine=engine), prompt(1)["input_ids"]
    cache, expected = (item(ids).past_key_values for item in (model, reference))
    addresses = set()
    for token in range(5):
        assert_close(feed(model, cache, token), feed(reference, expected, token), rtol=1e-4, atol=1e-4)
        addresses.add(cache.layers[0].keys.data_ptr())
    assert len(addresses) == 1 and fast.stats.misses == 0

    def branched(cache):
        twin = copy.copy(cache)
        twin.layers = list(map(copy.copy, cache.layers))
        return twin

    pairs = [(cache, expected), (branched(cache), branched(expected))]
    for step in range(3):
        for number, (own, eager) in enumerate(pairs):
            if step == 1:
                pairs[number:] = [*pairs[number:], *[(branched(own), branched(eager))][: len(pairs) < 3]]
                own.crop(-2), eager.crop(-2)
            assert_close(
                feed(model, own, 9 + number), feed(reference, eager, 9 + number), rtol=1e-4, atol=1e-4
            )
    held = cache.layers[0].keys
    feed(model, cache, 1), feed(reference, expected, 1)
    held.zero_()
    for own, eager in pairs:
        assert_close(contents(own), contents(eager), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_cache_over_an_array_is_never_written():
    model = decoder()
    cache = model(prompt(1)["input_ids"]).past_key_values
    array = torch.zeros(200, 1, 4, 64).numpy()
    cache.layers[0].keys = torch.from_numpy(array)[:150].movedim(0, 2).copy_(cache.layers[0].keys).data
    fast = lastuse.apply(model)
    feed(model, cache, 1)
    assert "lastuse.append" in operators(fast.plan) and not array[150:].any()


@pytest.mark.parametrize("natively", [False, True])
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("hidden", [None, False, -torch.inf, torch.finfo().min])
def test_attention_by_blocks(monkeypatch, natively, queries, hidden):
    monkeypatch.setattr(caches, "BLOCK_BYTES", 5000)
    if not natively:
        monkeypatch.setattr(native, "available", lambda: None)
    query, key, value = torch.randn(2, 4, queries, 16), torch.randn(2, 2, 70, 16), torch.randn(2, 2, 70, 16)
    mask = None
    if hidden is not None:
        allowed = torch.rand(2, 1, queries, 70) < 0.7
        allowed[0, 0, 0], allowed[1, :, :, :40] = False, False
        mask = allowed if hidden is False else torch.randn(allowed.shape).masked_fill(~allowed, hidden)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    assert_close(caches.blockwise_attention(query, key, value, mask, None), expected)
