"""The tensors without data on which a model runs while it is captured."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from lastuse.capture.sources import is_models
from lastuse.errors import CaptureError
from lastuse.internals import IS_PARAMETER, NO_TORCH_FUNCTION, FakeTensor, TensorBase, fake_like, no_dispatch
from lastuse.ir.nodes import Op, Var
from lastuse.ir.types import UNIT, TensorType
from lastuse.memory.tensor import StoredTensor

DEVICE = torch.ops.prim.device.default
ABSENT = Var("absent", UNIT)  # a result that is never made, and is passed on as None
LEFT_BEHIND = "a tensor without data, which an earlier capture or tracing left in a cache, is used"


@cache
def dispatches_itself(cls: type) -> bool:
    """Whether a tensor subclass turns its operators into others, which are then what is recorded."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not issubclass(  # type: ignore[attr-defined]
        cls, FakeTensor | StoredTensor
    )


@dataclass(frozen=True, eq=False)
class Form:
    """All of a tensor but its data. Equal forms are one object."""

    template: FakeTensor
    type: TensorType


class UnknownText(str):
    """The text of a value that depends on data. It may be printed or logged, and no more."""

    TEXT = "<a value that lastuse's capture does not know>"

    def __new__(cls) -> UnknownText:
        return super().__new__(cls, cls.TEXT)

    def __str__(self) -> str:
        return self

    def __eq__(self, other: object) -> bool:
        _refuse_text()
        return self is other

    def __ne__(self, other: object) -> bool:
        _refuse_text()
        return self is not other

    def __hash__(self) -> int:
        _refuse_text()
        return id(self)


def _refuse_text() -> None:
    if is_models(sys._getframe(2)):
        raise CaptureError("Python code needs the value of a tensor, for its text")


class Lifetimes:
    """When Python and autograd let go of each variable, counted in the operations recorded by then.

    Eager frees a tensor when its last name goes out of scope, which is often long after its last use.
    """

    def __init__(self, ops: list[Op]) -> None:
        self._ops = ops
        self._holders: Counter[Var] = Counter()
        self._released: dict[Var, int] = {}

    def hold(self, var: Var) -> None:
        """Count one more stand-in for the variable."""
        self._holders[var] += 1

    def release(self, var: Var) -> None:
        """Note that a stand-in for the variable has died."""
        self._holders[var] -= 1
        self._released[var] = len(self._ops)

    def held(self) -> dict[Var, int]:
        """For each variable, the number of operations after which eager would free it."""
        return {var: len(self._ops) if count else self._released[var] for var, count in self._holders.items()}


class StandIn(FakeTensor):
    """A tensor that stands for `variable`, which is a view of `root` or is `root` itself.

    It is a fake tensor because libraries ask for that before they look at a tensor's values.
    """

    __torch_function__ = NO_TORCH_FUNCTION
    form: Form
    variable: Var
    root: Var
    lifetimes: Lifetimes
    is_input = False
    has_become = False
    dispatch_keys = None  # a fake tensor's `layout` may read it
    number = 0  # tells it from the others in the log of a capture
    original: torch.Tensor | None = None  # the model's own tensor for which it stands
    missed: set[str] | None = None  # of an argument, the attributes that the model has looked for in vain

    @staticmethod
    def of(form: Form, var: Var, root: Var, lifetimes: Lifetimes) -> StandIn:
        """Make a stand-in of this form."""
        made = fake_like(StandIn, form.template)
        made.__dict__.update(form=form, variable=var, root=root, lifetimes=lifetimes)
        lifetimes.hold(var)
        return made

    def become(self, other: StandIn) -> None:
        """Stand for what `other` does from now on. To autograd it stays the tensor that it was."""
        with no_dispatch():
            TensorBase.data.__set__(self, other)
        self.lifetimes.hold(other.variable)
        self.lifetimes.release(self.variable)
        self.form, self.variable, self.root = other.form, other.variable, other.root
        self.has_become = True

    @property
    def plain_class(self) -> type:
        """The class of the tensor for which it stands."""
        if self.original is not None:
            return type(self.original)
        return torch.nn.Parameter if vars(self).get(IS_PARAMETER) else torch.Tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        frame = sys._getframe(1)
        return self.plain_class if "__class__" in frame.f_code.co_names and is_models(frame) else StandIn

    def __getattr__(self, name: str) -> Any:
        if (self.original is not None or self.missed is not None) and is_models(sys._getframe(1)):
            if self.missed is None:
                return getattr(self.original, name)
            self.missed.add(name)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return UnknownText()

    def __format__(self, spec: str) -> str:
        return UnknownText()

    def given_attribute(self) -> str | None:
        """The name of an attribute that the model has set on it, or None."""
        own = (*StandIn.__annotations__, "is_input", "has_become", "number", "fake_device", "fake_mode")
        return next((name for name in vars(self) if name not in own and not name.startswith("_")), None)

    def __del__(self) -> None:
        self.lifetimes.release(self.variable)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is DEVICE:
            return args[0].fake_device
        if any(map(dispatches_itself, types)):
            return NotImplemented
        raise CaptureError(LEFT_BEHIND)
