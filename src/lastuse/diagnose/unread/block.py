"""`lastuse.audit`: the block inside which the audit watches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lastuse.diagnose.observer import observing
from lastuse.diagnose.unread.allow import Allow, from_argument, from_project
from lastuse.diagnose.unread.evidence import Evidence
from lastuse.diagnose.unread.functions import around_functions
from lastuse.diagnose.unread.recorder import NodeRecorder
from lastuse.diagnose.unread.report import AuditReport
from lastuse.errors import UnusedInputError


@contextmanager
def audit(allow: Allow = (), strict: bool = False) -> Iterator[AuditReport]:
    """Find tensors that the block's operators keep alive but never read.

    `allow` maps glob patterns over the findings' names to reasons, or lists the patterns alone. It
    adds to `[tool.lastuse]` in the nearest pyproject.toml. With `strict`, a finding in code that
    is not PyTorch's own raises `UnusedInputError` when the block ends.
    """
    own = from_argument(allow)
    report = AuditReport([*own, *from_project(Path.cwd())])
    outer = NodeRecorder.innermost()
    evidence = Evidence()
    try:
        with gathering(evidence):
            yield report
    finally:
        report.conclude(evidence)
        if outer is not None:
            outer.ledger.evidence.merge(evidence, skip=lambda name: any(each.covers(name) for each in own))
    if strict and report.failures:
        raise UnusedInputError(str(report))


@contextmanager
def gathering(evidence: Evidence) -> Iterator[None]:
    """Add what the block does to `evidence`. An audit further out waits meanwhile."""
    outer, recorder = NodeRecorder.innermost(), NodeRecorder()
    if outer is not None:
        outer.paused = True
    try:
        with around_functions(), observing(recorder):
            yield
    finally:
        if outer is not None:
            outer.paused = False
        recorder.close()
        evidence.merge(recorder.ledger.evidence)
