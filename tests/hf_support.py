"""Small Hugging Face models, built from configurations."""

import torch
import transformers

VOCABULARY = 61
transformers.logging.set_verbosity_error()

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "eos_token_id": None,
    "initializer_range": 0.3,  # large enough that the tokens chosen depend on the context
}


def _built(cls, **options):
    torch.manual_seed(0)
    return cls(cls.config_class(**options)).eval()


def llama(**options):
    return _built(transformers.LlamaForCausalLM, **_DECODER | options)


def mistral(**options):
    return _built(transformers.MistralForCausalLM, **_DECODER | options)


def gpt2(**options):
    sizes = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 1, "n_head": 4}
    return _built(transformers.GPT2LMHeadModel, bos_token_id=1, eos_token_id=None, **sizes | options)


def t5():
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    tokens = {"decoder_start_token_id": 0, "eos_token_id": None}
    return _built(transformers.T5ForConditionalGeneration, initializer_factor=3.0, **sizes, **tokens)


def prompts(batch, length, padding=0):
    """The first row is padded on the left."""
    ids = torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(length))
    ids[0, :padding] = 0
    return {"input_ids": ids, "attention_mask": ids.ne(0).long()}
