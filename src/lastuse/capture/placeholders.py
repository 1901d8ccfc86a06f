"""Find placeholders in objects that would outlive a capture.

A placeholder exists only during a capture: it is a stand-in, a symbolic number, or text that lacks a value.
"""

from __future__ import annotations

import contextvars
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lastuse.capture.reachable import cells_of
from lastuse.capture.stand_ins import StandIn, UnknownText
from lastuse.capture.symbols import SYMBOLIC
from lastuse.errors import CaptureError

_MOST_OBJECTS = 10_000
_LEAVES = (torch.Tensor, str, *SYMBOLIC)
_NOT_SEARCHED = (type, types.ModuleType, types.FrameType, types.CodeType)


def leaves_in(item: Any, is_old: Callable[[Any], bool]) -> Iterator[Any]:
    """The tensors, symbolic numbers and texts that an object leads to, but not through one that `is_old`."""
    pending, seen = [item], set[int]()
    while pending and len(seen) < _MOST_OBJECTS:
        item = pending.pop()
        cls = type(item)
        if issubclass(cls, _LEAVES):
            yield item
        elif id(item) not in seen and not issubclass(cls, _NOT_SEARCHED) and not is_old(item):
            seen.add(id(item))
            if cls is types.FunctionType:
                pending += [item.__defaults__, *(cell for _, cell in cells_of(item))]
            else:
                pending += gc.get_referents(item)


def is_module(item: Any) -> bool:
    """Whether it is an `nn.Module`, at which a search stops if it has no better idea of what is old."""
    return issubclass(type(item), torch.nn.Module)


def is_placeholder(leaf: Any) -> bool:
    """Whether it is a stand-in, a symbolic number, or text that lacks a tensor's value."""
    cls = type(leaf)
    return cls is StandIn or cls in SYMBOLIC or (issubclass(cls, str) and UnknownText.TEXT in leaf)


def holds_placeholder(item: Any, is_old: Callable[[Any], bool]) -> bool:
    """Whether an object leads to a placeholder, other than through an object that `is_old`."""
    return any(map(is_placeholder, leaves_in(item, is_old)))


def in_own_context(call: Callable[[], Any], is_old: Callable[[Any], bool]) -> Any:
    """Make a call, and refuse it if it leaves a placeholder in a context variable."""
    context = contextvars.copy_context()
    before = dict(context)
    result = context.run(call)
    changed = {key: value for key, value in context.items() if key not in before or before[key] is not value}
    for variable, value in changed.items():
        if holds_placeholder(value, is_old):
            raise CaptureError(
                f"the model leaves a tensor in the context variable {variable.name}, which a planned call "
                "would skip"
            )
    for variable, value in changed.items():
        variable.set(value)
    return result
