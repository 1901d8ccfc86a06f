"""Fine-tune a language model with the Hugging Face Trainer, inside a budget."""

import argparse
import tempfile

import torch
import transformers

from lastuse.integrations import Trainer  # in place of transformers.Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--budget", help="400MiB, or 2MiB with --tiny")
parser.add_argument("--tiny", action="store_true", help="a small model with random weights: no download")
options = parser.parse_args()

if options.tiny:
    config = transformers.GPT2Config(vocab_size=1024, n_embd=32, n_layer=1, n_head=4)
    model = transformers.GPT2LMHeadModel(config)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
budget = options.budget or ("2MiB" if options.tiny else "400MiB")


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": ids.masked_fill(ids == 0, -100)}


# The model is to learn to count: each row is a run of consecutive tokens.
rows = [torch.arange(1 + start, 65 + start - start % 24) for start in range(32)]

with tempfile.TemporaryDirectory() as folder:
    args = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, args, data_collator=padded, train_dataset=rows, budget=budget)
    trainer.train()

plan = trainer.plan
print(f"A step takes at most {plan.peak_bytes / 2**20:.1f} MiB; eager, about {plan.eager_bytes / 2**20:.1f}.")
