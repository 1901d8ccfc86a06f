"""The record that the audit attaches to each autograd node that saves something.

The node owns its record, and the record refers to no tensor and no node, so it changes no lifetime.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lastuse.diagnose.tensors import Node, storage_of
from lastuse.diagnose.unread.evidence import Site, Use
from lastuse.diagnose.unread.ledger import Role, Save, SaveLedger
from lastuse.diagnose.unread.reads import OperatorRunner, ReadTracker
from lastuse.internals import body_address, is_tracing, keeps_graph, never_compiled


class NodeRecord:
    """The audit's record of one autograd node.

    A node that is not `watched` runs as it would without the audit, and counts as reading everything.
    """

    def __init__(self, name: str, ledger: SaveLedger, run_operator: OperatorRunner, watched: bool) -> None:
        self.closed = False
        self._name = name
        self._ledger = ledger
        self._run_operator = run_operator
        self._watched = watched
        self._saves: list[Save] = []
        self._hooks: list[Any] = []
        self._watch: ReadTracker | None = None

    def add(self, site: Site, tensor: Tensor, role: Role, freed_by_backward: bool) -> None:
        """Note that the node has saved a tensor."""
        storage = storage_of(tensor)
        if storage is not None:
            save = Save(site, body_address(storage), weakref.ref(self), self._ledger.clock, freed_by_backward)
            self._saves.append(save)
            self._ledger.add(storage, role, save)

    def hook_into(self, node: Node) -> None:
        """Watch the backward of a built-in node."""
        self._hooks = [node.register_prehook(self._before), node.register_hook(self._after)]

    def close(self) -> None:
        """Stop watching, and take the hooks off."""
        self.closed = True
        for hook in self._hooks:
            hook.remove()

    def run_backward(self, backward: Callable[[], Any]) -> Any:
        """Run the backward of a Function that is written in Python."""
        watch = self._begin()
        if watch is None:
            result = backward()
        else:
            with watch.over_python():
                result = backward()
        self._finish(watch, result)
        return result

    @never_compiled
    def _before(self, gradients: Sequence[Tensor | None]) -> None:
        self._watch = self._begin()
        if self._watch is not None:
            self._watch.start()

    @never_compiled
    def _after(self, results: Sequence[Tensor | None], gradients: Sequence[Tensor | None]) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.stop()
        if any(gradient is not None for gradient in gradients):  # or else the node did no work
            self._finish(watch, results)

    def _begin(self) -> ReadTracker | None:
        self._ledger.clock += 1
        for save in self._saves:
            save.ran = True
        if not self._watched or is_tracing():
            return None
        return ReadTracker((save.storage_key for save in self._saves), self._run_operator)

    def _finish(self, watch: ReadTracker | None, results: object) -> None:
        if watch is not None:
            watch.note_result(results)
            if watch.blind_spot:
                self._ledger.evidence.unseen[
                    f"what {self._name} reads, because it uses {watch.blind_spot}"
                ] += 1
        released = not keeps_graph()
        for save in self._saves:
            save.use = (
                Use.DATA if watch is None else max(save.use or Use.NONE, watch.use_of(save.storage_key))
            )
            if released and save.freed_by_backward:
                save.released_at = self._ledger.clock
