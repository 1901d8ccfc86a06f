"""One planning problem: a variant of a capture at some sizes, under the user's settings."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from lastuse.ir.nodes import Var
from lastuse.ir.sizes import Sizes, holds
from lastuse.jit.call import BoundCall
from lastuse.jit.context import context_of
from lastuse.jit.planning import Request, plan_for
from lastuse.jit.plans import PlanKey
from lastuse.jit.settings import Settings
from lastuse.jit.streaming import disk_rates
from lastuse.jit.strides import with_copies
from lastuse.jit.variants import Variant, stored_arguments
from lastuse.ops import native
from lastuse.plan.options import Options
from lastuse.plan.plan import Plan


class PlanningProblem:
    """A planning problem, complete but for its budget. `ones` are the masks that hide nothing."""

    def __init__(
        self,
        call: BoundCall,
        key: PlanKey,
        sizes: Sizes,
        ones: tuple[Var, ...],
        settings: Settings,
        is_optional: bool = False,
    ) -> None:
        capture, params = call.capture, call.capture.block.params
        if not all(holds(condition, sizes) for condition in capture.symbols.conditions):
            sizes = call.sizes
        self.sizes = {**sizes, **capture.symbols.bounds_at(sizes)}
        self.ones, self._settings = ones, settings
        self._decisions, self._variant = call.entry.decisions, hash(key.variant)
        in_store = stored_arguments(key.variant)
        context = context_of(
            call, self.sizes, ones, frozenset(dict(key.stored.fetched)).union(in_store or ())
        )
        function, self.context = cast(Variant, key.variant).lower(call, context)
        self.function = with_copies(function, key.copied)
        pairs = zip(params, call.inputs, strict=True)
        self._trained = frozenset(var for var, item in pairs if getattr(item, "requires_grad", False))
        budget = settings.budget
        in_memory = sorted(set(range(len(capture.passed), len(params))) - key.stored.positions)
        self.options = Options(
            budget=budget - self.context.held_bytes if isinstance(budget, int) else budget,
            exact=settings.exact,
            arena=settings.arena,
            native=native.available() if settings.is_native else None,
            frozen=tuple(params[position] for position in in_memory) if settings.freeze else None,
            disk=disk_rates([call.inputs[at] for at, _ in key.stored.fetched], key.limit_bytes is not None),
            has_store=key.limit_bytes is not None,
            stored_arguments=in_store,
            is_optional=is_optional or settings.unasked,
            stored=tuple((params[position], item) for position, item in key.stored.fetched),
        )

    def plan(self, budget: int | str | None, search_bytes: int | None = None) -> Plan:
        """Plan it under a budget, starting from the last search's decisions."""
        settings, decisions = self._settings, self._decisions.get(self._variant)
        options = replace(self.options, budget=budget, decisions=decisions, search_bytes=search_bytes)
        request = Request(
            self.function, self.sizes, options, self.context, self.ones, self._trained, settings.measure
        )
        plan = plan_for(request, runs_kernels=options.has_store)
        self._decisions[self._variant] = plan.decisions
        return plan
