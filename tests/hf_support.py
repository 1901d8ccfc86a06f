"""Small Hugging Face models, built from configurations."""

import string

import torch
import transformers

VOCABULARY = 61
CHAT_TEMPLATE = "{% for message in messages %}{{ message.role[0] | upper }}{{ message.content }}{% endfor %}A"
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


def save_chat_model(folder, build=llama, template=CHAT_TEMPLATE, reply_tokens=6, **options):
    """A model with a token for each letter, which never ends a reply by itself."""
    letters = {letter: at for at, letter in enumerate(string.ascii_letters + "Ġ")}  # the last is a space
    tokenizer = transformers.GPT2Tokenizer(letters, [], chat_template=template)
    model = build(vocab_size=len(letters), **options)
    model.generation_config.max_new_tokens = reply_tokens
    for each in (tokenizer, model):
        each.save_pretrained(folder)


def prompts(batch, length, padding=0):
    """The first row is padded on the left."""
    ids = torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(length))
    ids[0, :padding] = 0
    return {"input_ids": ids, "attention_mask": ids.ne(0).long()}
