"""`lastuse bench`: measure a model's peak and time beside eager's."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from lastuse.cli.options import Batch, Budget, Exact, Json, Memory, Model, Seq, Train, plan_options
from lastuse.support.units import format_bytes


def bench(
    model: Model,
    budget: Budget = None,
    memory: Memory = None,
    exact: Exact = False,
    train: Train = False,
    batch: Batch = None,
    seq: Seq = None,
    inductor: Annotated[bool, typer.Option("--inductor", help="Measure torch.compile too.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Timed calls of each side.")] = 5,
    as_json: Json = False,
) -> None:
    """Measure working memory from outside, or with --memory the whole process, and time, beside eager."""
    from rich.console import Console
    from rich.progress import Progress

    from lastuse.measuring.bench import Job, run

    job = Job(
        model,
        {"lastuse": plan_options(budget, memory, exact, train)},
        batch,
        seq,
        train,
        ["inductor"] * inductor,
        rounds,
    )
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Measuring", total=job.steps)
        figures = run(job, lambda: progress.advance(task))
    print(json.dumps(figures) if as_json else table(figures))


def table(figures: dict[str, dict[str, Any]]) -> str:
    """Format each side's memory, time and error as a table."""
    width = max(map(len, figures))
    lines = [
        f"{'':{width}}  {'measured':>10}  {'planned':>10}  {'time':>10}  {'ratio (spread)':18}  difference"
    ]
    for name, side in figures.items():
        planned = format_bytes(side["planned_bytes"]) if "planned_bytes" in side else ""
        peak = format_bytes(side["peak_bytes"]) if "peak_bytes" in side else ""
        ratio = "{:.2f} ({:.2f}-{:.2f})".format(side["ratio"], *side["spread"])
        difference = f"{side['error']:.1e}" if side["error"] else "identical"
        row = f"{name:{width}}  {peak:>10}  {planned:>10}  {side['seconds'] * 1e3:7.1f} ms"
        lines.append(row if name == "eager" else f"{row}  {ratio:18}  {difference}")
    return "\n".join(lines)
