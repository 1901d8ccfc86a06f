"""One model run in several ways, to be compared: eagerly, by lastuse, and by its peers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import lastuse
from lastuse.capture.trees import Flattened
from lastuse.training.losses import default_loss, scalar_of


@dataclass
class Side:
    """One way to run the model in a comparison.

    `call` returns the tensors to compare. `planned` is the compiled model or step, if it is lastuse's.
    """

    call: Callable[[], list[torch.Tensor]]
    release: Callable[[], Any] = lambda: None
    planned: Any = None


def inference(function: Any, args: tuple[Any, ...]) -> Side:
    """The side that calls `function` without gradients."""

    def call() -> list[torch.Tensor]:
        torch.manual_seed(0)
        with torch.no_grad():
            return Flattened(function(*args)).leaves

    return Side(call)


def training(model: torch.nn.Module, args: tuple[Any, ...], step: Callable[..., Any]) -> Side:
    """The side that makes a training step, starting with no gradients."""

    def call() -> list[torch.Tensor]:
        model.zero_grad()
        torch.manual_seed(0)
        loss = scalar_of(step(*args), needs_gradient=False).detach()
        return [loss, *(item.grad for item in model.parameters() if item.grad is not None)]

    return Side(call, model.zero_grad)


def eager(model: Any, args: tuple[Any, ...], train: bool, function: Any = None) -> Side:
    """The side that runs eager PyTorch, with `function` in the model's place if one is given."""
    function = model if function is None else function

    def step(*args: Any) -> torch.Tensor:
        loss = scalar_of(default_loss(function, *args))
        loss.backward()
        return loss

    return training(model, args, step) if train else inference(function, args)


def inductor(model: Any, args: tuple[Any, ...], train: bool) -> Side:
    """The side that runs the model under `torch.compile`."""
    return eager(model, args, train, torch.compile(model, dynamic=False))


def checkpointing(model: Any, args: tuple[Any, ...], train: bool) -> Side:
    """The side that trains a copy of the model with Hugging Face's gradient checkpointing."""
    twin = copy.deepcopy(model)
    inner: Any = next(item for item in twin.modules() if hasattr(item, "gradient_checkpointing_enable"))
    inner.gradient_checkpointing_enable({"use_reentrant": False})
    return eager(twin, args, train)


PEERS = {"inductor": inductor, "checkpointing": checkpointing}


def planned(model: Any, args: tuple[Any, ...], train: bool, **options: Any) -> Side:
    """The side that runs the model under lastuse."""
    fast = (lastuse.train_step if train else lastuse.compile)(model, args, **options)
    side = training(model, args, fast) if train else inference(fast, args)
    return Side(side.call, lambda: (side.release(), fast.release()), fast)


def error(found: list[torch.Tensor], expected: list[torch.Tensor], train: bool) -> float:
    """The difference of two results, relative to the largest magnitude or gradient norm."""
    if [item.shape for item in found] != [item.shape for item in expected]:
        return float("inf")
    if train:
        largest = max(float(item.norm()) for item in expected[1:]) or 1.0
        gaps = (
            float((one - other).norm()) / largest for one, other in zip(found[1:], expected[1:], strict=True)
        )
        return max(error(found[:1], expected[:1], False), *gaps)
    pairs = [(one, other) for one, other in zip(found, expected, strict=True) if not torch.equal(one, other)]
    shares = (
        torch.dist(one.double(), other.double(), torch.inf) / other.double().abs().max()
        for one, other in pairs
    )
    return max((float(share.nan_to_num(torch.inf)) for share in shares), default=0.0)
