"""Small Hugging Face models, built from configurations."""

import transformers

transformers.logging.set_verbosity_error()
WORDS = 1500


def llama(**changes):
    sizes = {"hidden_size": 48, "intermediate_size": 192, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes, **changes)
    return transformers.LlamaForCausalLM(config)


def gpt2(dropout=0.0):
    drops = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=WORDS, n_embd=32, n_layer=2, n_head=4, **drops)
    )


def bert():
    sizes = {"hidden_size": 48, "intermediate_size": 192, "num_attention_heads": 4}
    return transformers.BertModel(transformers.BertConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes))


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2], num_labels=10)
    return transformers.ResNetForImageClassification(config)
