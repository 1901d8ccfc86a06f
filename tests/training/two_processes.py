"""Run by torchrun: each process starts from other weights, and has batches of its own size."""

import copy
import os

import torch
import torch.distributed as distributed
from torch import nn

import lastuse

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.manual_seed(rank)

model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 1)).double()
reference = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
eager = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
step = lastuse.train_step(
    model,
    loss=lambda model, x: model(x).square().mean(),
    optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
    clip_grad_norm=0.5,
    process_group=distributed.group.WORLD,
)
for _ in range(3):
    first, second = torch.randn(2, 16 + rank, 8, dtype=torch.float64)
    with reference.no_sync():
        reference(first).square().mean().backward()
    reference(second).square().mean().backward()
    nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
    eager.step()
    eager.zero_grad()
    step.accumulate(first)
    step(second)
torch.testing.assert_close(model.state_dict(), reference.module.state_dict())
print("agrees")
distributed.destroy_process_group()
