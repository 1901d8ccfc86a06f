"""`lastuse audit`: run a script under the audit of unread tensors."""

from __future__ import annotations

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

# Options that the command does not know go to the script.
PASS_THROUGH = {"ignore_unknown_options": True}

ScriptPath = Annotated[Path, typer.Argument(metavar="SCRIPT", help="The Python script to run.")]
ScriptArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="ARGS", help="Its arguments; put -- before any that this command also takes."),
]
AsJson = Annotated[
    bool,
    typer.Option("--json", help="Print one JSON object, and send the script's output to standard error."),
]


def audit(
    path: ScriptPath,
    arguments: ScriptArguments = None,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Fail as audit(strict=True) does: only on what your code can fix."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a script and find tensors that it keeps but never reads."""
    from lastuse.diagnose.script import Script, output_to_stderr
    from lastuse.diagnose.unread.allow import from_project
    from lastuse.diagnose.unread.evidence import Evidence
    from lastuse.diagnose.unread.report import AuditReport

    script = Script(path, arguments or [])
    report = AuditReport(from_project(path.resolve().parent) or from_project(Path.cwd()))

    from lastuse.diagnose.unread.block import gathering

    evidence = Evidence()
    with output_to_stderr() if as_json else nullcontext(), script.as_main(), gathering(evidence):
        script.run()
    report.conclude(evidence)
    print(json.dumps(report.to_dict()) if as_json else report)
    wasteful = any(finding.bytes for finding in report.findings)
    raise typer.Exit(int(bool(report.failures) or (wasteful and not strict)))
