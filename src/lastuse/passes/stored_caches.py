"""Keep a call's caches and other large results in a store, so that at most one is in memory at a time.

On the CPU, attention reads stored keys and values block by block. Any other call that reads a stored tensor
gets a copy, and one that writes it does so where it lies.

For example,

    def @main(%old: Tensor[(99, 512), float32], %new: Tensor[(1, 512), float32]) {
      let %keys: Tensor[(100, 512), float32] = lastuse.append(%old, %new, 0);
      let %other: Tensor[(100, 512), float32] = aten.mul.Tensor(%keys, 2);
      (%keys, %other)
    }

becomes, if `%old` is in a store,

      let %keys: Tensor[(100, 512), float32] = lastuse.append_in_store(%old, %new, 0);
      let %keys_1: Tensor[(100, 512), float32] = lastuse.read(%keys, float32);
      let %other: Tensor[(100, 512), float32] = aten.mul.Tensor(%keys_1, 2);
      let %other_1: Tensor[(100, 512), float32] = lastuse.put_in_store(%other);
      (%keys, %other_1)
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

from lastuse.analysis.aliases import Aliases
from lastuse.ir.attention import PLAIN
from lastuse.ir.builder import Builder, dense
from lastuse.ir.caches import (
    APPEND,
    APPEND_IN_STORE,
    BLOCKWISE_ATTENTION,
    DROP_PAGES,
    HAND_OVER,
    LEAST_BYTES,
    PUT_IN_STORE,
)
from lastuse.ir.devices import is_host
from lastuse.ir.fetching import READ
from lastuse.ir.nodes import Block, Name, Op, Var
from lastuse.ir.types import TensorType
from lastuse.passes.stage import PassContext
from lastuse.passes.views import RESHAPE


def keep_in_store(block: Block, arguments: Collection[Var], context: PassContext) -> Block:
    """Move the block's caches and large results to a store. `arguments` may be in one already."""
    aliases = Aliases(block, context.operators)
    stored, leaving = set(arguments), _leaving(block, aliases, context)
    returned = _with_their_bases(block, aliases)
    copies: dict[Var, Var] = {}
    ops: list[Op] = []
    for position, (op, facts) in enumerate(zip(block.ops, aliases.facts, strict=True)):
        builder, used = Builder(op.source, ops), [var for var in op.uses if var in stored]
        if op.name == APPEND:
            ops.append(replace(op, name=APPEND_IN_STORE))
            stored.add(op.result)
        elif op.name == HAND_OVER:
            ops.append(op.substitute(copies))
        elif not used or not op.is_kernel or facts.escapes:
            ops.append(op)
        elif facts.writes or (facts.is_view and _must_stay(op, aliases, returned)):
            ops.append(op)
            stored.update(op.results if facts.is_view and facts.views[0] in stored else ())
            for var in (var for var in facts.writes if var in stored):
                builder.do(DROP_PAGES, var)
        elif _is_blockwise(op, stored):
            builder.define(op.result, BLOCKWISE_ATTENTION, *op.args[:4], op.kwargs.get("scale"))
        else:
            ops.append(op.substitute(_read(used, builder)))
        for var in leaving.get(position, ()):
            copies[var] = builder.define(var.with_type(dense(var.tensor)), PUT_IN_STORE, var)
    results = tuple(copies.get(item, item) if isinstance(item, Var) else item for item in block.results)
    return Block(block.params, tuple(ops), results)


def _leaving(block: Block, aliases: Aliases, context: PassContext) -> dict[int, list[Var]]:
    """The results that can go to the store, by the position at which each is final."""
    returned = list(dict.fromkeys(block.returned))
    sharers = Counter(root for var in returned for root in aliases.roots(var))
    made = {var: at for at, op in enumerate(block.ops) if op.name != APPEND for var in op.results}
    handed_over = {op.args[2]: at for at, op in enumerate(block.ops) if op.name == HAND_OVER}
    found = defaultdict(list)
    for var in returned:
        type_, roots = var.type, aliases.roots(var)
        if not isinstance(type_, TensorType) or type_.depends_on_data or 0 in type_.strides:
            continue
        is_own = all(root in made and sharers[root] == 1 and not aliases.has_escaped(root) for root in roots)
        if is_own and var in made and type_.bytes_at(context.sizes) >= LEAST_BYTES:
            final = max([made[var], *(at for root in roots for at in aliases.writers.get(root, ()))])
            if final < handed_over.get(var, len(block.ops)):
                found[final].append(var)
    return found


def _with_their_bases(block: Block, aliases: Aliases) -> set[Var]:
    """Return the block's results, and all that those are views of."""
    found = set(block.returned)
    for op, facts in zip(reversed(block.ops), reversed(aliases.facts), strict=True):
        if not found.isdisjoint(op.results):
            found.update(facts.views)
    return found


def _must_stay(view: Op, aliases: Aliases, returned: Collection[Var]) -> bool:
    """Return whether a view is to be of the store itself, as it must for a write or for the caller.

    Otherwise a `reshape`, which may copy, is made of a copy in memory, and so is any view on a GPU.
    """
    base = view.args[0]
    is_needed = any(root in aliases.writers for root in aliases.roots(base))
    is_needed |= any(var in returned for var in view.results)
    return is_needed or (view.name != RESHAPE and is_host(base.tensor.device))


def _is_blockwise(op: Op, stored: Collection[Var]) -> bool:
    if op.name != PLAIN or op.args[4] != 0 or op.args[5] or op.args[0] in stored or op.args[3] in stored:
        return False
    query, key, value = (var.tensor for var in op.args[:3])
    if not is_host(query.device):  # a GPU's own kernel is faster, and one layer's keys have room
        return False
    has_heads = all(var.tensor.rank == 4 for var in op.operands if isinstance(var.type, TensorType))
    is_shared = op.kwargs.get("enable_gqa") or query.shape[1] == key.shape[1]
    return bool(has_heads and is_shared and key.shape == value.shape and key.shape[0] == query.shape[0])


def _read(used: list[Var], builder: Builder) -> dict[Var, Var]:
    return {
        var: builder.define(var.with_type(dense(var.tensor)), READ, var, Name(var.tensor.dtype))
        for var in used
        if 0 not in var.tensor.strides
    }
