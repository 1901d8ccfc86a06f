"""Torch's process-wide settings that a capture, a probe or a plan may rest on. This is the one list."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lastuse.internals import KernelSwitches, any_autocast, count_function_modes, kernel_switches

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_ATTENTION_KERNELS = (  # in the order of `KernelSwitches`
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
)


class TorchSettings(NamedTuple):
    """The settings at one moment, on one thread.

    The order of preference among attention kernels is not one: torch changes it by itself on first use.
    """

    autocast: tuple[torch.dtype | None, ...]  # by device type; empty where it is off for all
    default_dtype: torch.dtype
    default_device: torch.device | None  # None while no mode could have changed it
    threads: int
    switches: KernelSwitches


def torch_settings() -> TorchSettings:
    """Read this thread's settings."""
    return TorchSettings(
        _autocast() if is_autocasting() else (),
        torch.get_default_dtype(),
        torch.get_default_device() if count_function_modes() else None,
        torch.get_num_threads(),
        kernel_switches(),
    )


@contextmanager
def choosing_kernels_as(settings: TorchSettings) -> Iterator[None]:
    """Restore the autocast and the attention kernels of an earlier moment, inside a block."""
    with ExitStack() as stack:
        for at, device in enumerate(_AUTOCAST_DEVICES):
            dtype = settings.autocast[at] if settings.autocast else None
            if dtype is not None or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        if (kernels := settings.switches.attention_kernels) != kernel_switches().attention_kernels:
            stack.enter_context(sdpa_kernel(list(compress(_ATTENTION_KERNELS, kernels))))
        yield


def is_autocasting() -> bool:
    """Return whether autocast is on for any device. Torch's own test leaves out MPS."""
    return any_autocast() or torch.is_autocast_enabled("mps")


def _autocast() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        for device in _AUTOCAST_DEVICES
    )
