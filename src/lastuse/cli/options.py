"""The arguments and options that the commands on models share."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from lastuse.errors import UsageError
from lastuse.support.units import parse_memory

Model = Annotated[
    str, typer.Argument(help="file.py:function returning (model, args), model.pt2, or hf:NAME.")
]
Batch = Annotated[int | None, typer.Option(min=1, help="For hf:NAME, the batch size.  [default: 1]")]
Seq = Annotated[int | None, typer.Option(min=1, help="For hf:NAME, the number of tokens.  [default: 128]")]
Budget = Annotated[
    str | None, typer.Option(metavar="SIZE", help='Bytes of working memory, such as 64MiB, or "min".')
]
Memory = Annotated[
    str | None, typer.Option(metavar="SIZE", help='Bytes of the whole process, such as 2GiB, or "auto".')
]
Exact = Annotated[bool, typer.Option("--exact", help="Keep results bit-identical to eager.")]
Train = Annotated[bool, typer.Option("--train", help="A training step: the model must return its loss.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def plan_options(budget: str | None, memory: str | None, exact: bool, train: bool) -> dict[str, Any]:
    from lastuse.plan.options import parse_budget

    if exact and train:
        raise UsageError("--exact is for inference: a training step adds its gradients in another order")
    limits = {"budget": parse_budget(budget), "memory": parse_memory(memory)}
    return {**limits, "exact": True} if exact else limits
