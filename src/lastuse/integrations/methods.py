"""Capture a method of an object that holds much else, such as a trainer with its data sets and counters."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from lastuse.capture.containers import Names, Reading


def reading(call: Callable[..., Any], owner: Any, method: str, fixed: Collection[str] = ()) -> Reading:
    """Wrap `call`, which runs `owner.method`, so that a change in what that may read makes a new capture.

    Those are the attributes that its code names, or the code of the methods that it names, in any of the
    owner's classes. The `fixed` ones are left out.
    """
    names, pending = {method}, [method]
    functions: list[Any] = []
    while pending:
        for function in definitions(type(owner), pending.pop()):
            functions.append(function)
            new = set(named_in(function.__code__)) - names
            names |= new
            pending += sorted(new)
    return Reading(call, (Names(vars(owner), names - {method, *fixed}), *functions))


def definitions(cls: type, name: str) -> Iterator[Any]:
    """The functions behind a method or a property, from the most derived class to the least."""
    for base in cls.__mro__:
        found = vars(base).get(name)
        found = found.fget if isinstance(found, property) else found
        if callable(found) and inspect.isfunction(found := inspect.unwrap(found)):
            yield found


def named_in(code: CodeType) -> Iterator[str]:
    """Collect the attributes that code may read.

    Text counts too, since it may be given to `getattr`. An attribute of an attribute does not.
    """
    for before, instruction in pairwise(dis.get_instructions(code)):
        if instruction.opcode in dis.hasname and before.opname != "LOAD_ATTR":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from named_in(constant)
        elif isinstance(constant, str):
            yield constant
