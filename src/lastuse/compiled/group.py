"""The settings and the state that all stand-ins of one model share."""

from __future__ import annotations

import threading
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lastuse.capture.capture import is_capturing
from lastuse.compiled.parts import EagerParts
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.dropped import Trainable
from lastuse.jit.executable import StatsRecorder
from lastuse.jit.settings import Settings
from lastuse.jit.shared_budget import SharedBudget
from lastuse.plan.plan import Plan
from lastuse.support.user_code import warn


class Group:
    """What the stand-ins of one model share. They serve all threads once `applied`, and else the `users`."""

    def __init__(self, settings: Settings, applied: bool = False) -> None:
        self.settings, self.applied = settings, applied
        self.users: Counter[int] = Counter()
        self.recorder = StatsRecorder()
        self.parts = EagerParts(settings)
        self.last: Dispatcher | SharedBudget | None = None
        self.kept: dict[str, Any] = {}
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (self.settings, self.applied)

    @property
    def plan(self) -> Plan | None:
        """The plan of the last call, with what ran as Python in a call from which that went on."""
        plan = self.last.plan if self.last else None
        if plan is None or not self.parts.of_earlier_calls:
            return plan
        parts = tuple(dict.fromkeys((*self.parts.of_earlier_calls, *plan.eager_parts)))
        return replace(plan, context=replace(plan.context, eager_parts=parts))

    @property
    def is_active(self) -> bool:
        """Whether the stand-ins plan this thread's calls."""
        return (self.applied or threading.get_ident() in self.users) and not self.parts.is_unplanned

    def warn_once(self, topic: str, message: str) -> None:
        """Give a warning, unless there has been one on this topic."""
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def autograd(self, model: nn.Module) -> AbstractContextManager[Any]:
        """Give the context for the model's own Python, which has autograd only with `train`."""
        if self.settings.train:
            return nullcontext()
        if torch.is_grad_enabled() and not is_capturing():
            Trainable(model.named_parameters()).drop()
        return torch.no_grad()
