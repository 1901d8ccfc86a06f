"""Models as the command line names them: `file.py:function`, `model.pt2` or `hf:NAME`."""

from __future__ import annotations

import runpy
import sys
from contextlib import redirect_stdout
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from lastuse.errors import Error, UsageError


class Weights(Enum):
    """Where a model from the hub has its weights."""

    IN_MEMORY = auto()
    IN_FILES = auto()
    ON_META = auto()

    @staticmethod
    def of(memory: object) -> Weights:
        """Choose where the weights are: under a limit they stay in their files."""
        return Weights.IN_MEMORY if memory is None else Weights.IN_FILES


class ModelOptions(NamedTuple):
    """What the command line says of a model besides its name."""

    batch: int | None = None
    seq: int | None = None
    train: bool = False
    weights: Weights = Weights.IN_MEMORY
    dtype: str | None = None


def load_model(name: str, request: ModelOptions) -> tuple[Any, tuple[Any, ...]]:
    """Load the model that `name` stands for, with its positional arguments."""
    if not name.startswith("hf:") and (request.batch or request.seq):
        raise UsageError("--batch and --seq apply only to hf:NAME; other models bring their own inputs")
    try:
        with redirect_stdout(sys.stderr):
            if name.startswith("hf:"):
                from lastuse.measuring.hub import from_hub

                return from_hub(name[3:], request)
            model, args = (
                _exported(Path(name), request.train) if name.endswith(".pt2") else _from_function(name)
            )
            return (model, args) if request.dtype is None else _cast(model, args, request.dtype)
    except Error:
        raise
    except Exception as error:
        reason = next(iter(str(error).splitlines()), "")
        raise UsageError(f"cannot load {name}: {type(error).__name__}: {reason}") from error


def _cast(model: Any, args: tuple[Any, ...], name: str) -> tuple[Any, tuple[Any, ...]]:
    """The model's floating-point weights and inputs."""
    import torch

    from lastuse.capture.trees import Flattened, Rebuilt

    if not isinstance(model, torch.nn.Module):
        raise UsageError("--dtype needs an nn.Module")
    flat, dtype = Flattened(args), getattr(torch, name)
    leaves = [leaf.to(dtype) if leaf.is_floating_point() else leaf for leaf in flat.leaves]
    return model.to(dtype), Rebuilt(flat.spec, leaves).root


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")


def _from_function(name: str) -> tuple[Any, tuple[Any, ...]]:
    from lastuse.jit.settings import example_call

    file, _, function = name.rpartition(":")
    if not file.endswith(".py") or not function:
        raise UsageError(f"cannot read {name!r} as a model: write file.py:function, model.pt2 or hf:NAME")
    _require_file(Path(file))
    sys.path.insert(0, str(Path(file).resolve().parent))
    make = runpy.run_path(file).get(function)
    if not callable(make):
        raise UsageError(f"{file} has no function {function}")
    made = make()
    if not (isinstance(made, tuple | list) and len(made) == 2):
        raise UsageError(f"{name} must return (model, args), but returns a {type(made).__name__}")
    return made[0], example_call(made[1], None)[0]


def _exported(path: Path, train: bool) -> tuple[Any, tuple[Any, ...]]:
    import functools
    import zipfile

    import torch

    _require_file(path)
    if train:
        raise UsageError("an exported program has lost any custom backward, so it cannot be trained")
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is not a file that torch.export.save wrote")
    program = torch.export.load(path)
    if program.example_inputs is None:
        raise UsageError(f"{path} was saved without example inputs")
    args, kwargs = program.example_inputs
    return functools.partial(program.module(), **kwargs) if kwargs else program.module(), tuple(args)
