"""Measurements of what this process holds besides the tensors that an estimate counts."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress

from torch import Tensor

from lastuse.memory import spilling
from lastuse.memory.ledger import HOST_LEDGER
from lastuse.support.available import status_bytes

_TORCH_BYTES = 200 << 20  # a process that has imported torch has at least about this much
KERNEL_BYTES = 30 << 20  # the code and the buffers that the maths libraries bring in once kernels run


def overhead_bytes(tensors: Sequence[Tensor]) -> int:
    """Return what this process holds besides `tensors`. Those mapped from a file may not be resident yet."""
    present = spilling.storage_bytes(tensors) - spilling.absent_bytes(tensors) + HOST_LEDGER.pins.bytes
    return max(_status_bytes("VmRSS") - present, _TORCH_BYTES)


def loading_bytes(weight_bytes: int, overhead: int) -> int:
    """Return this process's peak so far, capped at what loading explains: the weights and their file."""
    return min(_status_bytes("VmHWM"), overhead + 2 * weight_bytes)


def _status_bytes(field: str) -> int:
    """Read a field of the process's status. Without `/proc` it is the peak resident set, or else 0."""
    with suppress(OSError):
        return status_bytes(field)
    with suppress(ImportError):
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return 0
