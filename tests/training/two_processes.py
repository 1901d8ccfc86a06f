"""Run by torchrun: each process starts from other weights, and has batches of its own size."""

import copy
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as distributed
import transformers
from torch import nn

import lastuse
from lastuse.integrations import Trainer

sys.path.insert(0, str(Path(__file__).parents[1]))
import fallbacks
import hf_support
from loop_examples import compare

fallbacks.forbid()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
distributed.init_process_group("gloo")
rank = distributed.get_rank()


class Scaled(nn.Module):
    """Its first layer's bias is each process's own."""

    _ddp_params_and_buffers_to_ignore = ("body.0.bias",)

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.BatchNorm1d(64), nn.Linear(64, 1))
        self.scale = nn.Parameter(torch.rand(()))

    def forward(self, x):
        return (self.body(x) * self.scale).square().mean()


def batches():
    torch.manual_seed(rank)
    return torch.randn(3, 2, 16 + rank, 8, dtype=torch.float64)


def trained_by_ddp(model):
    wrapped, optimizer = nn.parallel.DistributedDataParallel(model), sgd(model.parameters())
    for first, second in batches():
        with wrapped.no_sync():
            wrapped(first).backward()
        wrapped(second).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def trained_by_steps(whole):
    """The scale is trained, but lies outside the model that the step is given."""
    whole.body._ddp_params_and_buffers_to_ignore = ["0.bias"]
    step = lastuse.train_step(
        whole.body,
        loss=lambda model, x: whole(x),
        optimizer=sgd(whole.parameters()),
        clip_grad_norm=0.5,
        process_group=distributed.group.WORLD,
    )
    for first, second in batches():
        step.accumulate(first)
        step(second)
    return whole.state_dict()


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9)


def trained_by(cls):
    rows = [{"input_ids": ids, "labels": ids} for ids in hf_support.prompts(16, 12)["input_ids"]]
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_strategy": "no"}
        args = transformers.TrainingArguments(folder, use_cpu=True, optim="sgd", learning_rate=0.1, **options)
        trainer = cls(hf_support.llama(), args, train_dataset=rows)
        trainer.train()
    assert args.world_size == 2
    return trainer


torch.manual_seed(rank)
start = Scaled().double()
expected = trained_by_ddp(copy.deepcopy(start))
torch.testing.assert_close(trained_by_steps(copy.deepcopy(start)), expected)
fast = lastuse.apply(start, train=True, whole=True)
torch.testing.assert_close(trained_by_ddp(start), expected)
assert fast.plan.breakdown["gradients"]

assert not fallbacks.take()
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "lastuse cannot capture")
    assert compare("fsdp2").plan.eager_parts
assert fallbacks.take()

planned = trained_by(Trainer)
torch.testing.assert_close(planned.model.state_dict(), trained_by(transformers.Trainer).model.state_dict())
assert planned.plan.breakdown["gradients"]
print("agrees")
distributed.destroy_process_group()
