"""The values that a frozen model's constant programs make from its weights.

They are made once, shared by all of the model's plans, and made again when a weight is replaced or written.
Torch does not count every write, as with `.data` or a fused optimizer, so the weights' memory is watched too.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from hashlib import sha256
from operator import is_
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lastuse.capture.state import metadata_of
from lastuse.devices.cpu.writes import MemoryWatch
from lastuse.engines import build_runner
from lastuse.internals import no_autocast, version_of
from lastuse.ir.nodes import Block, Function, Program, Var, map_variables
from lastuse.jit.changes import WriteWatch
from lastuse.ops.table import TorchOperators
from lastuse.passes.dead_code import remove_dead_code
from lastuse.passes.release import release

# Each value by how it was made. It stays for as long as a plan has it.
Shared: TypeAlias = WeakValueDictionary[Hashable, Tensor]
_TRUE_VIEWS = ("aten.permute.default", "aten.slice.Tensor", "aten.select.int", "aten.expand.default")


class Folded(NamedTuple):
    """A constant program's values, with the weights as they were then."""

    weights: list[Tensor]
    states: list[tuple[int, int]]
    watch: MemoryWatch | WriteWatch
    values: list[Tensor]

    @property
    def watch_addresses(self) -> tuple[int | None, ...]:
        """The addresses by which native code asks the `MemoryWatch` whether the weights are unchanged."""
        assert isinstance(self.watch, MemoryWatch)
        return self.watch.addresses

    def is_from(self, weights: list[Tensor], states: list[tuple[int, int]]) -> bool:
        """Return whether the values were made from these weights, as they are now."""
        return self.states == states and all(map(is_, self.weights, weights)) and self.watch.is_unchanged()


class Frozen:
    """The values that one plan's constant program makes, kept for as long as the weights are unchanged."""

    def __init__(self, program: Block, shared: Shared) -> None:
        self._program, self._shared = program, shared
        read = {var for op in program.ops for var in op.operands}
        self._places = [at for at, var in enumerate(program.params) if var in read]
        self._copied = _copied_params(program)
        self._made: Folded | None = None
        self._lock = threading.Lock()

    def values(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Return the values, which are the last inputs of the plan's function."""
        return self.current(inputs).values

    def current(self, inputs: Sequence[Any]) -> Folded:
        """Return the values with their weights. They are made again if a weight has changed."""
        weights = [inputs[at] for at in self._places]
        states = list(map(_state, weights))
        with self._lock:
            if self._made is None or not self._made.is_from(weights, states):
                self._made = None
                with torch.inference_mode(False), torch.no_grad(), no_autocast():
                    self._made = self._make(weights, states)
            return self._made

    @property
    def is_watched_natively(self) -> bool:
        """Whether native code can check the weights without Python."""
        return self._made is not None and isinstance(self._made.watch, MemoryWatch)

    def own_bytes(self, inputs: Sequence[Any]) -> int:
        """Return the bytes that the values take. Views of the weights take none."""
        storages = (tensor.untyped_storage() for tensor in self.values(inputs))
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        for at in self._places:
            sizes.pop(inputs[at].untyped_storage().data_ptr(), None)
        return sum(sizes.values())

    def _make(self, weights: list[Tensor], states: list[tuple[int, int]]) -> Folded:
        """Runs only what leads to values that no plan has yet."""
        program = self._program
        values = {program.params[at]: weight for at, weight in zip(self._places, weights, strict=True)}
        copied = {var: weight for var, weight in values.items() if var in self._copied}
        watched = list(copied.values())
        watch = MemoryWatch(watched) if MemoryWatch.can_watch(watched) else WriteWatch(watched, ordered=True)
        keys = self._keys(values, dict(zip(copied, watch.checksums, strict=True)))
        values |= {
            var: known for var in program.returned if (known := self._shared.get(keys[var])) is not None
        }
        params = tuple(program.params[at] for at in self._places)
        missing = tuple(var for var in program.returned if var not in values)
        rest = remove_dead_code(Block(params, program.ops, missing), TorchOperators(measure=False))
        function = release(Function("main", rest, frozenset(params)))
        run = build_runner(Program({"main": function}), "interp")
        values.update(zip(missing, run([values[var] for var in params], [0]), strict=True))
        return Folded(
            weights,
            states,
            watch,
            [self._shared.setdefault(keys[var], values[var]) for var in program.returned],
        )

    def _keys(self, weights: dict[Var, Tensor], checksums: dict[Var, Hashable]) -> dict[Var, Hashable]:
        keys: dict[Var, Any] = {
            var: (id(weight), _state(weight), metadata_of(weight), checksums.get(var))
            for var, weight in weights.items()
        }
        for op in self._program.ops:
            call = repr((op.name, map_variables((op.args, tuple(op.kwargs.items())), keys.__getitem__)))
            keys |= {var: sha256(f"{call}{place}".encode()).digest() for place, var in enumerate(op.results)}
        return keys


def _copied_params(program: Block) -> set[Var]:
    """Those from which a new tensor is made. A view needs no watching, since it follows its base."""
    sources: set[Var] = set()
    for op in reversed(program.ops):
        if op.name not in _TRUE_VIEWS or sources.intersection(op.results):
            sources.update(op.operands)
    return sources.intersection(program.params)


def _state(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), version_of(weight)
