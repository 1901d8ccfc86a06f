"""Plan each outermost module that a script calls, as `lastuse exec` does."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from lastuse.compiled.copies import hide_from_pickles
from lastuse.internals import is_observed
from lastuse.support.patching import patch_for_good

_seen: WeakSet[nn.Module] = WeakSet()  # those that have been planned, or that never will be
_called_once: WeakSet[nn.Module] = WeakSet()


class _Calls(threading.local):
    """Whether a thread is inside a module's call."""

    is_inside_module = False


def plan_called_modules() -> None:
    """Plan each outermost module that this process calls from now on.

    A forked child, such as a data loader's worker, plans no new ones.
    """
    call, calls, process = nn.Module.__call__, _Calls(), os.getpid()

    @functools.wraps(call)
    def planning_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or calls.is_inside_module:
            return call(module, *args, **kwargs)
        if (
            isinstance(module, Hashable)
            and module not in _seen
            and os.getpid() == process
            and not is_observed()
        ):
            _plan(module)
        calls.is_inside_module = True
        try:
            return call(module, *args, **kwargs)
        finally:
            calls.is_inside_module = False

    patch_for_good(nn.Module, "__call__", planning_call)
    hide_from_pickles()


def _is_hashable(module: nn.Module) -> bool:
    """Torch can call a module with a part that is not, such as a dataclass, but cannot list its weights."""
    try:
        list(module.modules())
    except TypeError:
        return False
    return True


def _plan(module: nn.Module) -> None:
    """A module without tensors waits for its second call: many are made for one, as `nn.Softmax(1)(x)` is."""
    from lastuse.capture.capture import LOCK, is_capturing
    from lastuse.compiled.forwards import PlannedForward
    from lastuse.compiled.models import has_python_forward, is_exported
    from lastuse.compiled.module import Compiled
    from lastuse.differentiable.rerun import is_rerunning
    from lastuse.jit.settings import Settings

    if is_capturing() or is_rerunning() or not _is_hashable(module):
        return
    if not [*module.parameters(), *module.buffers()] and module not in _called_once:
        _called_once.add(module)
        return
    with LOCK:
        is_new = module not in _seen
        _seen.update(module.modules())
    forwards = (vars(item).get("forward") for item in module.modules())
    is_users = any(
        isinstance(item, Compiled)
        or (isinstance(forward, PlannedForward) and not forward.group.settings.unasked)
        for item, forward in zip(module.modules(), forwards, strict=True)
    )
    if is_new and has_python_forward(module) and not (is_users or is_exported(module)):
        Compiled(module, Settings(train=True, unasked=True), in_place=True)._lastuse_forwards.apply()
