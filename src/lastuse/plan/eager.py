"""An estimate of the working memory that eager PyTorch needs for the same call.

It plays the captured operations in their order, each with a new result and its modelled scratch. A storage
lives until its last use or until Python and autograd let go of its last view, whichever is later.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from lastuse.analysis.profile import Estimator
from lastuse.ir.devices import is_host
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators, is_attention
from lastuse.ir.recurrent import forward_and_backward, saved_bytes
from lastuse.ir.sizes import Sizes
from lastuse.ir.types import is_tensor
from lastuse.passes.attention import capture_artefacts
from lastuse.passes.losses import split_cross_entropy
from lastuse.passes.pipeline import as_eager, canonicalise

_HEAP_BLOCK_BYTES = 32 << 20  # glibc maps a larger block by itself, and gives it back when it is freed
_HOLES = 0.4  # in its heap, as a share of the most that is alive there; from measurements


@dataclass(frozen=True)
class Recording:
    """A call as eager runs it. `held` has, for each variable, the operations run before Python frees it."""

    block: Block
    held: Mapping[Var, int] = field(default_factory=dict)
    gradients: int = 0  # so many of the last results are gradients
    update_bytes: int = 0  # the temporaries of the optimizer's step


@dataclass(frozen=True)
class EagerUse:
    """Eager's working memory: the bytes by kind at its peak, and the total during each operation."""

    kinds: Mapping[str, int]
    levels: tuple[int, ...] = ()
    malloc_bytes: int = 0  # what has been freed, and is still in the process

    @property
    def peak_bytes(self) -> int:
        """The total at the peak."""
        return sum(self.kinds.values())


# The masks and repeated heads that only a capture makes, as None, and attention as eager calls it.
Artefacts = Mapping[Var, Op | None]


def undo_capture(block: Block, operators: Operators, ones: Iterable[Var]) -> tuple[Block, Artefacts]:
    """Canonicalise a block and undo what capture made worse. Also returns the values that eager lacks.

    `ones` are inputs that hold nothing but ones.
    """
    captured = canonicalise(block, operators)
    restored = as_eager(captured, operators, ones)
    calls = {op.results[0]: op for op in restored.ops if is_attention(op) and op.results}
    gone = capture_artefacts(captured, restored, operators) if calls else ()
    return restored, {**calls, **dict.fromkeys(gone)}


def eager_use(
    recording: Recording, operators: Operators, sizes: Sizes, given: Iterable[Var], artefacts: Artefacts
) -> EagerUse:
    """Estimate eager's working memory for a recorded call. `given` are the inputs that the call frees."""
    return _Replay(recording, operators, sizes, given, artefacts).use()


class _Replay:
    """A simulation of eager PyTorch's allocations over a recording."""

    def __init__(
        self,
        recording: Recording,
        operators: Operators,
        sizes: Sizes,
        given: Iterable[Var],
        artefacts: Artefacts,
    ) -> None:
        self._recording, self._operators, self._sizes = recording, operators, sizes
        self._estimator = Estimator(operators)
        block = recording.block
        self._artefacts = artefacts
        self._roots: dict[Var, tuple[Var, ...]] = {var: (var,) for var in given}
        self._born = dict.fromkeys(self._roots, -1)
        self._ends = dict.fromkeys(self._roots, 0)  # the operations that have run when a storage is freed
        for position, op in enumerate(block.ops):
            self._play(position, op)
        self._keep(block.returned, len(block.ops) + 1)

    def _storage(self, values: Iterable[Var]) -> tuple[Var, ...]:
        return tuple(dict.fromkeys(root for var in values for root in self._roots.get(var, ())))

    def _keep(self, values: Iterable[Var], end: int) -> None:
        for root in self._storage(values):
            self._ends[root] = max(self._ends[root], end)

    def _is_artefact(self, op: Op) -> bool:
        return bool(op.results) and self._artefacts.get(op.results[0], op) is None

    def _play(self, position: int, op: Op) -> None:
        """An artefact takes no memory, and keeps alive what eager would hold in its place."""
        self._keep(op.uses, position + 1)
        facts = self._operators.facts(op) if op.is_kernel else None
        for var in (var for var in op.results if is_tensor(var.type)):
            if self._is_artefact(op):
                self._roots[var] = self._storage(op.operands)
            elif facts and not facts.allocates:
                self._roots[var] = self._storage(facts.views)
            else:
                self._roots[var], self._born[var], self._ends[var] = (var,), position, position + 1
            self._keep([var], self._recording.held.get(var, 0))

    def _scratch(self, op: Op) -> int:
        if self._is_artefact(op):
            return 0
        op = (op.results and self._artefacts.get(op.results[0])) or op
        parts = split_cross_entropy(Block((), (op,), op.results))
        if op.is_kernel and len(parts.ops) == 1:
            return self._operators.scratch(op, self._sizes)
        inside = self._estimator.peak(parts, self._sizes)
        return max(inside - sum(self._operators.held_bytes(var, self._sizes) for var in op.results), 0)

    def use(self) -> EagerUse:
        """Add up the bytes alive at each operation, and at the optimizer's step after the last."""
        ops = self._recording.block.ops
        size = {root: self._operators.held_bytes(root, self._sizes) for root in self._born}
        changes = self._changes(size)
        for forward, backward in forward_and_backward(self._recording.block):
            changes[forward] += (saved := saved_bytes(ops[backward], self._sizes))
            changes[backward] -= saved  # from here on it counts as scratch
        scratch = [*map(self._scratch, ops), self._recording.update_bytes]
        levels = tuple(alive + extra for alive, extra in zip(accumulate(changes), scratch, strict=False))
        peak = levels.index(max(levels))
        kinds = {**self._kept_at(peak), "scratch": scratch[peak]}
        kinds["activations"] = levels[peak] - sum(kinds.values())
        if kinds["activations"] < 0:  # results have taken the place of inputs that were freed
            kinds["results"] += kinds["activations"]
            kinds["activations"] = 0
        return EagerUse(kinds, levels, self._malloc_bytes(size))

    def _changes(self, size: Mapping[Var, int]) -> list[int]:
        """What these storages add to the bytes that are alive, at each operation."""
        changes = [0] * (len(self._recording.block.ops) + 2)
        for root in size:
            changes[self._ends[root]] -= size[root]
            if self._born[root] >= 0:
                changes[self._born[root]] += size[root]
        return changes

    def _malloc_bytes(self, size: Mapping[Var, int]) -> int:
        """Estimate what `malloc` keeps: holes, and a top that is trimmed only past twice the largest
        block.
        """
        in_heap = {
            root: size[root]
            for root in size
            if size[root] < _HEAP_BLOCK_BYTES and is_host(root.tensor.device)
        }
        most = max(accumulate(self._changes(in_heap), initial=0))
        return int(_HOLES * most) + 2 * max(in_heap.values(), default=0)

    def _kept_at(self, position: int) -> dict[str, int]:
        """The bytes by then made that outlive the call."""
        block = self._recording.block
        gradients = set(self._storage(block.results[len(block.results) - self._recording.gradients :]))
        kinds = {"gradients": 0, "results": 0}
        for root in self._storage(block.returned):
            if 0 <= self._born[root] <= position:
                kinds["gradients" if root in gradients else "results"] += self._operators.held_bytes(
                    root, self._sizes
                )
        return kinds
