"""Loads SmolLM2-360M in float32 with transformers' own `from_pretrained`, and answers four questions."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-360M-Instruct"
tokenizer, model = (
    AutoTokenizer.from_pretrained(NAME),
    AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32),
)
for topic in ("the tides", "how bread rises", "what a compiler does", "why leaves turn red"):
    messages = [{"role": "user", "content": f"Explain {topic} at length."}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    print(*model.generate(**inputs, max_new_tokens=64, do_sample=False)[0].tolist())
