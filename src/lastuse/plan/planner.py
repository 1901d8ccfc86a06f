"""The planner's entry point, from a captured function to a verified plan."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace

from lastuse.analysis.aliases import aliases_in
from lastuse.analysis.profile import Estimator
from lastuse.ir.devices import HOST_SPACE, bounded_spaces
from lastuse.ir.nodes import Block, Function, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes
from lastuse.passes.appends import grow_in_place
from lastuse.passes.fetch import fetch_weights
from lastuse.passes.native.freeze import freeze
from lastuse.passes.pipeline import prepare
from lastuse.passes.stage import PassContext
from lastuse.passes.stored_caches import keep_in_store
from lastuse.plan.by_budget import plan_in_budget
from lastuse.plan.by_default import plan_by_default
from lastuse.plan.eager import Recording, eager_use, undo_capture
from lastuse.plan.options import Options
from lastuse.plan.plan import Context, Plan
from lastuse.plan.policies import FOR_THE_LEAST, MINIMAL, MINIMAL_ON_GPU
from lastuse.plan.smallest import Smallest
from lastuse.plan.task import Task, timed
from lastuse.plan.verifier import verify
from lastuse.support.collector import collecting_rarely

_log = logging.getLogger(__name__)


@collecting_rarely()
def make_plan(
    function: Function,
    sizes: Sizes,
    operators: Operators,
    options: Options,
    context: Context | None = None,
    ones: Iterable[Var] = (),
) -> Plan:
    """Prepare a function, search for its rewrites, lay out its memory and verify the result.

    `sizes` has the largest value of each symbol. `ones` are inputs known to hold nothing but ones.
    """
    given = tuple(var for var in function.body.params if var not in function.borrowed)
    recording = (context and context.recording) or Recording(function.body)
    operators.bound(function.body, options.budget if isinstance(options.budget, int) else None)
    try:
        block, artefacts = undo_capture(function.body, operators, ones)
        with timed("eager estimate"):
            eager = eager_use(recording, operators, sizes, given, artefacts)
        block, constants = _prepared(
            block, given, PassContext(operators, sizes, options.exact, options.native), options
        )
        borrowed = function.borrowed.union(constants.returned if constants else ())
        if options.stored_arguments is not None:  # freeing those gives no memory
            borrowed, given = borrowed.union(given), ()
        function = Function(function.name, block, borrowed)
        plan = _searched(Task(function, given, sizes, Estimator(operators), options, eager))
        if plan.peak_bytes > eager.peak_bytes and operators.corrections:  # eager takes that scratch too
            plan = replace(plan, eager=eager_use(recording, operators, sizes, given, artefacts))
    finally:
        aliases_in.cache_clear()
    with timed("verify"):
        verify(plan.function, plan.layout)
    _log.info("planned a peak of %d bytes, at a modelled slowdown of %.3f", plan.peak_bytes, plan.slowdown)
    context = replace(context or Context(), recording=None)
    return replace(plan, budget=options.budget, context=context, constant_program=constants)


def _prepared(
    block: Block, given: tuple[Var, ...], known: PassContext, options: Options
) -> tuple[Block, Block | None]:
    """The block that the search starts from, and the program that makes its frozen weights, if any."""
    block = prepare(block, known)
    if given and not options.exact:
        block = grow_in_place(block, given, options.stored_arguments is not None, known)
    if options.stored_arguments is not None:
        block = keep_in_store(block, [block.params[at] for at in options.stored_arguments], known)
    if options.stored:
        block = fetch_weights(block, dict(options.stored), known)
    if options.frozen is None:
        return block, None
    return freeze(block, options.frozen, known.operators, options.exact, options.native)


def _searched(task: Task) -> Plan:
    budget, is_on_host = task.options.budget, bounded_spaces(task.function.body.walk()) == {HOST_SPACE}
    if isinstance(budget, str):
        return Smallest(task, MINIMAL if is_on_host else MINIMAL_ON_GPU, FOR_THE_LEAST).plan()
    search = task.search(has_arena=task.options.arena and is_on_host)
    return plan_by_default(task, search) if budget is None else plan_in_budget(task, search, budget)
