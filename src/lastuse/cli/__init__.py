"""The `lastuse` command. Each command is a thin function that imports what it needs when it runs."""

from __future__ import annotations

import sys

import typer

from lastuse.cli import audit, execute, leaks
from lastuse.cli.bench import bench
from lastuse.cli.build import build
from lastuse.cli.chat import chat
from lastuse.cli.demo import demo
from lastuse.cli.estimate import EstimateCommand, estimate
from lastuse.cli.pack import pack
from lastuse.cli.plan import plan
from lastuse.cli.run import run
from lastuse.errors import BudgetError, Error, PlacementError

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(chat)
app.command("exec", context_settings=execute.UP_TO_THE_SCRIPT)(execute.execute)
app.command()(demo)
app.command(cls=EstimateCommand)(estimate)
app.command()(plan)
app.command()(bench)
app.command(context_settings=audit.PASS_THROUGH)(audit.audit)
app.command(context_settings=audit.PASS_THROUGH)(leaks.leaks)
app.command()(run)
app.command()(pack)
app.command()(build)


@app.callback()
def _root() -> None:
    """Run or train a PyTorch model inside a number of bytes."""


def main() -> None:
    """Run the command line. It exits with 0 when done, 1 for findings or no fit, and 2 for bad input."""
    try:
        app(prog_name="lastuse")
    except execute.Handover as handover:
        run_script = handover.run
    except Error as error:
        print(f"lastuse: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, BudgetError | PlacementError) else 2)
    run_script()
