"""Find the user's line behind each captured operation, and behind each failure."""

from __future__ import annotations

import dis
import sys
import traceback
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from lastuse.internals import (
    MODULE_CALL_CODE,
    next_sequence_number,
    running_autograd_node,
    sequence_number_of,
)
from lastuse.ir.nodes import Source
from lastuse.support.user_code import Origin, calling_line, origin_of

_GENERATED = ("<eval_with_key>", "<frozen", "<string>")  # code that has no line to show


def is_models(frame: FrameType) -> bool:
    """Whether the frame runs the user's code or a library's, and not torch's or Python's own."""
    return origin_of(frame) is not Origin.MACHINERY and not frame.f_code.co_filename.startswith(_GENERATED)


class Sources:
    """The finder of the `Source` of whatever runs inside the frame `outermost`."""

    def __init__(self, outermost: FrameType, module_paths: Mapping[int, str]) -> None:
        self._boundary, self._module_paths = id(outermost), module_paths
        self._is_models: dict[CodeType, bool] = {}
        self._forward: dict[int, Source] = {}  # by the sequence number of autograd's node
        self._sources: dict[tuple[str, int, str], Source] = {}
        self._caller = _innermost(outermost)

    def current(self) -> Source:
        """The line and the submodule that are running. Backward takes those of its forward."""
        running = running_autograd_node()
        if running is not None:
            return self._forward.get(sequence_number_of(running)) or self._locate()
        source = self._locate()
        self._forward.setdefault(next_sequence_number() - 1, source)
        return source

    def is_inside_try(self) -> bool:
        """Whether the innermost line of the model is the user's, and is in a `try` with an `except`."""
        frame = sys._getframe(1)
        while frame.f_back and id(frame) != self._boundary and not is_models(frame):
            frame = frame.f_back
        return origin_of(frame) is Origin.USER and is_caught(frame.f_code, frame.f_lasti)

    def would_catch(self) -> bool:
        """Whether any running line of the user's model is in a `try` with an `except`.

        An iterator's error counts too, since it ends the loop over that iterator.
        """
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and id(frame) != self._boundary:
            if frame.f_code.co_name == "__next__":
                return True
            if origin_of(frame) is Origin.USER and is_caught(frame.f_code, frame.f_lasti):
                return True
            frame = frame.f_back
        return False

    def _locate(self) -> Source:
        frame: FrameType | None = sys._getframe(1)
        place, module = None, None if self._module_paths else ""
        while frame is not None and id(frame) != self._boundary and (place is None or module is None):
            code = frame.f_code
            if code not in self._is_models:
                self._is_models[code] = is_models(frame)
            if place is None and self._is_models[code]:
                place = code.co_filename, frame.f_lineno
            elif module is None and code is MODULE_CALL_CODE:
                module = self._module_paths.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        key = *(place or (self._caller.file, self._caller.line)), module or ""
        return self._sources.get(key) or self._sources.setdefault(key, Source(*key))


def is_caught(code: CodeType, offset: int) -> bool:
    """Whether an `except` covers the instruction. A `finally` or a `with` only raises the error again."""
    bytecode: Any = dis.Bytecode(code)
    while entry := next(
        (item for item in bytecode.exception_entries if item.start <= offset < item.end), None
    ):
        if entry.target <= offset:
            break
        steps = [step for step in bytecode if step.offset >= entry.target]
        names = [step.opname for step in steps[:8]]
        if names[:2] == ["PUSH_EXC_INFO", "POP_TOP"] or "CHECK_EXC_MATCH" in names:
            return True
        offset = next((step.offset for step in steps if step.opname == "RERAISE"), len(code.co_code))
    return False


def _innermost(frame: FrameType | None) -> Source:
    while frame is not None and not is_models(frame):
        frame = frame.f_back
    return Source() if frame is None else Source(frame.f_code.co_filename, frame.f_lineno)


class Line(NamedTuple):
    """The line at which a capture failed."""

    place: str  # `file:line`
    shown: str  # the same with its text, and with the user's line that called it


def failing_line(error: BaseException) -> Line:
    """The innermost line of the model's own code that an error passed through, or else the user's call."""
    return _described(traceback.walk_tb(error.__traceback__))


def running_line() -> Line:
    """The innermost line of the model's own code that is running."""
    return _described(reversed(list(traceback.walk_stack(sys._getframe(1)))))


def _described(stack: Iterable[tuple[FrameType, int]]) -> Line:
    frames = [(frame, line) for frame, line in stack if is_models(frame)]
    if not frames:
        return Line(calling_line(), calling_line())
    own = [(frame, line) for frame, line in frames if origin_of(frame) is Origin.USER]
    places = traceback.StackSummary.extract(iter([*frames[-1:], *own[-1:]]))
    shown = dict.fromkeys(f"{item.filename}:{item.lineno}: {item.line}" for item in places)
    return Line(f"{places[0].filename}:{places[0].lineno}", "\n  called from ".join(shown))
