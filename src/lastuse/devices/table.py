"""From the name of a device in a type to the object that knows it."""

from __future__ import annotations

from functools import cache

import torch

from lastuse.devices.cpu.device import Cpu
from lastuse.devices.cuda.device import Cuda
from lastuse.devices.device import TorchDevice
from lastuse.ir.devices import HOST_SPACE, space_of

_KINDS: dict[str, type[TorchDevice]] = {HOST_SPACE: Cpu, "cuda": Cuda}


@cache
def device_named(name: str) -> TorchDevice:
    """Return the one object for a device's name, such as "cpu" or "cuda:1"."""
    space = space_of(name)
    return _KINDS.get(space.partition(":")[0], TorchDevice)(space)


def gpus() -> list[torch.device]:
    """List all GPUs, or none until torch has used one. The current device need not be a model's."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [torch.device("cuda", index) for index in range(count)]
