"""Rewrite the operators that torch emits only on a GPU into forms that the other passes know.

Assumes canonical views. A kernel with a backward is rewritten together with it, and only if nothing else
reads what forward saves for it.

For example,

    def @main(%x: Tensor[(8,), float32, device="cuda:0"]) {
      let %y: Tensor[(8,), float32] = aten._to_copy.default(%x, device="cpu", non_blocking=true);
      %y
    }

becomes

      let %y: Tensor[(8,), float32] = aten._to_copy.default(%x, device="cpu", non_blocking=false);
      %y
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from lastuse.ir.attention import FUSED, FUSED_BACKWARD
from lastuse.ir.builder import Builder
from lastuse.ir.devices import is_host
from lastuse.ir.nodes import Block, Op, Var, map_blocks
from lastuse.ir.sizes import same
from lastuse.ir.types import tensor


class _Signature(NamedTuple):
    """Where one of torch's attention kernels has its arguments and results."""

    kernel: str
    mask: int | None
    dropout: int  # the causal flag follows it
    state: int  # among the results, the first of the generator's two tensors
    out: int  # among backward's arguments; the log-sum-exp follows it


_ATTENTION = {
    "aten._scaled_dot_product_flash_attention.default": _Signature("flash", None, 3, 6, 4),
    "aten._scaled_dot_product_efficient_attention.default": _Signature("efficient", 3, 5, 2, 5),
    "aten._scaled_dot_product_cudnn_attention.default": _Signature("cudnn", 3, 5, 6, 4),
}
_WANTED_GRADIENTS = 10  # among the arguments of the efficient kernel's backward
_BATCH_NORMS = ("aten.cudnn_batch_norm.default", "aten.miopen_batch_norm.default")
_NORM_BACKWARD = "aten.native_batch_norm_backward.default"
_COPIES = ("aten._to_copy.default", "aten.copy_.default", "aten.copy.default")


def unify_attention(block: Block) -> Block:
    """Replace CUDA's three fused attentions by the two operators of `ir.attention`, which call them."""
    if not any(op.name in _ATTENTION for op in block.ops):
        return block
    producers = {var: op for op in block.ops for var in op.results}

    def rewrite(forward: Op, backwards: list[Op]) -> dict[Op, Op]:
        if any(op.name != _backward_of(forward) for op in backwards):
            return {}
        fused = _attention(forward, producers)
        signature = _ATTENTION[forward.name]
        return {forward: fused, **{op: _attention_backward(op, fused, signature) for op in backwards}}

    return _rewrite_pairs(block, dict.fromkeys(_ATTENTION, rewrite))


def plain_batch_norm(block: Block) -> Block:
    """Replace cuDNN's and MIOpen's batch norm by torch's own, which accepts tiles with gaps.

    The results differ only in rounding.
    """
    if not any(op.name in _BATCH_NORMS for op in block.ops):
        return block
    return _rewrite_pairs(block, dict.fromkeys(_BATCH_NORMS, _batch_norm))


def define_saved_statistics(block: Block) -> Block:
    """Give a fixed batch norm's backward the empty statistics that a GPU's kernel wants in place of none.

    Runs after tiling, whose rule would cut them by channel.
    """
    ops: list[Op] = []
    for op in block.ops:
        if op.blocks:
            op = map_blocks(op, define_saved_statistics)
        elif op.name == _NORM_BACKWARD and op.args[5] is None and not is_host(op.args[1].tensor.device):
            data = op.args[1].tensor
            type_ = tensor("float64" if data.dtype == "float64" else "float32", (0,), data.device)
            empty = Builder(op.source, ops).allocate(Var("unsaved", type_))
            op = op.with_arg(5, empty).with_arg(6, empty)
        ops.append(op)
    return block.with_ops(ops)


def wait_for_downloads(block: Block) -> Block:
    """Make each copy to the host blocking. A model's own wait is no operation, so capture loses it."""
    return block.with_ops(_blocking(op) if op.name in _COPIES else op for op in block.ops)


def _rewrite_pairs(block: Block, rewrites: Mapping[str, Callable[[Op, list[Op]], dict[Op, Op]]]) -> Block:
    """Each rewrite gets a forward call and those that read its results beyond the first."""
    readers: dict[Var, list[Op]] = defaultdict(list)
    for op in block.ops:
        for var in op.uses:
            readers[var].append(op)
    returned, replaced = set(block.returned), dict[Op, Op]()
    for op in block.ops:
        if op.name in rewrites and returned.isdisjoint(op.results[1:]):
            backwards = dict.fromkeys(reader for var in op.results[1:] for reader in readers[var])
            replaced.update(rewrites[op.name](op, list(backwards)))
    return block.with_ops(replaced.get(op, op) for op in block.ops)


def _backward_of(forward: Op) -> str:
    return forward.name.replace(".default", "_backward.default")


def _attention(op: Op, producers: dict[Var, Op]) -> Op:
    signature, query = _ATTENTION[op.name], op.args[0].tensor
    mask = None if signature.mask is None else op.args[signature.mask]
    if mask is not None and signature.kernel == "efficient":
        mask = _unprepared(mask, producers)
    dropout, is_causal = op.args[signature.dropout : signature.dropout + 2]
    args = (*op.args[:3], mask, dropout, is_causal, op.kwargs.get("scale"), signature.kernel)
    total = Var("logsumexp", tensor("float32", query.shape[:3], query.device))
    state = op.results[signature.state : signature.state + 2] if dropout else ()
    return Op(FUSED, args, {}, (op.results[0], total, *state), op.source, unpack=True)


def _unprepared(mask: Var, producers: dict[Var, Op]) -> Var:
    """The mask before torch padded its rows and expanded it, which the fused call does for itself."""

    def source(var: Var, name: str) -> Op | None:
        op = producers.get(var)
        return op if op is not None and op.name == name else None

    if (expand := source(mask, "aten.expand.default")) and expand.args[0].tensor.rank >= 2:
        mask = expand.args[0]
    cut = source(mask, "aten.slice.Tensor")
    pad = cut and source(cut.args[0], "aten.constant_pad_nd.default")
    if not cut or not pad or len(pad.args[1]) != 2 or pad.args[1][0] != 0 or cut.args[2] not in (0, None):
        return mask
    unpadded: Var = pad.args[0]
    is_undone = cut.args[4] == 1 and all(map(same, unpadded.tensor.shape, mask.tensor.shape))
    return unpadded if is_undone else mask


def _attention_backward(op: Op, forward: Op, signature: _Signature) -> Op:
    mask, *options = forward.args[3:]
    _, total, *state = forward.results
    of_mask = signature.kernel == "efficient" and mask is not None and bool(op.args[_WANTED_GRADIENTS][3])
    args = (*op.args[:4], mask, op.args[signature.out], total, *options, tuple(state), of_mask)
    return Op(FUSED_BACKWARD, args, {}, op.results[: 3 + of_mask], op.source, unpack=True)


def _batch_norm(forward: Op, backwards: list[Op]) -> dict[Op, Op]:
    """With fixed statistics the saved ones are empty, and autograd has chosen torch's own backward."""
    is_training = forward.args[5]
    expected = _backward_of(forward) if is_training else _NORM_BACKWARD
    if any(op.name != expected for op in backwards):
        return {}
    if not is_training:
        plain = Op("aten.batch_norm.default", (*forward.args, True), {}, forward.results[:1], forward.source)
        return {forward: plain, **{op: op.with_arg(5, None).with_arg(6, None) for op in backwards}}
    replaced = {forward: replace(forward, name="aten.native_batch_norm.default", results=forward.results[:3])}
    for op in backwards:
        data, grad, *statistics, epsilon = op.args[:8]  # cuDNN has a reserve besides
        replaced[op] = replace(
            op, name=_NORM_BACKWARD, args=(grad, data, *statistics, True, epsilon, (True,) * 3)
        )
    return replaced


def _blocking(op: Op) -> Op:
    target = op.args[0] if op.name != "aten._to_copy.default" else op.result
    if not is_host(getattr(target.type, "device", "")):
        return op
    if op.kwargs.get("non_blocking"):
        return replace(op, kwargs={**op.kwargs, "non_blocking": False})
    return op.with_arg(2, False) if op.args[2:] == (True,) else op
