"""Small models with each kind of cache."""

import torch
import transformers

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "vocab_size": 100,
    "head_dim": 64,
}
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}


def decoder(kind="Llama", shared_heads=4, **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(
        num_attention_heads=4, num_key_value_heads=shared_heads, initializer_range=0.3, **SIZES | options
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def translator(**options):
    torch.manual_seed(0)
    config = transformers.T5Config(d_model=32, d_kv=64, d_ff=32, num_layers=2, vocab_size=100, num_heads=4)
    config.decoder_start_token_id = 0
    return transformers.AutoModelForSeq2SeqLM.from_config(config, **options).eval()


def prompt(batch=2, length=150):
    ids = torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(1))
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(length) >= 7 * torch.arange(batch)[:, None]).long(),
    }


def contents(cache):
    return [item for layer in cache.layers for item in (layer.keys, layer.values)]


CASES = {
    "plain": (decoder, {}),
    "shared heads": (lambda: decoder(shared_heads=2), {}),
    "written-out attention": (lambda: decoder(shared_heads=2, attn_implementation="eager"), {}),
    "sliding": (lambda: decoder("Mistral", sliding_window=152), {}),
    "static": (decoder, {"cache_implementation": "static", "disable_compile": True}),
    "beams": (decoder, {"num_beams": 2}),
    "cropped": (decoder, {"prompt_lookup_num_tokens": 3}),
    "encoder-decoder": (translator, {}),
}
