"""lastuse inside other libraries: Hugging Face's trainers, and a backend for `torch.compile`.

The trainers load on first use, since transformers is optional.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from lastuse.errors import Error

if TYPE_CHECKING:
    from lastuse.integrations.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]


class _NotInstalled(Error, ImportError):
    """The error for an optional library that is missing."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for package in ("transformers", "accelerate"):
        if find_spec(package) is None:
            raise _NotInstalled(f"{__name__}.{name} needs {package}: pip install {package}")
    return getattr(import_module(f"{__name__}.trainer"), name)
