"""`lastuse estimate`: say whether a model will fit, without running it."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from lastuse.cli.options import (
    Batch,
    Budget,
    Dtype,
    Json,
    Memory,
    Model,
    Seq,
    Train,
    check_dtype,
    plan_options,
)
from lastuse.errors import UsageError
from lastuse.measuring.models import ModelOptions, Weights, load_model
from lastuse.support.units import format_bytes, parse_bytes

_SIDES = ("eager", "lastuse")
_RANK = 8
_OPTIMIZERS = {
    "adamw": ("AdamW", {}),
    "adam": ("Adam", {}),
    "adafactor": ("Adafactor", {}),
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
}


class EstimateCommand(TyperCommand):
    """The parser of this command, which lets `--lora` stand without its rank."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Give a bare `--lora` the default rank, and then parse as usual."""
        pairs = zip(args, [*args[1:], ""], strict=False)
        filled = [
            f"--lora={_RANK}" if arg == "--lora" and not after.isdigit() else arg for arg, after in pairs
        ]
        return super().parse_args(ctx, filled)


def estimate(
    model: Model,
    train: Train = False,
    optimizer: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"With --train, one of {', '.join(_OPTIMIZERS)}.")
    ] = None,
    lora: Annotated[
        int | None,
        typer.Option(min=1, metavar="[RANK]", help=f"Add peft's adapters.  [default rank: {_RANK}]"),
    ] = None,
    generate: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="For hf:NAME, N tokens after a prompt of --seq.")
    ] = None,
    dtype: Dtype = None,
    budget: Budget = None,
    memory: Memory = None,
    fits: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Find the largest batch whose whole process fits, such as 8GiB."),
    ] = None,
    batch: Batch = None,
    seq: Seq = None,
    as_json: Json = False,
) -> None:
    """Say how much memory a model needs, in eager and with lastuse, without running it."""
    limit = None if fits is None else parse_bytes(fits, "size for --fits")
    if optimizer is not None and optimizer.lower() not in _OPTIMIZERS:
        raise UsageError(f"there is no optimizer {optimizer!r}; choose from {', '.join(_OPTIMIZERS)}")
    if optimizer is not None and not train:
        raise UsageError("--optimizer describes a training step: add --train")
    check_dtype(dtype)
    if generate is not None and (train or not model.startswith("hf:")):
        raise UsageError("--generate is for hf:NAME, without --train")
    if limit is not None and (generate or memory):
        raise UsageError("--fits varies the batch of one call; leave out --generate and --memory")

    from lastuse.checkpoints.quantized import quantization_of
    from lastuse.estimating.encodings import encoded_weights
    from lastuse.estimating.question import Question
    from lastuse.estimating.totals import largest_batches, totals
    from lastuse.measuring import hub

    limits = plan_options(budget, memory, False, train)
    function, args = load_model(model, ModelOptions(batch, seq, train, Weights.ON_META, dtype))
    calls = (
        [(inputs,) for inputs in hub.generating(function.model, args[0], generate)] if generate else [args]
    )
    published: dict[str, Any] = {}
    if model.startswith("hf:"):
        published["file_dtype"] = hub.published_dtype(model.removeprefix("hf:"))
        published["encoded"] = encoded_weights(function.model, quantization_of(function.model.config))
    if lora is not None:
        function = hub.with_lora(function, lora)
    step = {"train": train, "optimizer": _optimizer(optimizer, function)}
    questions = [Question(function, call, {}, **step, **limits, **published) for call in calls]
    with redirect_stdout(sys.stderr):
        facts = totals([question.plan for question in questions], generate or 1)
        if limit is not None:
            facts |= {"fits_bytes": limit, "largest_batch": largest_batches(questions[0], limit)}
    print(json.dumps(facts) if as_json else "\n".join(_lines(facts)))
    if limit is not None and not any(facts["largest_batch"].values()):
        raise typer.Exit(1)


def _optimizer(name: str | None, model: Any) -> Any:
    """None for a model with nothing to train, which the step then refuses in its own words."""
    import torch

    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    trained = [item for item in parameters if item.requires_grad]
    if name is None or not trained:
        return None
    kind, options = _OPTIMIZERS[name.lower()]
    return getattr(torch.optim, kind)(trained, **options)


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    sides = [facts[side] for side in _SIDES]

    def row(label: str, cells: Any) -> str:
        return f"{label:<28}" + "".join(f"{cell:>13}" for cell in cells)

    yield row("", _SIDES)
    for part, title in (("resident", "Resident"), ("working", "Working memory")):
        yield row(title, (format_bytes(sum(side[part].values())) for side in sides))
        for kind in facts["lastuse"][part]:
            if any(sizes := [side[part].get(kind, 0) for side in sides]):
                yield row(f"  {kind}", map(format_bytes, sizes))
    yield row("Python and its libraries", (format_bytes(side["overhead_bytes"]) for side in sides))
    if any(side["loading_bytes"] >= side["process_bytes"] for side in sides):
        yield row("While the weights load", (format_bytes(side["loading_bytes"]) for side in sides))
    yield row("The whole process", (format_bytes(side["process_bytes"]) for side in sides))
    if "largest_batch" in facts:
        batches = (facts["largest_batch"][side] or "none" for side in _SIDES)
        yield row(f"Largest batch in {format_bytes(facts['fits_bytes'])}", batches)
    yield ""
    yield f"Lastuse's modelled time is {facts['modelled_slowdown']:.2f}x that without tiles or recomputation."
    if facts["stored_bytes"]:
        stored, fetched, spilled = (
            format_bytes(facts[f"{name}_bytes"]) for name in ("stored", "fetched", "spilled")
        )
        yield f"{stored} of weights stay in files. Lastuse reads {fetched} of its files and writes {spilled}."
        yield f"From a disk at 1 GB/s, that reading takes {facts['fetched_bytes'] / 1e9:.1f} s."
    if "largest_batch" in facts:
        yield 'Its largest batch is for budget="min", which may take up to about 3x the time.'
    yield from (f"Assumes that {text}" for text in facts["assumptions"])
    yield from facts["notes"]
