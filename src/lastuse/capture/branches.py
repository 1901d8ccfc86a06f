"""Read from Python's bytecode whether a branch is only a check: one of its arms can do nothing but raise."""

from __future__ import annotations

import dis
from bisect import bisect_right
from functools import lru_cache
from types import CodeType

from lastuse.capture.sources import is_caught

# What may stand between the instruction that asks for a truth value and the jump that depends on it.
_ASKING = frozenset({"PRECALL", "CALL", "CALL_KW", "TO_BOOL", "COMPARE_OP", "EXTENDED_ARG"})
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})


@lru_cache(maxsize=1 << 10)
def truth_that_goes_on(code: CodeType, offset: int) -> bool | None:
    """Find the one outcome of the test at `offset` that need not raise, or None if it is no check."""
    steps = list(dis.get_instructions(code))
    offsets = [step.offset for step in steps]
    at = bisect_right(offsets, offset) - 1
    while steps[at].opname in _ASKING:
        at += 1
    jump = steps[at]
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("_IF_TRUE", "_IF_FALSE")):
        return None
    raises_if_jumping = _only_raises(code, steps, offsets.index(jump.argval))
    if raises_if_jumping == _only_raises(code, steps, at + 1):
        return None
    return jump.opname.endswith("_IF_TRUE") != raises_if_jumping


def _only_raises(code: CodeType, steps: list[dis.Instruction], start: int) -> bool:
    """Whether every path from there ends in a `raise` that the same function does not catch."""
    positions = {step.offset: at for at, step in enumerate(steps)}
    pending, seen, raises = [start], set[int](), False
    while pending:
        if (at := pending.pop()) in seen:
            continue
        seen.add(at)
        step = steps[at]
        if step.opname.startswith(("RETURN_", "YIELD_")):
            return False
        if step.opname in ("RAISE_VARARGS", "RERAISE"):
            if is_caught(code, step.offset):
                return False
            raises = True
            continue
        if step.opcode in _JUMPS:
            pending.append(positions[step.argval])
        if not step.opname.startswith("JUMP") or "_IF_" in step.opname:
            pending.append(at + 1)
    return raises
