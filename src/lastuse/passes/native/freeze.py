"""Fold the constants of a frozen model: take what depends only on its weights out of the program.

The *constant program* is a block that computes those values once, and the main program takes them as further
inputs. Before the split, batch norm is folded into convolutions, and products and convolutions are rewritten
to take their weights packed into panels, which is most of the constant program's work.

For example,

    def @main(%x: Tensor[(4, 8), float32], %w: Tensor[(32, 8), float32]) {
      let %scaled: Tensor[(32, 8), float32] = aten.mul.Tensor(%w, 2);
      let %y: Tensor[(4, 32), float32] = aten.linear.default(%x, %scaled, none);
      %y
    }

becomes, if `%w` is a weight,

    def @main(%x: Tensor[(4, 8), float32], %w: Tensor[(32, 8), float32],
        %scaled: Tensor[(2, 8, 16), float32], %scaled_bias: Tensor[(32,), float32]) {
      let %y: Tensor[(4, 32), float32] = lastuse.product(%x, %scaled, %scaled_bias, none, "");
      %y
    }
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from lastuse.analysis.aliases import aliases_in
from lastuse.ir.builder import Builder, dense
from lastuse.ir.nodes import Argument, Block, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import is_symbolic
from lastuse.ir.types import TensorType, tensor
from lastuse.passes.dead_code import remove_dead_code
from lastuse.passes.native.formulas import are_alike
from lastuse.passes.native.layouts import is_dense, keep_layouts
from lastuse.passes.native.products import CONVOLVE, PRODUCT, Native, absorb_followers, as_linear
from lastuse.passes.stage import Pass, PassContext, Stage, inexact

PANELS, FOLD_NORM, WINOGRAD = "lastuse.panels", "lastuse.fold_norm", "lastuse.winograd"
_PREPARES = (PANELS, FOLD_NORM, WINOGRAD)
_WINOGRAD_CHANNELS = range(16, 513)  # fewer do not repay the transforms, and more outgrow the cache
_CONVOLUTIONS = ("aten.conv1d.default", "aten.conv2d.default", "aten.conv3d.default")
_SMALL = 256 << 10  # a folded value may exceed its operands by this many bytes


def _has_kernels(context: PassContext) -> bool:
    return context.native is not None


def _fold_constant_norms(block: Block, context: PassContext) -> Block:
    return _fold_norms(block, _constants(block, context.weights, context.operators))


def _pack_weights(block: Block, context: PassContext) -> Block:
    assert context.native is not None
    return _pack(block, _constants(block, context.weights, context.operators), context.native)


FREEZE = Stage(
    "freeze",
    (
        Pass("fold_norms", _fold_constant_norms, when=inexact),
        Pass("pack_weights", _pack_weights, when=_has_kernels),
        Pass(
            "keep_layouts", lambda block, context: keep_layouts(block, context.operators), when=_has_kernels
        ),
        Pass(
            "absorb_followers",
            lambda block, context: absorb_followers(block, context.operators),
            when=_has_kernels,
        ),
        Pass("dead_code", lambda block, context: remove_dead_code(block, context.operators)),
    ),
)


def freeze(
    block: Block, weights: Iterable[Var], operators: Operators, exact: bool, native: Native | None
) -> tuple[Block, Block]:
    """Split a block into the main program and its constant program.

    Without `native` kernels, products stay with ATen.
    """
    weights = tuple(weights)
    block = FREEZE.run(block, PassContext(operators, exact=exact, native=native, weights=weights))
    constants = _constants(block, weights, operators)
    is_folded = [bool(op.results) and op.results[0] in constants for op in block.ops]
    early = [op for op, folded in zip(block.ops, is_folded, strict=True) if folded]
    late = [op for op, folded in zip(block.ops, is_folded, strict=True) if not folded]
    needed = {var for op in late for var in op.uses}
    made = tuple(var for op in early for var in op.results if var in needed)
    return Block((*block.params, *made), tuple(late), block.results), Block(block.params, tuple(early), made)


def _constants(block: Block, weights: tuple[Var, ...], operators: Operators) -> set[Var]:
    """Find the values that depend only on weights.

    A result never counts, since the caller may write to it.
    """
    aliases = aliases_in(block, operators)
    returned = set(aliases.roots_of(block.returned))
    found = set(filter(aliases.is_plain, weights))
    for op, facts in zip(block.ops, aliases.facts, strict=True):
        if not (op.is_kernel and facts.is_pure and found.issuperset(op.operands)) or _varies(op):
            continue
        is_private = returned.isdisjoint(aliases.roots_of(op.results))
        is_small = facts.is_view or op.name in _PREPARES or _bytes(op.results) <= _bytes(op.operands) + _SMALL
        if is_private and is_small and all(map(aliases.is_plain, op.results)):
            found.update(op.results)
    return found


def _varies(op: Op) -> bool:
    def symbolic(argument: Argument) -> bool:
        return any(map(symbolic, argument)) if type(argument) is tuple else is_symbolic(argument)

    types = [var.type for var in op.results]
    is_fixed = all(
        isinstance(item, TensorType) and item.is_static and item.device != "meta" for item in types
    )
    return not is_fixed or symbolic((*op.args, *op.kwargs.values()))


def _bytes(values: Iterable[Var]) -> int:
    """An expanded tensor counts for nothing, since its size says little about its memory."""
    return sum(var.tensor.bytes_at({}) for var in values if 0 not in var.tensor.strides)


def _fold_norms(block: Block, constants: set[Var]) -> Block:
    """Fold fixed batch norms into convolutions. Constants move to the front, to be defined in time."""
    reads = Counter([*(var for op in block.ops for var in op.uses), *block.returned])
    norms = {op.args[0]: op for op in block.ops if _is_fixed_norm(op, constants) and reads[op.args[0]] == 1}
    early = [op for op in block.ops if op.results and op.results[0] in constants]
    ops, skipped = list(early), set(early)
    for op in block.ops:
        if op.name in _CONVOLUTIONS and op.result in norms and _can_fold(op, norms[op.result], constants):
            norm, weight = norms[op.result], op.args[1]
            bias = tensor(weight.tensor.dtype, weight.tensor.shape[:1], weight.tensor.device)
            folded = (weight.with_type(dense(weight.tensor)), Var(f"{weight.name}.bias", bias))
            given = (*op.args[1:3], *norm.args[1:5], norm.args[7])
            ops.append(Op(FOLD_NORM, given, {}, folded, op.source, unpack=True))
            ops.append(Op(op.name, (op.args[0], *folded, *op.args[3:]), op.kwargs, norm.results, op.source))
            skipped.add(norm)
        elif op not in skipped:
            ops.append(op)
    return block.with_ops(ops)


def _is_fixed_norm(op: Op, constants: set[Var]) -> bool:
    return (
        op.name == "aten.batch_norm.default" and op.args[5] is False and constants.issuperset(op.operands[1:])
    )


def _can_fold(convolution: Op, norm: Op, constants: set[Var]) -> bool:
    """Return whether a norm can be folded into its convolution's weight.

    In bfloat16 the folded weight is rounded in place of the result. In float16 it could overflow.
    """
    weight, made = convolution.args[1].tensor, convolution.result.tensor
    return (
        constants.issuperset(convolution.operands[1:])
        and convolution.result not in constants
        and weight.dtype in ("float32", "float64", "bfloat16")
        and weight.rank == made.rank
        and made == norm.result.type
    )


def _pack(block: Block, constants: set[Var], native: Native) -> Block:
    ops: list[Op] = []
    for op in block.ops:
        builder, linear = Builder(op.source, ops), as_linear(op)
        if not op.results or op.results[0] in constants or _dtype_of(op) in native.outdone_in:
            ops.append(op)
        elif (
            linear
            and constants.issuperset(filter(None, linear[1:3]))
            and 2 * linear.columns >= native.panel_width
        ):
            packed = _panels(builder, linear.weight(builder), linear.bias, native)
            builder.define(op.result, PRODUCT, linear.input, *packed, None, "")
        elif _suits_convolve(op, native) and constants.issuperset(op.operands[1:]):
            _pack_convolution(op, builder, native)
        else:
            ops.append(op)
    return block.with_ops(ops)


def _dtype_of(op: Op) -> str | None:
    return getattr(op.results[0].type, "dtype", None)


def _suits_convolve(op: Op, native: Native) -> bool:
    return (
        op.name in _CONVOLUTIONS[:2]
        and (
            op.args[6] == 1 or _has_narrow_groups(op, native) or op.args[1].tensor.shape[0] >= 6 * op.args[6]
        )
        and are_alike((*op.operands, op.result))
        and op.result.tensor.rank == op.args[1].tensor.rank
        and is_dense(op.result.tensor)
    )


def _has_narrow_groups(convolution: Op, native: Native) -> bool:
    """Whether several fill a vector: see `cpp/groups.h`."""
    (columns, inputs, *_), groups = convolution.args[1].tensor.shape, convolution.args[6]
    is_part = inputs in (1, 2, 4) or (inputs == 8 and native.panel_width >= 64)
    return bool(groups > 1 and is_part and columns == inputs * groups)


def _pack_convolution(op: Op, builder: Builder, native: Native) -> None:
    data, weight, bias, *window, groups = op.args
    columns, channels, *kernel = weight.tensor.shape
    stride, padding, dilation = (item * len(kernel) if len(item) == 1 else item for item in window)
    is_small = (*kernel, *stride, *dilation) == (3, 3, 1, 1, 1, 1) and channels in _WINOGRAD_CHANNELS
    if is_small and groups == 1 and not _is_paired(weight, native):
        weight = builder.call(WINOGRAD, tensor("float32", (columns, channels, 4, 4)), weight)
    if groups == 1:
        packed = _panels(builder, weight, bias, native)
    else:
        apart = 1 if _has_narrow_groups(op, native) else groups
        packed = _panels(builder, weight, bias, native._replace(has_pairs=False), apart)
    builder.define(op.result, CONVOLVE, data, *packed, None, "", tuple(kernel), stride, padding, dilation)


def _is_paired(weight: Var, native: Native) -> bool:
    return native.has_pairs and weight.tensor.dtype == "bfloat16" and weight.tensor.shape[1] % 2 == 0


def _panels(
    builder: Builder, weight: Var, bias: Var | None, native: Native, groups: int = 1
) -> tuple[Var, Var]:
    columns, width, is_paired = weight.tensor.shape[0], native.panel_width, _is_paired(weight, native)
    shape = (groups * -(-columns // groups // width), weight.tensor.numel // columns, width)
    results = (
        weight.with_type(tensor("bfloat16" if is_paired else "float32", shape)),
        Var(f"{weight.name}.bias", tensor("float32", (columns,))),
    )
    builder.ops.append(
        Op(PANELS, (weight, bias, width, is_paired, groups), {}, results, builder.source, unpack=True)
    )
    return results
