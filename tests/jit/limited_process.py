"""Runs, trains and saves under a limit, and prints that, the process's peak and the bytes of the weights."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import lastuse
from lastuse.support.available import status_bytes

folder = Path(sys.argv[1])
with torch.device("meta"):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(40)))
for layer in range(len(model)):
    save_file(nn.Linear(1024, 1024).state_dict(prefix=f"{layer}."), folder / f"{layer}.safetensors")
optimizer, x = torch.optim.AdamW(lastuse.map_weights(model, folder).parameters()), torch.randn(16, 1024)
limit = status_bytes("VmHWM") + (150 << 20)
with torch.no_grad():
    lastuse.compile(model, memory=limit, whole=True)(x)
step = lastuse.train_step(
    model,
    loss=lambda model, x: model(x).sum(),
    optimizer=optimizer,
    clip_grad_norm=1.0,
    memory=limit,
    whole=True,
)
step(x), step(x)
torch.save((model.state_dict(), optimizer.state_dict()), folder / "checkpoint")
(folder / "checkpoint").unlink()
print(json.dumps([limit, status_bytes("VmHWM"), sum(item.nbytes for item in model.parameters())]))
