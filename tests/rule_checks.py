"""Holding an axis against the real kernel: a loop along it must give what the whole call gives."""

from math import gcd

import torch
from checks import assert_same, magnitude

from lastuse.analysis.dependence import Dependence
from lastuse.analysis.liveness import Liveness
from lastuse.analysis.regions import Region
from lastuse.analysis.splits import Cut, splitter_for
from lastuse.capture import tracing
from lastuse.engines import build_runner
from lastuse.ir.builder import dense
from lastuse.ir.nodes import Block, Function, Op, Program, Var
from lastuse.ir.operators import SUM
from lastuse.ops.table import TorchOperators
from lastuse.passes.pipeline import canonicalise, finish
from lastuse.passes.tile import tile


def captured(function, args, backward, fixed=()):
    """The call, or its gradients, as a block with its inputs. The arguments at `fixed` are not trained."""

    def run(tracer):
        inputs = tracer.inputs
        results = torch.utils._pytree.tree_leaves(function(*inputs))
        losses = [item.sin().sum() for item in results if item.requires_grad]
        wanted = [item for item in inputs if item.requires_grad]
        return (
            list(filter(torch.is_tensor, torch.autograd.grad(losses, wanted, allow_unused=True)))
            if backward
            else results
        )

    inputs = [
        tracing.Input(
            "x", arg.detach().requires_grad_(backward and arg.is_floating_point() and at not in fixed)
        )
        for at, arg in enumerate(args)
    ]
    traced = tracing.Tracer(inputs, tracing.TraceOptions(is_training=backward)).run(run)
    return canonicalise(traced.block, TorchOperators(False)), [*args, *traced.constants]


def execute(block, args):
    function = finish(Function("main", block, frozenset(block.params)), TorchOperators(False))
    return list(build_runner(Program({"main": function}), "interp")(list(args), [0]))


def single_calls(block, args, is_wanted):
    """Each distinct call that is wanted, as a block of its own, with real values for its operands."""
    seen = set()
    for position, op in enumerate(block.ops):
        key = (op.name, repr(op.with_operands(var.type for var in op.operands).args), repr(op.kwargs))
        is_static = all(getattr(var.type, "is_static", True) for var in (*op.operands, *op.results))
        if key not in seen and op.is_kernel and is_static and "empty" not in op.name and is_wanted(op):
            seen.add(key)
            params = tuple(dict.fromkeys(op.operands))
            values = execute(Block(block.params, block.ops[:position], params), args)
            yield Block(params, *_with_copies(op)), values


def _with_copies(op):
    """A view alone would only be taken again after the loop, so each result is copied inside it."""
    results = [var for var in op.results if hasattr(var.type, "shape")]
    if not TorchOperators(False).facts(op).is_view:
        return (op,), tuple(results)
    copies = [Op("aten.clone.default", (var,), results=(Var("copy", dense(var.type)),)) for var in results]
    return (op, *copies), tuple(copy.result for copy in copies)


def _loops(block, axis):
    """The block's first operation as loops along `axis`, with steps that do and do not divide."""
    op, operators = block.ops[0], TorchOperators(False)
    pairs = zip((*op.operands, *op.results), (*axis.operands, *axis.results), strict=True)
    cut = [(var, dim) for var, dim in pairs if isinstance(dim, int)]
    extent = None if axis.window else gcd(axis.groups, *(var.tensor.shape[dim] for var, dim in cut))
    if extent == 1 or not cut:
        return
    seed, dim = cut[0]
    if axis.window and seed.tensor.shape[dim] < 2 * axis.window.stride:
        return
    rows = axis.window.stride if axis.window else seed.tensor.shape[dim] // extent
    split = splitter_for(lambda _: [axis], extent).split(op, seed, Cut(dim, rows))
    splits, liveness = {0: split}, Liveness(block, operators)
    for position, (copy, part) in enumerate(zip(block.ops[1:], split.results, strict=False), 1):
        splits[position] = splitter_for(operators.axes, extent).split(copy, copy.args[0], part)
    for count, step in ((1, 1), (None, 3)):
        tiled = tile(liveness, Dependence(block, liveness.aliases), Region(extent, splits, 0), 0, count)
        yield block.with_ops(tiled.with_loop(step, tiled.body).ops)


def check_axis(block, values, axis):
    """Returns how many loops were run."""
    expected = execute(block, values)
    floats = [item for item in (*expected, *values) if item.is_floating_point() or item.is_complex()]
    tolerance = 1e-4 if any(torch.finfo(item.dtype).eps > 1e-10 for item in floats) else 1e-11
    # A sum may cancel to nothing, and still rounds at the size of its terms.
    least_scale = max(map(magnitude, floats), default=0) / 10 if SUM in axis.results else 0
    loops = list(_loops(block, axis))
    for looped in loops:
        try:
            assert_same(execute(looped, values), expected, tolerance, least_scale)
        except Exception as error:
            raise AssertionError(f"{block.ops[0].name} along {axis}: {error}") from error
    return len(loops)
