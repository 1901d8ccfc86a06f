"""`lastuse plan`: plan a model and show the plan."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import lastuse
from lastuse.cli.destinations import check_destinations
from lastuse.cli.options import Batch, Budget, Exact, Json, Memory, Model, Seq, Train, plan_options
from lastuse.measuring.models import ModelOptions, Weights, load_model


def plan(
    model: Model,
    budget: Budget = None,
    memory: Memory = None,
    exact: Exact = False,
    train: Train = False,
    batch: Batch = None,
    seq: Seq = None,
    program: Annotated[bool, typer.Option("--program", help="Print the planned program too.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="OUT.html", help="Write the report.")] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="OUT.csv", help="Write the arena's buffers, for pack.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Plan a model, and say what its peak will be and why."""
    from lastuse.ir.printer import function_text
    from lastuse.placement.csv import write_csv

    options = plan_options(budget, memory, exact, train)
    check_destinations(Path(model.rpartition(":")[0] or model), [path for path in (html, csv) if path])
    function, args = load_model(model, ModelOptions(batch, seq, train, Weights.of(memory)))
    with redirect_stdout(sys.stderr):
        planned: Any = (lastuse.train_step if train else lastuse.compile)(function, args, **options)
    made = planned.plan
    if html is not None:
        made.to_html(html)
    if csv is not None:
        write_csv(csv, made.layout.buffers)
    if program and not as_json:
        print(function_text(made.function), end="\n\n")
    print(made.to_json() if as_json else made)
