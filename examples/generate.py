"""Generate after a long prompt, in little more memory than the key-value cache takes."""

import argparse

import torch
import transformers

import lastuse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--tiny", action="store_true", help="a small model with random weights: no download")
options = parser.parse_args()

if options.tiny:
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=4)
    model, show = transformers.GPT2LMHeadModel(config).eval(), str
    prompt = torch.randint(config.vocab_size, (1, 256))
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer("Every tensor dies at its last use. " * 100, return_tensors="pt").input_ids
    show = tokenizer.decode

settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 12, "do_sample": False}
expected = model.generate(prompt, **settings)

fast = lastuse.apply(model)  # the one line
tokens = model.generate(prompt, **settings)

print(f"After {prompt.shape[1]} tokens: {show(tokens[0, prompt.shape[1] :].tolist())}")
print(f"The same tokens as eager: {torch.equal(tokens, expected)}")
print(f"One token takes at most {fast.plan.peak_bytes / 2**20:.1f} MiB beside the cache.")
