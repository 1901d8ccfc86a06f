"""The captures of one model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lastuse.capture.capture import LOCK, Capture, Target, Ties, Varying, capture
from lastuse.capture.guards import ArgumentGuard, Measure, TensorKind, kinds, measures
from lastuse.capture.specs import Same, Spec, leaf_paths, parts_in
from lastuse.capture.symbols import FillsCache, NotSymbolic
from lastuse.capture.trees import Flattened, is_value
from lastuse.capture.variation import Variation
from lastuse.devices.settings import TorchSettings, torch_settings
from lastuse.internals import function_modes, saved_tensor_hooks
from lastuse.ir.sizes import Sizes
from lastuse.jit.payoff import Account, Payoff, Unprofitable
from lastuse.jit.plans import PlanKey, PlanSet
from lastuse.memory.limits import IN_FORCE
from lastuse.memory.room import room_to_capture
from lastuse.ops import registry
from lastuse.plan.policies import Decisions
from lastuse.support.progress import waiting
from lastuse.support.user_code import Origin, origin_of, warn

MOST_CAPTURES = 16
_MOST_KEYS = 64


class CallKey(NamedTuple):
    """What two calls must have in common for one capture to serve both. Guards check the rest."""

    spec: Spec
    kinds: tuple[TensorKind | None, ...]
    settings: TorchSettings
    declarations: int  # how often `register_op` had been called
    around: tuple[object, ...]  # the caller's own code that a capture would take in

    @staticmethod
    def of(spec: Spec, leaves: Sequence[Any]) -> CallKey:
        """Make the key of a call with these arguments, under torch's present settings."""
        return CallKey(spec, kinds(leaves), torch_settings(), registry.version(), _surroundings())


def _tensor_paths(key: CallKey) -> set[str]:
    return {path for leaf, path in leaf_paths(key.spec) if key.kinds[leaf]}


def _surroundings() -> tuple[object, ...]:
    """Torch function modes, with their plain attributes, and the hooks for what autograd saves."""
    found: list[object] = [getattr(hook, "__code__", type(hook)) for hook in saved_tensor_hooks()]
    for mode in function_modes():
        if origin_of(type(mode)) is not Origin.MACHINERY:
            found.append((type(mode), *(item for item in vars(mode).items() if is_value(item[1]))))
    return tuple(found)


@dataclass(eq=False)
class CacheEntry:
    """A capture, with the guard on its arguments and the plans that have been made of it."""

    key: CallKey
    capture: Capture
    guard: ArgumentGuard
    masks: tuple[int, ...] | None = None  # the positions of the padding masks; None until first looked for
    plans: dict[PlanKey, PlanSet] = field(default_factory=dict)
    # Of the last plan of each variant, by its hash. All captures with this key share them.
    decisions: dict[int, Decisions | None] = field(default_factory=dict)
    unfitting_bytes: int | None = None  # results of this size have not fitted under the limit
    account: Account = field(default_factory=Account)


class CaptureCache:
    """The captures of one target, the most recently used first."""

    def __init__(self, target: Target, dynamic: bool | None, is_bounded: bool) -> None:
        self.target, self._dynamic, self._is_bounded = target, dynamic, is_bounded
        self._entries: list[CacheEntry] = []  # replaced, never changed, so calls read it without the lock
        self.variation = Variation(dynamic, target.is_training)
        self._failures: Counter[CallKey] = Counter()  # of captures with variable sizes, by key
        self._payoff, self._has_warned = Payoff(), False
        self._change = ""  # why calls have stopped finding a capture; worked out once after each capture
        # Whether a call that takes these bytes in eager may run as Python, where a capture would not pay.
        self.may_give_up: Callable[[int], bool] = lambda _: False
        self.shared: dict[int, Spec] = {}  # arguments that the model reaches by itself too, by `id`
        self.count = 0

    @property
    def is_bounded(self) -> bool:
        """Whether its calls have a budget or a limit."""
        return self._is_bounded or bool(IN_FORCE)

    def has_other_structures(self, entry: CacheEntry) -> bool:
        """Whether some call has had its tensors in other places among its arguments than `entry`'s."""
        return any(_tensor_paths(other.key) != _tensor_paths(entry.key) for other in self._entries)

    def clear(self) -> None:
        """Forget all captures, and what has been learnt of the calls."""
        with LOCK:
            self._entries = []
            self.variation = Variation(self._dynamic, self.target.is_training)
            self._failures.clear()
            self.shared, self._payoff = {}, Payoff()

    def find(self, arguments: Flattened) -> tuple[CacheEntry, Sizes]:
        """A capture that holds for the call, made now if there is none, and the values of its symbols.

        Raises `Unprofitable` if there is none, one would not pay, and the call can do without.
        """
        leaves = arguments.leaves
        key, found = CallKey.of(arguments.spec, leaves), measures(leaves)
        for entry in self._entries:
            sizes = entry.guard.sizes(leaves, found) if entry.key == key else None
            if sizes is not None and entry.capture.state.is_untouched():
                return self._used(entry), sizes
        with LOCK:
            if not isinstance(known := self._checked(key, leaves, found), str):
                return known
            argument_bytes = sum([getattr(leaf, "nbytes", 0) for leaf in leaves])
            if not self._payoff.pays(argument_bytes):
                self._change = self._change or self._what_changes(key)
                self._give_up(known or self._change)
        # Room is never waited for under the lock, which a call that has room may need.
        with waiting("capturing the model"), room_to_capture(), LOCK:
            if not isinstance(known := self._checked(key, leaves, found), str):
                return known
            self.count, self._change = self.count + 1, ""
            with (account := Account(argument_bytes)).charged():
                entry, sizes = self._add(key, arguments, found)
            entry.account = self._payoff.add(account)
            return entry, sizes

    def _checked(
        self, key: CallKey, leaves: Sequence[Any], found: tuple[Measure, ...]
    ) -> tuple[CacheEntry, Sizes] | str:
        """A capture that holds although the model's state has been touched, or else what has changed."""
        reason = ""
        for entry in self._entries:
            if entry.key == key and (sizes := entry.guard.sizes(leaves, found)) is not None:
                if (change := entry.capture.state.change()) is None:
                    return self._used(entry), sizes
                reason = f"{change} keeps changing; keep it in a buffer, or pass it as a tensor"
        return reason

    def share(self, entry: CacheEntry, arguments: Flattened) -> bool:
        """Note the arguments that the model also reaches by itself, and return whether there are new ones.

        A copy would not do for such an object, so the call must then be taken apart again.
        """
        reached = entry.capture.state.reached
        if reached.isdisjoint(map(id, arguments.nodes)):
            return False
        items = [part.item for part in parts_in(arguments.spec) if isinstance(part, Same)]
        items += [node for node in arguments.nodes if id(node) in reached]
        self.shared = dict(list(self.shared.items())[-_MOST_KEYS:]) | {id(item): Same(item) for item in items}
        return True

    def _used(self, entry: CacheEntry) -> CacheEntry:
        entry.account.calls += 1
        if not self._entries or self._entries[0] is not entry:
            self._entries = [entry, *(other for other in self._entries if other is not entry)][:MOST_CAPTURES]
        return entry

    def _what_changes(self, key: CallKey) -> str:
        """Between the last calls and this one, with what the caller could do about it."""
        last = self._entries[0].key if self._entries else key
        if last == key and self._dynamic is False:
            return "its sizes keep changing; leave out dynamic=False, or pad to a few sizes"
        if last == key:
            return "its code fixes sizes or integers that keep changing; pad its inputs to a few sizes"
        if len(last.kinds) != len(key.kinds) or dict(leaf_paths(last.spec)) != dict(leaf_paths(key.spec)):
            return "its arguments keep changing in structure; call it on tensors, as on a padded batch"
        return "an argument that is no tensor keeps changing; pass a number that changes as a tensor"

    def _give_up(self, reason: str) -> None:
        if self.may_give_up(eager_bytes := self._payoff.eager_bytes):
            raise Unprofitable(reason, eager_bytes)
        if not self._has_warned:
            self._has_warned = True
            warn(f"lastuse has captured the model {self.count} times, mostly in vain: {reason}")

    def _add(
        self, key: CallKey, arguments: Flattened, found: tuple[Measure, ...]
    ) -> tuple[CacheEntry, Sizes]:
        if len(self._failures) > _MOST_KEYS:
            self._failures.clear()
        varying, ties = self.variation.observe(key, arguments)
        if varying and self._failures[key] < 2:
            try:
                entry = self._entry(key, arguments, varying, ties)
                if (sizes := entry.guard.sizes(arguments.leaves, found)) is not None:
                    return self._used(entry), sizes
                self._failures[key] += 1
            except NotSymbolic:
                self._failures[key] += 1
            except FillsCache:
                pass
        return self._used(self._entry(key, arguments, {}, ())), {}

    def _entry(self, key: CallKey, arguments: Flattened, varying: Varying, ties: Ties) -> CacheEntry:
        made = capture(self.target, arguments, varying, ties)
        guard = ArgumentGuard(made, arguments.leaves, self.is_bounded)
        decisions = next((entry.decisions for entry in self._entries if entry.key == key), {})
        return CacheEntry(key, made, guard, decisions=decisions)
