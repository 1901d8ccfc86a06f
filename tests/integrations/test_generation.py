import copy

import hf_support
import peft
import pytest
import torch
import transformers
from hf_support import prompts
from torch import nn
from torch.testing import assert_close

import lastuse


def captures(fast):
    return sum(
        item.dispatcher.captures.count for item in fast._lastuse_forwards if "dispatcher" in vars(item)
    )


def generated(model, inputs, **options):
    torch.manual_seed(1)
    output = model.generate(
        **inputs, max_new_tokens=6, return_dict_in_generate=True, output_logits=True, **options
    )
    return output.sequences, output.logits


def assert_same(fast, eager, inputs, **options):
    assert_close(
        generated(fast, inputs, **options), generated(eager, inputs, **options), atol=1e-4, rtol=1e-4
    )


@pytest.fixture
def eager_layers(monkeypatch):
    """The linear layers that have run on real data."""
    ran, forward = set(), torch.nn.Linear.forward

    def noting(layer, x):
        if not lastuse.capture.capture.is_capturing():
            ran.add(layer)
        return forward(layer, x)

    monkeypatch.setattr(torch.nn.Linear, "forward", noting)
    return lambda model: ran & set(model.modules())


def test_prompts_of_any_length_take_two_captures(eager_layers):
    model, eager = hf_support.llama(), hf_support.llama()
    fast = lastuse.apply(model)
    generated(eager, prompts(1, 7))  # the fixture's set is among what the model reads, so it is filled first
    assert_same(model, eager, prompts(1, 7))
    assert captures(fast) == 2
    decoding = fast.plan
    assert_same(model, eager, prompts(1, 20), do_sample=True)
    assert_same(model, eager, prompts(1, 3))
    assert captures(fast) == 2 and fast.plan is decoding and fast.stats.misses == 0
    assert eager_layers(eager) and not eager_layers(model)


def test_padded_batches_and_beams():
    model, eager = hf_support.gpt2(pad_token_id=0), hf_support.gpt2(pad_token_id=0)
    fast = lastuse.apply(model, dynamic=True)
    assert_same(model, eager, prompts(3, 9, padding=4))
    assert_same(model, eager, prompts(2, 12, padding=1), num_beams=3)
    assert captures(fast) == 2


def test_an_encoder_that_generate_calls_directly_is_planned(eager_layers):
    model, eager = hf_support.t5(), hf_support.t5()
    assert_same(lastuse.compile(model), eager, prompts(2, 9, padding=2), num_beams=2)
    assert not eager_layers(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_base_model_under_an_adapter_is_planned(eager_layers):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(hf_support.llama(), config).eval()
    eager = copy.deepcopy(model)
    lastuse.apply(model)
    assert_same(model, eager, prompts(1, 5))
    assert not eager_layers(model)


def test_a_sliding_window_that_fills_up():
    model, eager = (hf_support.mistral(sliding_window=7) for _ in range(2))
    assert_same(lastuse.apply(model), eager, prompts(1, 4))


def test_a_static_cache():
    assert_same(
        lastuse.apply(hf_support.gpt2()), hf_support.gpt2(), prompts(1, 5), cache_implementation="static"
    )


def test_the_callers_cache_is_updated_one_layer_at_a_time():
    model, eager = hf_support.gpt2(n_layer=4), hf_support.gpt2(n_layer=4)
    fast, ids = lastuse.apply(model), prompts(1, 512)["input_ids"]
    with torch.no_grad():
        expected = transformers.DynamicCache(config=eager.config)
        name = "cache" if hasattr(eager(ids[:, :1]), "cache") else "past_key_values"
        eager(ids, **{name: expected})
        cache = copy.deepcopy(expected)
        for module, own in ((model, cache), (eager, expected)):
            assert module(ids[:, :1], **{name: own})[name] is own
    held = [(layer.keys, layer.values) for layer in cache.layers]
    assert_close(held, [(layer.keys, layer.values) for layer in expected.layers])
    assert fast.plan.peak_bytes < sum(tensor.nbytes for pair in held for tensor in pair) / 2


def test_the_arena_does_not_take_back_the_saving_beside_a_large_cache():
    def prefill(x):
        cache = []
        for _ in range(12):
            x = (x.repeat(1, 3).sin() * x.repeat(1, 3).cos()).view(len(x), 3, -1).sum(1)
            cache.append(x)
        return cache

    plan = lastuse.estimate(prefill, torch.empty(4096, 1024, device="meta"))
    assert plan.peak_bytes < (12 + 2) * 16 * 2**20 < plan.eager_bytes


def test_a_mask_that_is_made_with_vmap_is_captured():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config={**sizes, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 100},
        vision_config={**sizes, "image_size": 56, "patch_size": 14},
        mm_tokens_per_image=4,
        image_token_index=99,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    fast = lastuse.compile(model, whole=True)
    for row in ([5, 99, 99, 99, 99, 6, 7, 8], [5, 6, 7, 99, 99, 99, 99, 8]):
        ids = torch.tensor([row])
        inputs = {
            "input_ids": ids,
            "token_type_ids": (ids == 99).long(),
            "pixel_values": torch.randn(1, 3, 56, 56),
        }
        with torch.no_grad():
            assert_close(fast(**inputs).logits, model(**inputs).logits)
