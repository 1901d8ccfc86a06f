"""The option `keep`, which makes the results of some submodules results of the call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from lastuse.errors import UsageError


def submodule(model: Any, path: str) -> nn.Module:
    """Find the submodule that a path in `keep` names, or raise `UsageError`."""
    try:
        module: nn.Module = model.get_submodule(path)
    except AttributeError:
        raise UsageError(f"keep names {path!r}, which is not a submodule of the model") from None
    return module


def call_keeping(
    call: Callable[..., Any], modules: dict[str, nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Make a call, and return its result together with the last result of each of the `modules`."""
    kept: dict[str, Any] = {}
    hooks = [
        module.register_forward_hook(lambda module, inputs, result, path=path: kept.update({path: result}))
        for path, module in modules.items()
    ]
    try:
        return call(*args, **kwargs), kept
    finally:
        for hook in hooks:
            hook.remove()
