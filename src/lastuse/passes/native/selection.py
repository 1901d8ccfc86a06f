"""Select the native kernels, once the budget search has settled the size of every tile.

For example,

    def @main(%x: Tensor[(1, 2, 8, 4), float32]) {
      let %y: Tensor[(1, 2, 8, 4), float32] =
          aten.scaled_dot_product_attention.default(%x, %x, %x, none, 0.0, true);
      %y
    }

becomes

      let %y: Tensor[(1, 2, 8, 4), float32] = lastuse.attend(%x, %x, %x, none, 0, none, [0, 1, 2, 3]);
      %y
"""

from __future__ import annotations

from dataclasses import replace

from lastuse.analysis.profile import iteration, loop_bounds
from lastuse.ir.nodes import Block, Op
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes, evaluate
from lastuse.ir.types import channels_last, dense_strides
from lastuse.passes.native.formulas import are_alike
from lastuse.passes.native.fuse import fuse
from lastuse.passes.native.products import Native, absorb_followers, choose_products
from lastuse.passes.stage import Pass, PassContext, Stage

ATTEND, MAX_POOL = "lastuse.attend", "lastuse.max_pool"
_MANY_QUERIES, _DEEPEST_HEAD = 12, 256


def _inside(op: Op, context: PassContext) -> PassContext:
    if op.name != "for":
        return context
    count = min(loop_bounds(op, context.sizes))
    return replace(context, sizes=iteration(op, context.sizes, count))


def _choose_attention(block: Block, context: PassContext) -> Block:
    assert context.native is not None
    return block.with_ops(_attention(op, context.sizes, context.native) for op in block.ops)


def _choose_products(block: Block, context: PassContext) -> Block:
    assert context.native is not None
    return choose_products(block, context.sizes, context.native)


NATIVE = Stage(
    "native",
    (
        Pass("choose_attention", _choose_attention),
        Pass("choose_pooling", lambda block, _: block.with_ops(map(_pooling, block.ops))),
        Pass("choose_products", _choose_products),
        Pass("absorb_followers", lambda block, context: absorb_followers(block, context.operators)),
        Pass("fuse", lambda block, context: fuse(block, context.operators, context.sizes)),
    ),
    inside=_inside,
)


def use_native_kernels(block: Block, operators: Operators, sizes: Sizes, native: Native) -> Block:
    """Use native attention, pooling, products and fused formulas wherever they apply."""
    return NATIVE.run(block, PassContext(operators, sizes, native=native))


def _attention(op: Op, sizes: Sizes, native: Native) -> Op:
    if op.name == "lastuse.causal_attention":
        mask, offset, scale = None, *op.args[3:]
    elif op.name == "aten.scaled_dot_product_attention.default" and op.args[4] == 0:
        mask, offset, scale = op.args[3], 0 if op.args[5] else None, op.kwargs.get("scale")
    else:
        return op
    dtype = op.result.tensor.dtype
    if not are_alike(tensors := (*op.args[:3], op.result)) or any(var.tensor.rank != 4 for var in tensors):
        return op
    query, key, value, made = (var.tensor for var in tensors)
    _, heads, queries, depth = query.sizes_at(sizes)
    fits = (
        key.shape == value.shape
        and made.shape == query.shape
        and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
        and heads % evaluate(key.shape[1], sizes) == 0
        and made.order[3] == 3
        and made.has_strides(dense_strides(made.shape, made.order))
        and (mask is None or (mask.tensor.rank == 4 and mask.tensor.dtype in ("bool", "float32", dtype)))
    )
    is_faster = queries < _MANY_QUERIES or dtype not in native.outdone_in
    if not fits or not is_faster or depth > _DEEPEST_HEAD:
        return op
    return replace(op, name=ATTEND, args=(*op.args[:3], mask, offset, scale, made.order), kwargs={})


def _pooling(op: Op) -> Op:
    if op.name != "aten.max_pool2d.default" or op.args[5] or not are_alike((op.args[0], op.result)):
        return op
    made, (kernel, stride, *others) = op.result.tensor, op.args[1:5]
    is_channels_last = made.rank == 4 and made.has_strides(dense_strides(made.shape, channels_last(4)))
    if not is_channels_last or op.args[0].tensor.strides[1] != 1:
        return op
    window = (item * 2 if len(item) == 1 else item for item in (kernel, stride or kernel, *others))
    return replace(op, name=MAX_POOL, args=(op.args[0], *window))
