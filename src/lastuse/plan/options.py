"""The options with which the planner is called."""

from __future__ import annotations

from dataclasses import dataclass

from lastuse.errors import UsageError
from lastuse.ir.fetching import DiskRates, Stored
from lastuse.ir.nodes import Var
from lastuse.passes.native.products import Native
from lastuse.plan.policies import Decisions
from lastuse.support.units import parse_bytes


@dataclass(frozen=True)
class Options:
    """The budget, and everything else that the planner must know of the user's settings and of the stores."""

    budget: int | str | None = None  # bytes, "min" or None
    exact: bool = False
    arena: bool = True
    native: Native | None = None  # the kernels beside ATen's, which round differently
    frozen: tuple[Var, ...] | None = None  # the inputs that may be folded and packed
    stored: tuple[tuple[Var, Stored], ...] = ()  # the inputs that live in files
    disk: DiskRates = DiskRates()  # noqa: RUF009
    has_store: bool = False  # in which activations may wait
    # If caches and large results are to live in it too, the positions of the arguments that may be there.
    stored_arguments: tuple[int, ...] | None = None
    is_optional: bool = False  # the call can run without a plan, so only one that is soon found will do
    decisions: Decisions | None = None  # those of the nearest earlier plan
    search_bytes: int | None = None  # what the search itself may take


def parse_budget(budget: object) -> int | str | None:
    """Convert a user's `budget` to bytes, "min" or None, or raise `UsageError`."""
    if budget is None or (isinstance(budget, str) and budget.strip().lower() == "min"):
        return budget and "min"
    try:
        return parse_bytes(budget, "budget")
    except UsageError as error:
        raise UsageError(f'{error}; "min" and None are budgets too') from None
