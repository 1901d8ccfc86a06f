"""Fine-tune a Hugging Face language model inside a budget, in full or with LoRA."""

import argparse

import torch
import transformers

import lastuse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--lora", action="store_true", help="train low-rank adapters only; needs peft")
parser.add_argument("--budget", help="400MiB, 100MiB with --lora, or 2MiB with --tiny")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--tiny", action="store_true", help="a small model with random weights: no download")
options = parser.parse_args()

if options.tiny:
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=1024, n_embd=32, n_layer=1, n_head=4)
    )
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
if options.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))

optimizer = torch.optim.AdamW([item for item in model.parameters() if item.requires_grad], lr=3e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
budget = options.budget or ("2MiB" if options.tiny else "100MiB" if options.lora else "400MiB")
step = lastuse.train_step(model.train(), optimizer=optimizer, clip_grad_norm=1.0, budget=budget)

for number in range(1, options.steps + 1):
    # The model is to learn to count: each row is a run of consecutive tokens.
    ids = torch.randint(200, (4, 1)) + torch.arange(128 if options.tiny else 256)
    loss = step(input_ids=ids, labels=ids, use_cache=False)
    scheduler.step()
    print(f"step {number}: loss {loss:.3f}, gradient norm {step.grad_norm:.2f}")
print(step.plan)
