"""The options that a user gives, checked, and the example call that may come with them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from lastuse.engines import check_engine
from lastuse.errors import UsageError
from lastuse.memory.limits import IN_FORCE, ModelLimit
from lastuse.plan.options import parse_budget
from lastuse.support.units import parse_memory


@dataclass(frozen=True)
class Settings:
    """The options of `lastuse.compile`, checked."""

    budget: int | str | None = None
    dynamic: bool | None = None
    exact: bool = False
    freeze: bool = False
    engine: str = "auto"
    arena: bool = True
    keep: tuple[str, ...] = ()
    measure: bool = True  # false for an estimate, which runs no kernel
    memory: int | str | None = None  # bytes, "auto" or None
    train: bool = False
    whole: bool = False
    unasked: bool = False  # planned by `lastuse exec`, so that what has no plan runs as Python, in silence
    # All the dispatchers of one model share it, since `replace` hands it on.
    limit: ModelLimit = field(default_factory=lambda: ModelLimit(None), compare=False, repr=False)

    def __post_init__(self) -> None:
        if "limit" not in vars(self) or self.limit.memory != self.memory:
            vars(self)["limit"] = ModelLimit(self.memory)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has a limit of its own."""
        return {name: value for name, value in vars(self).items() if name != "limit"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def is_limited(self) -> bool:
        """Whether a limit on memory is in force: its own, another model's or the process's."""
        return self.memory is not None or (self.measure and bool(IN_FORCE))

    @property
    def meta_device(self) -> str:
        """The device that meta tensors are taken to be on. An estimate is for the CPU's kernels."""
        return "meta" if self.measure else "cpu"

    @property
    def is_native(self) -> bool:
        """Whether plans may use the native kernels. `interp` and `vm` do so only for frozen weights."""
        return self.measure and not self.exact and (self.freeze or self.engine in ("auto", "aot"))

    @staticmethod
    def read(budget: object = None, keep: Any = (), memory: object = None, **others: Any) -> Settings:
        """Check the options as a user gives them, or raise `UsageError`."""
        unknown = others.keys() - {"dynamic", "exact", "freeze", "engine", "arena", "train", "whole"}
        if unknown:
            raise UsageError(f"there is no option {min(unknown)!r}")
        check_engine(others.get("engine", "auto"))
        for name, value in others.items():
            if name != "engine" and not (isinstance(value, bool) or (name == "dynamic" and value is None)):
                raise UsageError(f"{name} must be True or False, not {value!r}")
        paths = (keep,) if isinstance(keep, str) else tuple(keep) if hasattr(keep, "__iter__") else (keep,)
        if not all(isinstance(path, str) for path in paths):
            raise UsageError(f"keep holds the paths of submodules, such as 'encoder.layer.0', not {keep!r}")
        return Settings(parse_budget(budget), keep=paths, memory=parse_memory(memory), **others)


def example_call(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return an example call as a tuple and a dict.

    `args` is a tuple or one argument, and `kwargs` any mapping, such as a tokenizer's output.
    """
    if kwargs is not None and not hasattr(kwargs, "keys"):
        raise UsageError(f"kwargs must be a mapping of keyword arguments, not a {type(kwargs).__name__}")
    positional = () if args is None else tuple(args) if type(args) in (tuple, list) else (args,)
    return positional, dict(kwargs or {})
