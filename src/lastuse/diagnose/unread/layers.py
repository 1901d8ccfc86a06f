"""Switching back on the layers of the dispatcher that a dispatch mode switches off for its kernels.

Without them a kernel that takes a lazy conjugate inside, as `pinv` does, gives a wrong result.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager

from torch.overrides import enable_reentrant_dispatch

from lastuse.internals import DispatchKey, OpOverload, excluded_keys, excluding

_LAZY_VALUES = (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)
_AUTOCASTS = [key for name, key in DispatchKey.__members__.items() if name.startswith("Autocast")]


def for_native_kernel() -> AbstractContextManager[object]:
    """Switch on the layers that a C++ kernel needs, such as lazy conjugation."""
    return _enabling(_LAZY_VALUES)


def for_python_kernel(op: OpOverload) -> AbstractContextManager[object]:
    """Switch on the layers that a Python kernel needs.

    The caller's autocast holds inside the kernel, unless the operator has a rule of its own.
    """
    with enable_reentrant_dispatch():
        excluded = excluded_keys()
    callers = [key for key in (*_AUTOCASTS, DispatchKey.ADInplaceOrView) if not excluded.has(key)]
    ruled = [key for key in callers if key in _AUTOCASTS and op.has_kernel_for_dispatch_key(key)]
    return _enabling([*_LAZY_VALUES, *(key for key in callers if key not in ruled)])


def _enabling(keys: Iterable[DispatchKey]) -> AbstractContextManager[object]:
    excluded = excluded_keys()
    for key in keys:
        excluded = excluded.remove(key)
    return excluding(excluded)
