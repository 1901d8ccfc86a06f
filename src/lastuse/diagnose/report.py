"""Findings and reports, which the audit and the leak finder both hand to the user."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from lastuse.support.units import format_bytes


@dataclass(frozen=True)
class Finding:
    """One waste of memory: `source` is the `file:line` that made the tensor, `count` how often."""

    kind: str
    name: str
    bytes: int
    source: str
    count: int
    detail: str
    fix: str
    fixable: bool = True

    def __str__(self) -> str:
        times = "once" if self.count == 1 else f"{self.count} times"
        lines = [f"{format_bytes(self.bytes)}  {self.kind}  {self.name}", f"  at {self.source}, {times}"]
        return "\n".join([*lines, _paragraph(self.detail, "  "), _paragraph(f"Fix: {self.fix}", "  ")])


class Report:
    """The findings of one block. Filled in when its block ends. `notes` says what the tool could not see."""

    tool = ""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.notes: list[str] = []

    def set_findings(self, findings: Iterable[Finding]) -> None:
        """Keep the findings, the largest first."""
        self.findings = sorted(findings, key=lambda finding: (-finding.bytes, finding.name, finding.source))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, for JSON."""
        return {"findings": [asdict(finding) for finding in self.findings], "notes": self.notes}

    def __str__(self) -> str:
        parts = [self._headline(), *map(str, self.findings)]
        parts += [_paragraph(remark, "") for remark in self._remarks()]
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return f"<{self._headline()}>"

    def _headline(self) -> str:
        return f"lastuse {self.tool}: {counted(len(self.findings), 'finding')}"

    def _remarks(self) -> list[str]:
        return [f"Note: {note}" for note in self.notes]


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, such as "no findings" or "1 finding"."""
    return f"{count or 'no'} {noun}{'' if count == 1 else 's'}"


def _paragraph(text: str, indent: str) -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
