"""The audit's report: the findings less those allowed, and which of them fail a strict audit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lastuse.diagnose.report import Finding, Report, counted
from lastuse.diagnose.unread.allow import AllowEntry
from lastuse.diagnose.unread.evidence import Evidence


class AuditReport(Report):
    """The report of `lastuse.audit`.

    `allowed` holds the findings that the allow list covers, `stale` the patterns that covered none.
    """

    tool = "audit"

    def __init__(self, allowances: Sequence[AllowEntry]) -> None:
        super().__init__()
        self.allowed: list[Finding] = []
        self.stale: list[str] = []
        self._allowances = allowances

    @property
    def failures(self) -> list[Finding]:
        """The findings for which a strict audit raises. A graph with no backward may yet get one."""
        return [finding for finding in self.findings if finding.fixable and finding.kind != "no_backward"]

    def conclude(self, evidence: Evidence) -> None:
        """Fill in the report from the evidence and the allow list."""
        found = list(evidence.findings())
        self.allowed = [finding for finding in found if self._allowance(finding)]
        self.set_findings(finding for finding in found if not self._allowance(finding))
        self.stale = [
            allowance.pattern
            for allowance in self._allowances
            if not any(allowance.covers(finding.name) for finding in self.allowed)
        ]
        self.notes = [
            f"could not see {what} ({counted(count, 'time')})."
            for what, count in sorted(evidence.unseen.items())
        ]

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, for JSON."""
        allowed = [asdict(finding) for finding in self.allowed]
        return {**super().to_dict(), "allowed": allowed, "stale": self.stale}

    def _allowance(self, finding: Finding) -> AllowEntry | None:
        """A false declaration makes planned runs wrong, so nothing excuses it."""
        if finding.kind == "false_declaration":
            return None
        return next((allowance for allowance in self._allowances if allowance.covers(finding.name)), None)

    def _remarks(self) -> list[str]:
        remarks = []
        for allowance in self._allowances:
            if allowance.pattern in self.stale:
                remarks.append(
                    f"The allow entry {allowance.pattern!r} ({allowance.origin}) is stale: it matched no "
                    "finding in this run."
                )
            else:
                remarks.append(f"Allowed: {allowance.pattern!r}. {allowance.reason}")
        return remarks + super()._remarks()
