"""The IR that each pass's module shows is what the pass prints."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest

from lastuse import passes
from lastuse.analysis.dependence import Dependence
from lastuse.analysis.liveness import Liveness
from lastuse.analysis.regions import Regions
from lastuse.analysis.splits import Cut, splitter_for
from lastuse.ir.fetching import Stored
from lastuse.ir.parser import parse_program
from lastuse.ir.printer import function_text
from lastuse.ops.table import TorchOperators
from lastuse.passes.dead_code import remove_dead_code
from lastuse.passes.native.products import Native
from lastuse.passes.stage import PassContext

OPERATORS = TorchOperators(measure=False)
CONTEXT = PassContext(OPERATORS)
NATIVE = Native(panel_width=16)


def tiled(module, block):
    liveness, seed = Liveness(block, OPERATORS), block.ops[0].result
    dependence = Dependence(block, liveness.aliases)
    regions = Regions(liveness, dependence, {}, range(len(block.ops)))
    splits = regions.label(seed, Cut(dim=0, rows=1), splitter_for(OPERATORS.axes, 512))
    region = regions.grow(seed, splits, 512)[-1]
    return block.with_ops(module.tile(liveness, dependence, region, depth=0, count=64).ops)


def recomputed(module, block):
    return module.Recomputer(Liveness(block, OPERATORS), {}).without({block.ops[0].result}, 1, {})


# How to run the example of each module. Dead code is removed from a block afterwards, as in the pipeline.
RUNS = {
    "accumulate": lambda module, block: module.distribute_sums(block, OPERATORS),
    "appends": lambda module, block: module.grow_in_place(block, block.params, False, CONTEXT),
    "attention": lambda module, block: module.restore_attention(block, OPERATORS),
    "counts": lambda module, block: module.spell_out_counts(block),
    "dead_code": lambda module, block: module.remove_dead_code(block, OPERATORS),
    "diagonals": lambda module, block: module.hoist_diagonals(block, OPERATORS),
    "dropout": lambda module, block: module.split_dropout(block, OPERATORS),
    "fetch": lambda module, block: module.fetch_weights(
        block, dict.fromkeys(block.params[1:], Stored("float32", is_mappable=True)), CONTEXT
    ),
    "gpu_forms": lambda module, block: module.wait_for_downloads(block),
    "group_norms": lambda module, block: module.lay_out_group_norms(block),
    "heads": lambda module, block: module.share_heads(block, OPERATORS),
    "in_place": lambda module, block: module.reuse_in_place(block, OPERATORS),
    "lookups": lambda module, block: module.hoist_lookups(block, OPERATORS, {}),
    "losses": lambda module, block: module.divide_means_once(module.split_cross_entropy(block)),
    "masks": lambda module, block: module.leave_rows_in_place(block, OPERATORS, {"u0": 8}),
    "purify": lambda module, block: module.purify(block, OPERATORS),
    "recompute": recomputed,
    "recurrent": lambda module, block: module.drop_workspaces(block),
    "schedule": lambda module, block: module.schedule(Liveness(block, OPERATORS), {}),
    "segments": lambda module, block: module.segment_buffers(block, OPERATORS),
    "shape_only": lambda module, block: module.replace_shape_only(block, OPERATORS),
    "signals": lambda module, block: module.name_frames(block),
    "slices": lambda module, block: module.hoist_slices(block, OPERATORS, exact=False),
    "stored_caches": lambda module, block: module.keep_in_store(block, block.params[:1], CONTEXT),
    "tile": tiled,
    "two_pass": lambda module, block: module.in_two_passes(block, [0]),
    "unread_results": lambda module, block: module.drop_unread_results(block),
    "views": lambda module, block: module.simplify_views(block, OPERATORS),
    "work_buffers": lambda module, block: module.split_work_buffers(block, OPERATORS),
    "native.freeze": lambda module, block: module.freeze(block, block.params[1:], OPERATORS, False, NATIVE)[
        0
    ],
    "native.fuse": lambda module, block: module.fuse(block, OPERATORS, {}),
    "native.layouts": lambda module, block: module.keep_layouts(block, OPERATORS),
    "native.products": lambda module, block: module.absorb_followers(
        module.choose_products(block, {}, NATIVE), OPERATORS
    ),
    "native.selection": lambda module, block: module.use_native_kernels(block, OPERATORS, {}, NATIVE),
    "native.widen": lambda module, block: module.widen_attention(block, OPERATORS, NATIVE),
}
# The same for the passes that take a whole program.
PROGRAM_RUNS = {
    "release": lambda module, program: program.map_functions(module.release),
    "counting.borrow": lambda module, program: module.borrow(program),
    "counting.inline": lambda module, program: module.inline(program),
    "counting.overwrite": lambda module, program: program.map_functions(module.overwrite),
    "counting.reuse": lambda module, program: program.map_functions(module.reuse),
    "counting.stretches": lambda module, program: module.cut_stretches(program, lambda _: True, True)[0],
    "counting.suspects": lambda module, program: module.mark_suspects(program),
}

# These rewrite nothing by themselves.
HELPERS = "arithmetic gradients pipeline precision stage counting.pipeline native.formulas".split()


def test_every_pass_has_an_example():
    folder = Path(passes.__file__).parent
    found = {".".join(path.relative_to(folder).with_suffix("").parts) for path in folder.rglob("[a-z]*.py")}
    assert found == {*RUNS, *PROGRAM_RUNS, *HELPERS}


def printed_after(name, text):
    module, program = import_module(f"lastuse.passes.{name}"), parse_program(text)
    if name in PROGRAM_RUNS:
        return "\n".join(map(function_text, PROGRAM_RUNS[name](module, program).functions.values()))
    block = remove_dead_code(RUNS[name](module, program.main.body), OPERATORS)
    return function_text(program.main.with_body(block))


def without_spaces(text):
    return "".join(text.split())


@pytest.mark.parametrize("name", [*RUNS, *PROGRAM_RUNS])
def test_the_example_is_true(name):
    """Lines may be wrapped, and `...` stands for any text."""
    shown = import_module(f"lastuse.passes.{name}").__doc__
    before, after = re.search(r"\n\n((?:    .*\n)+)\nbecomes.*\n\n((?:    .*\n)+)", shown).groups()
    wanted = without_spaces(after if "def @" in after else "...) {" + after + "}")
    printed = printed_after(name, before)
    matches = doctest.OutputChecker().check_output
    assert matches(wanted, without_spaces(printed), doctest.ELLIPSIS), printed
    assert not matches(wanted, without_spaces(before), doctest.ELLIPSIS)
