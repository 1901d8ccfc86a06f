"""The working memory of a call, as the operating system or the GPU's allocator counts it."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lastuse.devices.table import gpus
from lastuse.errors import UsageError
from lastuse.support.available import status_bytes

# With these, glibc maps each large block by itself and touches it, so resident bytes follow allocated ones.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_PERTURB_": "1"}
_MMAP_THRESHOLD, _PERTURB = -3, -6


def is_supported() -> bool:
    """Whether this system can measure working memory, which takes Linux and glibc."""
    return Path("/proc/self/clear_refs").exists() and hasattr(ctypes.CDLL(None), "malloc_trim")


def steady_malloc() -> None:
    """Put this process's `malloc` as `ENVIRONMENT` would have. Calls are slower afterwards."""
    library = ctypes.CDLL(None)
    library.mallopt(_MMAP_THRESHOLD, int(ENVIRONMENT["MALLOC_MMAP_THRESHOLD_"]))
    library.mallopt(_PERTURB, int(ENVIRONMENT["MALLOC_PERTURB_"]))


def settle() -> int:
    """Give back all that is free, start the high-water mark anew, and return the resident bytes."""
    if not is_supported():
        raise UsageError("measuring the CPU's memory needs Linux with glibc")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS")


def working_bytes(
    call: Callable[[], Any], release: Callable[[], Any] = lambda: None, warm_ups: int = 1, cuda: bool = False
) -> int:
    """Measure the most bytes that `call()` adds to the process, or with `cuda` to any one GPU.

    `release` frees what calls leave behind, such as arenas and gradients.
    """
    for _ in range(warm_ups):
        call()
        release()
    if cuda:
        held = {device: torch.cuda.memory_allocated(device) for device in gpus()}
        for device in held:
            torch.cuda.reset_peak_memory_stats(device)
        call()
        return max(torch.cuda.max_memory_allocated(device) - held.get(device, 0) for device in gpus())
    before = settle()
    call()
    return status_bytes("VmHWM") - before
