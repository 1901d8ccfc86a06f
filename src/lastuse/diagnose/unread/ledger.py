"""Following each saved storage to its death, to learn how many bytes an unread save really costs.

The ledger holds storages weakly. Time is a counter that ticks at each call and each backward node,
so "the storage died as the graph let go" is "it died in the tick of the release".
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate

from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from lastuse.diagnose.tensors import node_of
from lastuse.diagnose.unread.evidence import Evidence, Fault, Owner, Site, Use
from lastuse.internals import base_of

_MOST_SPANS = 20_000


class Role(IntEnum):
    """What a storage is to the graph. A higher role overrides a lower one."""

    INTERNAL = 0  # has no history, and was made inside the call that saved it, as a dropout mask is
    INPUT = 1  # has no history, and came from the caller: a batch, a buffer
    ACTIVATION = 2
    WEIGHT = 3


def role_of(tensor: Tensor, otherwise: Role) -> Role:
    """Say whether a tensor is a weight, and else give it the role `otherwise`."""
    base = tensor if base_of(tensor) is None else base_of(tensor)
    if node_of(base) is not None:
        return Role.ACTIVATION
    return Role.WEIGHT if base.requires_grad or isinstance(base, Parameter) else otherwise


@dataclass(eq=False)
class Save:
    """One node's hold on one storage. `use` is None until a backward call of the node has been judged."""

    site: Site
    storage_key: int
    keeper: weakref.ref[object]
    saved_at: int
    freed_by_backward: bool
    released_at: int | None = None
    ran: bool = False
    use: Use | None = None

    def is_holding(self) -> bool:
        """Whether the node still keeps the storage alive."""
        return self.released_at is None and self.keeper() is not None

    def is_needed(self) -> bool:
        """Whether backward has read the data, or may have."""
        return self.ran and self.use in (None, Use.DATA)

    def fault(self) -> Fault:
        """Why the save is a finding, if it was not needed."""
        return Fault.UNREAD if self.ran else Fault.NO_BACKWARD


@dataclass(eq=False)
class _StorageEntry:
    """The ledger's entry for one storage, with the saves that hold it."""

    watcher: weakref.ref[UntypedStorage]
    bytes: int
    role: Role
    saves: list[Save] = field(default_factory=list)
    prune_at: int = 16


class SaveLedger:
    """The record of which nodes hold each saved storage, and for how long."""

    def __init__(self) -> None:
        self.evidence = Evidence()
        self.clock = 0
        self._accounts: dict[int, _StorageEntry] = {}
        self._changes: defaultdict[tuple[Site, Fault], list[tuple[int, int]]] = defaultdict(list)

    def add(self, storage: UntypedStorage, role: Role, save: Save) -> None:
        """Note that a node has saved a storage."""
        key = save.storage_key
        if key not in self._accounts:
            watcher = weakref.ref(storage, lambda _: self._settle(key, died=True))
            self._accounts[key] = _StorageEntry(watcher, storage.nbytes(), role)
        account = self._accounts[key]
        account.role = max(account.role, role)
        account.saves.append(save)
        if account.role is not Role.ACTIVATION and len(account.saves) >= account.prune_at:
            self._prune(account)

    def close(self) -> None:
        """Settle the storages that are still alive when the audit ends."""
        for key in list(self._accounts):
            self._settle(key, died=False)
        for outcome in list(self._changes):
            self._fold(outcome)

    def _prune(self, account: _StorageEntry) -> None:
        """Weights and data sets are saved at every step; a save that they have outlived cost nothing."""
        saves, account.saves = account.saves, []
        for save in saves:
            if save.is_holding():
                account.saves.append(save)
            else:
                self._count(save)
        account.prune_at = 2 * len(account.saves) + 16

    def _settle(self, key: int, died: bool) -> None:
        account = self._accounts.pop(key, None)
        if account is None:
            return
        for save in account.saves:
            self._count(save)
        if account.role is Role.WEIGHT or any(save.is_needed() for save in account.saves):
            return
        holding = any(save.is_holding() for save in account.saves)
        if died:
            graph_was_last = holding or any(save.released_at == self.clock for save in account.saves)
        else:
            graph_was_last = holding and account.role is not Role.INPUT
        if account.saves and (graph_was_last or account.role is Role.ACTIVATION):
            self._charge(account.saves[0], account.bytes, also_held=not graph_was_last)

    def _count(self, save: Save) -> None:
        if save.use is Use.DATA:
            self.evidence.read_scopes.add(save.site.scope)
        elif not save.is_needed():
            tally = self.evidence.tally(save.site, save.fault())
            tally.count += 1
            # PyTorch's formulas ask for sizes in C++, where nothing can see them do it.
            least = Use.SHAPE if save.site.owner is Owner.TORCH else Use.NONE
            tally.use = max(tally.use, save.use or least)

    def _charge(self, save: Save, size: int, also_held: bool) -> None:
        key = (save.site, save.fault())
        self.evidence.tally(*key).also_held |= also_held and save.ran
        end = self.clock if save.released_at is None else save.released_at
        self._changes[key] += [(2 * save.saved_at, size), (2 * end + 1, -size)]
        if len(self._changes[key]) > 2 * _MOST_SPANS:
            self._fold(key)

    def _fold(self, key: tuple[Site, Fault]) -> None:
        """A site's bytes are the most that it held at once: layers add up, and steps do not."""
        peak = max(accumulate(change for _, change in sorted(self._changes.pop(key))))
        tally = self.evidence.tally(*key)
        tally.bytes = max(tally.bytes, peak)
