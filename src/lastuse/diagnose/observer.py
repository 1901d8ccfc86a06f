"""Seeing each call of a torch function, while leaving the program as it was.

A torch function mode sits above autograd, so it sees results with their graphs, and it leaves the
choice of kernels alone. Saved-tensor hooks would switch off autograd's check for in-place changes,
and a dispatch mode would switch off `torch.compile`.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lastuse.internals import (
    function_modes,
    is_tracing,
    never_compiled,
    pop_function_mode,
    push_function_mode,
)

_MISSING = object()


class Observer(TorchFunctionMode):
    """A torch function mode that passes each real call on this thread to `observe`, which must make it."""

    paused = False

    def observe(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.paused or is_tracing():
            return function(*args, **kwargs)
        return self.observe(function, args, kwargs)

    def __exit__(self, *exception: object) -> None:
        """Leave the stack from any depth: the block may have left modes of its own above this one."""
        above = []
        while self in function_modes():
            mode = pop_function_mode()
            if mode is self:
                break
            above.append(mode)
        for mode in reversed(above):
            push_function_mode(mode)


class Patch:
    """Replacements for attributes of classes, in force while any thread is inside `applied`."""

    def __init__(self, replacements: dict[tuple[type, str], object]) -> None:
        self._replacements = replacements
        self._originals: dict[tuple[type, str], object] = {}
        self._users = 0
        self._lock = threading.Lock()

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            if self._users == 0:
                self._originals = {key: vars(key[0]).get(key[1], _MISSING) for key in self._replacements}
                self._assign(self._replacements)
            self._users += change
            if self._users == 0:
                self._assign(self._originals)

    @staticmethod
    def _assign(values: dict[tuple[type, str], object]) -> None:
        for (owner, name), value in values.items():
            if value is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


def _call_as_one_function(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call the module with the observers off the stack, and show them the call as a whole."""
    modes = [] if torch.compiler.is_compiling() or module.training else function_modes()
    if not modes or not isinstance(modes[-1], Observer):
        return torch.nn.Module.__call__(module, *args, **kwargs)
    observer = pop_function_mode()
    try:
        return observer.__torch_function__(_call_as_one_function, (), (module, *args), kwargs)
    finally:
        push_function_mode(observer)


# In `eval()` these modules leave their fused kernels under any torch function mode, and give other results.
_FUSED_MODULES = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)
_KEEP_FUSED_KERNELS = Patch({(kind, "__call__"): _call_as_one_function for kind in _FUSED_MODULES})


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Show each call of a torch function in the block to `observer`."""
    with _KEEP_FUSED_KERNELS.applied(), observer:
        yield
