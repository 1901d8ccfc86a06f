"""Trains GPT-2 with a hand-written Adam, and keeps a moving average of its weights."""

import copy

import torch
from transformers import AutoModelForCausalLM

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
average = copy.deepcopy(model).eval().requires_grad_(False)
moments = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in model.parameters()]
for step in range(1, 13):
    ids = torch.randint(50000, (2, 256))
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    with torch.no_grad():
        for weight, mean, (first, second) in zip(
            model.parameters(), average.parameters(), moments, strict=True
        ):
            first.lerp_(weight.grad, 0.1)
            second.lerp_(weight.grad.square(), 0.001)
            weight -= 1e-4 * (first / (1 - 0.9**step)) / ((second / (1 - 0.999**step)).sqrt() + 1e-6)
            mean.lerp_(weight, 0.1)
            weight.grad = None
    print(loss.item())
with torch.no_grad():
    print(average(ids, labels=ids, use_cache=False).loss.item())
