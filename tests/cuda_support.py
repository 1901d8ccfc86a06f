"""What the tests of CUDA share."""

import gc

import pytest
import simulated_gpu
import torch

from lastuse.devices.table import device_named
from lastuse.memory import link

MIB = 1 << 20
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
simulated = pytest.mark.skipif(not simulated_gpu.is_installed(), reason="only the simulated device has this")


def workspace_bytes():
    """What a budget must have for cuBLAS's workspace, under a torch that takes one for each product."""
    device = device_named("cuda:0")
    return device.block_bytes(device.workspace_bytes)


def within(limit, call):
    torch.cuda.reset_peak_memory_stats()
    result = call()
    assert torch.cuda.max_memory_allocated() <= limit
    return result


def held_bytes():
    """After first products, for which cuBLAS may take lasting workspaces, in autograd's thread too."""
    matrix = torch.ones(8, 8, device="cuda", requires_grad=True)
    torch.addmm(matrix[0], matrix, matrix @ matrix).sum().backward()
    del matrix
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def limit_with(room_bytes):
    """A limit that leaves this much beside what is held and the workspace. An eighth of it is set aside."""
    ring_bytes = link.held_bytes(torch.device("cuda:0"))  # which the next limit sizes anew
    return (held_bytes() - ring_bytes + workspace_bytes()) * 8 // 7 + room_bytes
