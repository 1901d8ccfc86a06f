"""Make a stand-in pass for a tensor, and a symbolic number for a number, however the model's code asks."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import lru_cache
from types import CodeType
from typing import Any

import sympy
import torch

from lastuse.capture.containers import Transparent
from lastuse.capture.ranges import SymbolicRange
from lastuse.capture.sources import is_models
from lastuse.capture.stand_ins import StandIn, UnknownText
from lastuse.support.patching import patched

_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_HELPERS = ("abc", "functools", "string", "json.encoder")  # they ask on behalf of their callers
_local = threading.local()


class _TypeOfType(Transparent, type):
    """The metaclass that makes `_Type` act as `type` does."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:
            return super().__call__(*args, **kwargs)
        found = type(*args, **kwargs)
        if found is StandIn:
            return args[0].plain_class
        if found is range and sys._getframe(1).f_globals.get("range") is SymbolicRange:
            return SymbolicRange
        return _Type if found is type else _NUMBERS.get(found, found)

    def __instancecheck__(cls, item: object) -> bool:
        return isinstance(item, type) if cls is _Type else super().__instancecheck__(item)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, type) if cls is _Type else super().__subclasscheck__(other)


class _Type(type, metaclass=_TypeOfType):
    """What the model's code finds under the name `type`."""


DISGUISED_BUILTINS: dict[str, Any] = {"type": _Type, "range": SymbolicRange}


class LookUp(Transparent):
    """A replacement for `getattr` or `hasattr` that tells `on_name` each name that is asked for."""

    def __init__(self, function: Callable[..., Any], on_name: Callable[[str], None]) -> None:
        self._function, self._on_name = function, on_name

    def __call__(self, /, *args: Any) -> Any:
        if len(args) > 1 and isinstance(args[1], str):
            self._on_name(args[1])
        caller = sys._getframe(1)  # what a stand-in answers depends on who asks
        code = _call_at(caller.f_code.co_filename, caller.f_lineno)
        return eval(code, caller.f_globals, {"__function": self._function, "__args": args})


@lru_cache(maxsize=1 << 10)
def _call_at(file: str, line: int) -> CodeType:
    return compile("__function(*__args)", file, "eval").replace(co_firstlineno=line)


@contextmanager
def numbers_as_numbers() -> Iterator[None]:
    """Make symbolic numbers act as plain ones towards the model's code, inside the block.

    A comparison gives a `bool`. What no symbol can do, such as give its text, fixes its value.
    """
    methods: list[tuple[type, str, Callable[..., Any]]] = []
    for cls in _NUMBERS:
        methods += [(cls, "__getattribute__", _look_up), (cls, "__hash__", _hashing(cls.__hash__))]
        methods += [(cls, name, _writing(getattr(cls, name), name)) for name in ("__repr__", "__format__")]
    for cls in (torch.SymInt, torch.SymFloat):
        methods += [(cls, name, _comparing(getattr(cls, name))) for name in _COMPARISONS]
    for name in ("__mul__", "__rmul__"):
        methods.append((torch.SymFloat, name, _multiplying(getattr(torch.SymFloat, name))))
    with ExitStack() as stack:
        for method in methods:
            stack.enter_context(patched(*method))
        stack.callback(setattr, _local, "is_capturing", getattr(_local, "is_capturing", False))
        _local.is_capturing = True
        yield


def _look_up(number: Any, name: str) -> Any:
    if name == "__class__" and _is_asked_by_model():
        return _NUMBERS[type(number)]
    try:
        return object.__getattribute__(number, name)
    except AttributeError:
        if hasattr(_NUMBERS[type(number)], name) and _is_asked_by_model():
            return getattr(_plain(number), name)
        raise


def _hashing(original: Any) -> Callable[[Any], int]:
    """A number that the model has made a key must stay one when capture copies or restores its container."""

    def hashed(number: Any) -> int:
        if "_hash" not in vars(number) and _is_asked_by_model():
            vars(number)["_hash"] = hash(_plain(number))
        found: int = vars(number)["_hash"] if "_hash" in vars(number) else original(number)
        return found

    return hashed


def _writing(original: Any, name: str) -> Callable[..., str]:
    def write(number: Any, *args: Any) -> Any:
        if not _is_asked_by_model():
            return original(number, *args)
        return UnknownText() if number.node.hint is None else getattr(_plain(number), name)(*args)

    return write


def _comparing(original: Any) -> Callable[[Any, Any], Any]:
    def compare(number: Any, other: Any) -> Any:
        result = original(number, other)
        is_known = type(result) is torch.SymBool and result.node.hint is not None
        return bool(result) if is_known and _is_asked_by_model() else result

    return compare


def _multiplying(original: Any) -> Callable[[Any, Any], Any]:
    """Torch would multiply the constants first, which rounds differently."""

    def multiply(number: Any, other: Any) -> Any:
        if number.node.hint is not None and _is_asked_by_model():
            constants = number.node.expr.atoms(sympy.Float)
            if any(Fraction(float(item)).denominator > 1 << 10 for item in constants):
                return float(number) * other
        return original(number, other)

    return multiply


def _plain(number: Any) -> Any:
    return _NUMBERS[type(number)](number)


def _is_asked_by_model() -> bool:
    """Whether the caller's caller is the model's code, in the thread that captures."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in _HELPERS:
        frame = frame.f_back
    return getattr(_local, "is_capturing", False) and is_models(frame)
