"""Limits that are tight for this process as it is now, and tiny checkpoints."""

import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from lastuse.memory.ledger import HOST_LEDGER
from lastuse.memory.tensor import StoredTensor

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="memory= needs Linux")


def tight():
    """A limit under which the weights leave memory, although a small plan has room."""
    return held_bytes() + 112 * MIB


def held_bytes():
    """What this process holds once it has given back all that it can."""
    HOST_LEDGER.pins.clear()
    HOST_LEDGER.space.shrink_libraries()
    HOST_LEDGER.tidy()
    return HOST_LEDGER.held_bytes()


def network():
    layers = nn.Embedding(300, 128), nn.Linear(128, 640), nn.GELU(), nn.LayerNorm(640), nn.Linear(640, 300)
    return nn.Sequential(*layers)


def on_meta(make=network):
    with torch.device("meta"):
        return make()


def published(model, path, dtype=torch.bfloat16):
    """Saves the model in `dtype`, and rounds it to that."""
    save_file({key: item.to(dtype) for key, item in model.state_dict().items()}, path)
    return model.to(dtype).float()


def unread(model):
    return {
        name for name, item in model.named_parameters() if type(item) is StoredTensor and not item.is_loaded
    }
