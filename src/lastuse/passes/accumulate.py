"""Add sums to their totals term by term, so that no term is ever made whole beside its total.

`add_to(total, a + b)` becomes two additions, a view of the term becomes the opposite view of the total,
and a matrix product or an embedding's gradient is added by its own kernel. The scheduler then moves each
up to its term. Totals of reduced precision are left alone, since each addition would round them.

For example,

    def @main(%grad: Tensor[(8, 8), float32], %a: Tensor[(8, 4), float32], %b: Tensor[(4, 8), float32],
        %c: Tensor[(8, 8), float32]) {
      let %product: Tensor[(8, 8), float32] = aten.mm.default(%a, %b);
      let %sum: Tensor[(8, 8), float32] = aten.add.Tensor(%product, %c);
      lastuse.add_to(%grad, %sum);
      ()
    }

becomes

      lastuse.add_product(%grad, %a, %b);
      lastuse.add_to(%grad, %c);
      ()
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from lastuse.analysis.aliases import aliases_in
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Argument, Block, Op, Var
from lastuse.ir.operators import ADD_TO, WIDE, Operators
from lastuse.ir.types import TensorType, tensor
from lastuse.passes.views import PERMUTE, RESHAPE


def distribute_sums(block: Block, operators: Operators) -> Block:
    """Split each `add_to` of a sum into additions of its terms.

    Assumes that nothing reads a total between its definition and the additions to it.
    """
    aliases = aliases_in(block, operators)
    uses = Counter(
        [*(var for op in block.ops for var in (op.operands if op.is_kernel else op.uses)), *block.returned]
    )
    positions = {var: at for at, op in enumerate(block.ops) for var in op.results}
    placed: dict[int, list[Op]] = {}

    for position, op in enumerate(block.ops):
        if op.name != ADD_TO or op.args[0].tensor.dtype not in WIDE:
            continue
        # Each entry has a total, its term, and the views that make the total.
        pending = [(op.args[0], op.args[1], list[Op]())]
        while pending:
            total, term, views = pending.pop()
            source = block.ops[positions[term]] if term in positions else None
            builder = Builder((source or op).source, list(views))
            direct = None
            if source is not None and uses[term] == 1 and all(map(aliases.is_plain, (term, *source.uses))):
                if terms := _terms(total, source, builder):
                    pending += [(*item, builder.ops) for item in reversed(terms)]
                    continue
                direct = _direct_addition(total, source)
            name, operands = direct or (ADD_TO, (term,))
            builder.do(name, total, *operands, **op.kwargs)
            placed.setdefault(position, []).extend(builder.ops)
    ops = (item for position, op in enumerate(block.ops) for item in placed.get(position, (op,)))
    return block.with_ops(dict.fromkeys(ops))


def _terms(total: Var, source: Op, builder: Builder) -> list[tuple[Var, Var]]:
    """Split the addition of `source`'s result into pairs of a total and a term.

    The list may be empty.
    """
    type_ = total.tensor
    operands = [arg for arg in source.args if isinstance(arg, Var) and isinstance(arg.type, TensorType)]
    if source.name == "aten.add.Tensor" and source.kwargs.get("alpha", 1) == 1:
        alike = len(operands) == 2 and all(var.tensor.shape == type_.shape for var in operands)
        return [(total, var) for var in operands] if alike else []
    if source.name == "aten._to_copy.default" and source.result.tensor.dtype == type_.dtype:
        widens = (
            operands[0].tensor.dtype in ("bfloat16", "float16") and operands[0].tensor.device == type_.device
        )
        return [(total, operands[0])] if widens else []
    if source.name == PERMUTE:
        dims = tuple(source.args[1].index(dim) for dim in range(type_.rank))
        shape, strides = (tuple(values[dim] for dim in dims) for values in (type_.shape, type_.strides))
        view = TensorType(type_.dtype, shape, strides, type_.device)
        return [(builder.call(PERMUTE, view, total, dims), operands[0])]
    if source.name == RESHAPE and _only_adds_ones(type_, operands[0].tensor):
        view = tensor(type_.dtype, operands[0].tensor.shape, type_.device)
        return [(builder.call("aten.view.default", view, total, view.shape), operands[0])]
    return []


def _only_adds_ones(first: TensorType, second: TensorType) -> bool:
    """Return whether a reshape only adds or removes dimensions of size 1, and so is always a view."""
    return [size for size in first.shape if size != 1] == [size for size in second.shape if size != 1]


def _direct_addition(total: Var, source: Op) -> tuple[str, Sequence[Argument]] | None:
    """The kernel that adds the result of `source` to a total without making it, and its further arguments."""
    if len(source.results) != 1 or source.result.tensor.dtype != total.tensor.dtype:
        return None
    if source.name == "aten.mm.default":
        return "lastuse.add_product", source.args
    if source.name == "aten._grouped_mm.default" and _sums_over_tokens(source):
        return "lastuse.add_grouped_product", source.operands
    if source.name == "aten.embedding_dense_backward.default" and not source.args[4]:
        return "lastuse.add_rows", (source.args[0], source.args[1], source.args[3])
    return None


def _sums_over_tokens(product: Op) -> bool:
    """Whether a grouped product is of two matrices and their groups' ends, all in the result's dtype."""
    ranks, dtypes = zip(*((var.tensor.rank, var.tensor.dtype) for var in product.operands), strict=True)
    return ranks == (2, 2, 1) and dtypes[0] == dtypes[1] == product.result.tensor.dtype
