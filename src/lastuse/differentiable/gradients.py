"""Where a planned backward puts the gradients that it makes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lastuse.internals import gradient_hooks, has_gradient_hooks, will_execute
from lastuse.memory.gradients import zeros_for


class Totals:
    """The host of one backward's gradients. `nodes` are autograd's next, by the inputs' positions.

    Where autograd would only add a gradient to `.grad`, the program does so itself, and so holds no second
    copy under accumulation. Autograd still runs that node, with the hooks by which DDP learns of it.
    """

    def __init__(self, inputs: Sequence[Any], nodes: Mapping[int, Node]) -> None:
        self._inputs, self._nodes = inputs, nodes
        self._for_autograd: dict[int, Tensor] = {}

    def gradient(self, position: int, stored: bool = False) -> Tensor:
        """The tensor to which the program adds an input's gradient: its `.grad`, or one for autograd."""
        tensor = self._inputs[position]
        if not _only_accumulates(tensor, self._nodes[position]):
            return self._for_autograd.setdefault(position, zeros_for(tensor, stored))
        if tensor.grad is None:
            tensor.grad = zeros_for(tensor, stored)
        total: Tensor = tensor.grad
        return total

    def pass_on(self, position: int, gradient: Tensor) -> None:
        """Leave a finished gradient to autograd, which keeps that very tensor if there is no `.grad` yet."""
        self._for_autograd[position] = gradient

    def take(self, position: int) -> Tensor | None:
        """Give up the gradient that autograd is to pass on to an input, if there is one."""
        gradient = self._for_autograd.pop(position, None)
        if gradient is None:
            skip_without_gradient(gradient_hooks(self._inputs[position]))
        return gradient


@dataclass(frozen=True)
class NewTotals:
    """The host of a backward that runs before autograd asks for it, and so must touch no `.grad`."""

    inputs: Sequence[Any]

    def gradient(self, position: int) -> Tensor:
        """Make a new total for an input's gradient."""
        return torch.zeros_like(self.inputs[position])


@dataclass(frozen=True)
class _IfAny:
    """A hook that is not called without a gradient.

    Eager never reaches a parameter that only an unused result depends on. A planned call is one node, so
    autograd does, with None.
    """

    hook: Callable[[Tensor], Tensor | None]

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self.hook(gradient)


def skip_without_gradient(hooks: dict[int, Callable[..., Any]]) -> None:
    """From now on, a tensor's hooks are called only if it gets a gradient."""
    hooks.update({key: _IfAny(hook) for key, hook in hooks.items() if not isinstance(hook, _IfAny)})


def unwrapped_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    """The user's own hook, if `skip_without_gradient` has wrapped it."""
    return hook.hook if isinstance(hook, _IfAny) else hook


def _only_accumulates(tensor: Tensor, node: Node) -> bool:
    if not tensor.is_leaf or has_gradient_hooks(tensor):
        return False
    if not tensor.requires_grad or tensor.grad_dtype != tensor.dtype:
        return False
    if tensor.grad is not None and (type(tensor.grad) is not Tensor or tensor.grad.layout != torch.strided):
        return False
    try:
        return will_execute(node)
    except RuntimeError:  # `torch.autograd.grad` asks for this very gradient
        return False
