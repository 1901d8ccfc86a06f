"""A chat and LoRA on a GGUF file under a limit, and how far its results are from eager's.

    python benchmarks/quantized.py FILE.gguf [chat|lora|accuracy ...]

Each job runs in bfloat16, in a new process that is watched from outside. Eager has the weights that the
package `gguf` decodes, through transformers' own `from_pretrained`.
"""

import argparse
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

from watching import watch

QUESTIONS = ("Why is the sky blue?", "And why are sunsets red?", "Say all that in one sentence.")
TOKENS = 512


def opened(path):
    import torch
    import transformers

    import lastuse

    tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    return lastuse.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.bfloat16), tokenizer


def text_of(tokenizer):
    """The start of the Python manual's section on objects."""
    return tokenizer(topics["objects"], return_tensors="pt").input_ids[:, :TOKENS]


def chat(path):
    import lastuse

    (model, tokenizer), messages = opened(path), []
    lastuse.apply(model, memory="640MiB")
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        began = time.perf_counter()
        reply = model.generate(**given, do_sample=False, max_new_tokens=48)[0, given.input_ids.size(1) :]
        messages.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})
        print(f"{len(reply) / (time.perf_counter() - began):.1f} tokens a second: {messages[-1]['content']}")


def lora(path):
    import peft
    import torch

    import lastuse

    model, tokenizer = opened(path)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    lastuse.apply(model, train=True, memory="768MiB")
    optimizer = torch.optim.AdamW([item for item in model.parameters() if item.requires_grad], 1e-3)
    ids = text_of(tokenizer)
    for _ in range(3):
        began = time.perf_counter()
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.3f} in {time.perf_counter() - began:.1f} s")


def accuracy(path):
    """The logits of a text that is read at once, and of its last 32 tokens read one by one."""
    import torch
    import transformers

    import lastuse

    def both_ways(model):
        cache, each = model(ids[:, :-32]).past_key_values, []
        for token in ids[:, -32:].split(1, 1):
            each.append(model(token, past_key_values=cache).logits[0])
        return model(ids).logits[0].double(), torch.cat(each).double()

    def report(side, logits, last):
        perplexity = torch.nn.functional.cross_entropy(logits[:-1], ids[0, 1:]).exp()
        errors = [(item - exact[-len(item) :]).norm() / exact[-len(item) :].norm() for item in (logits, last)]
        print(f"{side}: perplexity {perplexity:.4f}; error {errors[0]:.2e} at once, {errors[1]:.2e} by token")

    torch.set_grad_enabled(False)
    model, tokenizer = opened(path)
    lastuse.apply(model)
    ids = text_of(tokenizer)
    planned = both_ways(model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    exact = model.double()(ids).logits[0]
    report("float64", exact, exact[-32:])
    for weight in model.parameters():  # the rotary frequencies stay wide, as they do when a model is loaded
        weight.data = weight.data.bfloat16()
    report("eager", *both_ways(model))
    report("lastuse", *planned)


JOBS = {"chat": chat, "lora": lora, "accuracy": accuracy}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--here", action="store_true", help="in this process")
    options = parser.parse_args()
    for job in options.jobs:
        if options.here:
            JOBS[job](options.file)
        else:
            watched = watch([sys.executable, __file__, options.file, job, "--here"])
            print(f"{watched.output}{job}: peak {watched.peak:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
