"""Seeing each call of a torch function, while leaving the program as it was.

A torch function mode sits above autograd, so it sees results with their graphs, and it leaves the
choice of kernels alone. Saved-tensor hooks would switch off autograd's check for in-place changes,
and a dispatch mode would switch off `torch.compile`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
from lastuse.support.patching import patched


class Observer(TorchFunctionMode):
    """A torch function mode that passes each real call on this thread to `observe`, which must make it."""

    paused = False

    def observe(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make one call of a torch function, and return its result."""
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


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Show each call of a torch function in the block to `observer`."""
    with ExitStack() as patches:
        for kind in _FUSED_MODULES:
            patches.enter_context(patched(kind, "__call__", _call_as_one_function))
        with observer:
            yield
