"""Lines of generated Python, and a compiler of them that accepts any depth of indentation."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from types import CodeType
from typing import Any

from lastuse.ir.nodes import Op

_MAX_INDENT = 90  # Python reads at most 100 levels from text


@dataclass(slots=True)
class SourceLine:
    """A line of generated Python, with the operation that it came from."""

    indent: int
    text: str
    op: Op | None


def compile_lines(lines: list[SourceLine]) -> CodeType:
    """Compile generated Python, so that line `n` of the code is `lines[n - 1]`."""
    code: CodeType = compile(_readable(lines), "<lastuse program>", "exec")
    return code


def _readable(lines: list[SourceLine], skipped: int = 0) -> Any:
    """Source text if Python can read it. Otherwise a tree, into which deep suites are grafted one by one."""
    base = lines[0].indent
    texts = [" " * (line.indent - base) + line.text for line in lines]
    suites: dict[int, list[SourceLine]] = {}
    start = None
    for position, line in enumerate(lines):
        start = None if line.indent - base < _MAX_INDENT else position if start is None else start
        if start is not None:
            suites.setdefault(skipped + start + 1, []).append(line)
            texts[position] = " " * _MAX_INDENT + "pass"
    text = "\n" * skipped + "\n".join(texts)
    if not suites and not skipped:
        return text
    tree = ast.parse(text)
    for body in [getattr(node, part, None) for node in ast.walk(tree) for part in ("body", "orelse")]:
        if isinstance(body, list) and body and body[0].lineno in suites:
            body[:] = _readable(suites[body[0].lineno], body[0].lineno - 1).body
    return tree
