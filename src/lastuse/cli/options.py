"""The arguments and options that the commands on models share."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from lastuse.errors import UsageError
from lastuse.support.units import parse_memory

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_MEMORY = typer.Option(metavar="SIZE", help='Bytes of the whole process, such as 2GiB, or "auto".')

Model = Annotated[
    str, typer.Argument(help="file.py:function returning (model, args), model.pt2, or hf:NAME.")
]
Batch = Annotated[int | None, typer.Option(min=1, help="For hf:NAME, the batch size.  [default: 1]")]
Seq = Annotated[int | None, typer.Option(min=1, help="For hf:NAME, the number of tokens.  [default: 128]")]
Budget = Annotated[
    str | None, typer.Option(metavar="SIZE", help='Bytes of working memory, such as 64MiB, or "min".')
]
Memory = Annotated[str | None, _MEMORY]
Limit = Annotated[str, _MEMORY]
Dtype = Annotated[str | None, typer.Option(metavar="NAME", help=f"The model's dtype: {', '.join(_DTYPES)}.")]
Exact = Annotated[bool, typer.Option("--exact", help="Keep results bit-identical to eager.")]
Train = Annotated[bool, typer.Option("--train", help="A training step: the model must return its loss.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def check_dtype(dtype: str | None) -> None:
    """Raise `UsageError` unless `--dtype` is left out or names a dtype of models."""
    if dtype is not None and dtype not in _DTYPES:
        raise UsageError(f"there is no dtype {dtype!r}; choose from {', '.join(_DTYPES)}")


def plan_options(budget: str | None, memory: str | None, exact: bool, train: bool) -> dict[str, Any]:
    """The keyword arguments of `compile` or `train_step` that these options stand for."""
    from lastuse.plan.options import parse_budget

    if exact and train:
        raise UsageError("--exact is for inference: a training step adds its gradients in another order")
    limits = {"budget": parse_budget(budget), "memory": parse_memory(memory)}
    return {**limits, "exact": True} if exact else limits
