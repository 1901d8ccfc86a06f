"""`lastuse leaks`: run a script under the leak finder."""

from __future__ import annotations

import json
from contextlib import nullcontext
from typing import Annotated

import typer

from lastuse.cli.audit import AsJson, ScriptArguments, ScriptPath


def leaks(
    path: ScriptPath,
    arguments: ScriptArguments = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Report whatever is alive at the end, whether or not it grew.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a script and find tensors that never die."""
    from lastuse.diagnose.script import Script, output_to_stderr

    script = Script(path, arguments or [])

    from lastuse.diagnose.retained import block

    tool = block.leaks if strict else block.leaks_of_script
    with output_to_stderr() if as_json else nullcontext(), script.as_main(), tool() as report:
        script.run()
    print(json.dumps(report.to_dict()) if as_json else report)
    raise typer.Exit(int(bool(report.findings)))
