"""Teaches distilgpt2 to follow GPT-2, with a loss between their logits."""

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

torch.manual_seed(0)
teacher = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
student = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer = torch.optim.AdamW(student.parameters(), 1e-4, eps=1e-6)
for _ in range(10):
    ids = torch.randint(50000, (2, 256))
    with torch.no_grad():
        wanted = teacher(ids, use_cache=False).logits
    found = student(ids, use_cache=False).logits
    pair = (functional.log_softmax(logits.flatten(0, 1) / 2, -1) for logits in (found, wanted))
    loss = functional.kl_div(*pair, reduction="batchmean", log_target=True)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
