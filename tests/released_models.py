"""The models in the files of `tests/released/`. Their weights and inputs must never change."""

from collections.abc import Callable
from dataclasses import dataclass, field

import hf_support
import torch
from torch import nn


def wave(*shape):
    """Eighths between -1 and 1, which every floating-point dtype holds exactly."""
    steps = torch.arange(torch.Size(shape).numel())
    return ((steps * steps % 251 % 17 - 8) / 8).reshape(shape)


def filled(model):
    for parameter in model.parameters():
        parameter.data = wave(*parameter.shape).to(parameter.dtype) / 4
    return model.eval()


def mlp(width=4):
    """At a width of 128 the first weight is large enough for a scratch file."""
    return filled(nn.Sequential(nn.Linear(width, 128), nn.GELU(), nn.Linear(128, 3)))


def convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1)
    model = filled(nn.Sequential(*layers))
    model[1].running_mean, model[1].running_var = wave(8), wave(8) + 2
    return model


class Stateful(nn.Module):
    """Ties a weight, updates its buffers, replaces an attribute, and writes into a dict that it is given."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.tied.weight = self.first.weight
        self.register_buffer("shift", wave(8)[::2], persistent=False)
        self.total = torch.zeros(4)

    def forward(self, x, log):
        self.total = self.total + x.sum(0)
        log["last"] = self.norm(self.tied(self.first(x).tanh()))
        return self.total + self.shift


class Choosing(nn.Linear):
    """Has a branch, and a result whose size depends on data."""

    def forward(self, x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (super().forward(x),))
        return {"positive": y[x > 0], "top": y.max(0)}


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return filled(hf_support.llama(**sizes))


def tokens(length):
    return (torch.arange(2 * length) * 7 % hf_support.VOCABULARY).reshape(2, length)


def with_a_cache(length):
    """The arguments of a step of generation, after `length` tokens."""
    with torch.no_grad():
        return tokens(1), None, None, llama()(tokens(length)).past_key_values


@dataclass(frozen=True)
class Saved:
    """A saved file: `model()`, compiled with `options` for `arguments(sizes[0])`. It serves all `sizes`."""

    model: Callable
    arguments: Callable
    sizes: tuple[int, ...]
    options: dict = field(default_factory=dict)


def rows(count):
    return (wave(count, 4),)


SAVED = {
    "static": Saved(mlp, rows, (64,)),
    "exact": Saved(mlp, rows, (64,), {"exact": True, "engine": "vm", "arena": False, "keep": ["1"]}),
    "dynamic": Saved(mlp, rows, (64, 5, 700), {"dynamic": True}),
    "tiled": Saved(mlp, rows, (700,), {"budget": 64 << 10}),
    "tiled_dynamic": Saved(mlp, rows, (700, 5, 1500), {"budget": 64 << 10, "dynamic": True}),
    "mapped": Saved(mlp, rows, (64,), {"memory": "auto"}),  # from a checkpoint in bfloat16
    "convolutions": Saved(convolutions, lambda side: (wave(2, 3, side, side),), (10,)),
    "frozen": Saved(convolutions, lambda side: (wave(2, 3, side, side),), (10,), {"freeze": True}),
    "stateful": Saved(lambda: filled(Stateful()).train(), lambda count: (wave(count, 4), {}), (8, 8, 8)),
    "choosing": Saved(lambda: filled(Choosing(4, 4)), lambda scale: (wave(8, 4) * scale,), (1, -1)),
    "llama": Saved(llama, lambda length: (tokens(length),), (9,)),
    "llama_cache": Saved(llama, with_a_cache, (9, 20), {"dynamic": True}),
}
