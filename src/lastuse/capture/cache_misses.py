"""Run on real tensors what a capture cannot undo: an import, or an `lru_cache` that misses.

An entry cannot be taken out of such a cache, so it must never get a stand-in. The cached function runs on
real tensors instead, and the capture reads its result as a constant. That moves its work ahead of the rest of
the call. Where this would show, the capture is refused, and a call that runs as Python fills the cache.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch

from lastuse.capture.containers import difference, entries
from lastuse.capture.effects import EffectTracker
from lastuse.capture.listening import Listener
from lastuse.capture.lru_caches import LruCache
from lastuse.capture.pause import tracing_paused
from lastuse.capture.placeholders import is_placeholder, leaves_in
from lastuse.capture.stand_ins import StandIn
from lastuse.capture.symbols import SYMBOLIC, FillsCache
from lastuse.capture.tracing import Tracer
from lastuse.errors import CaptureError
from lastuse.internals import TorchDispatchMode, pytree, schema_of
from lastuse.ir.nodes import Op
from lastuse.ops.facts import draws, facts
from lastuse.support.user_code import Origin


class CacheMisses:
    """The handler of one run's cache misses and imports."""

    def __init__(self, tracer: Tracer, tracker: EffectTracker, listener: Listener) -> None:
        self._tracer, self._tracker, self._listener = tracer, tracker, listener

    def begin(self, cache: LruCache, frame: FrameType) -> AbstractContextManager[None] | None:
        """Give the context in which the cached function that `frame` has entered must run, or None to trace
        it.
        """
        tracer, reads = self._tracer, self._listener.reads
        if not tracer.has_data:
            cache.has_traced_misses = True
            return None
        key = list(leaves_in(_arguments(frame), reads.has_reached))
        tensors = [leaf for leaf in key if type(leaf) is StandIn]
        if tensors and (cache.origin is Origin.LIBRARY or not all(item.is_input for item in tensors)):
            cache.has_tensor_keys = True  # a tensor that is new in each call misses in eager too
            return None
        if any(type(leaf) in SYMBOLIC for leaf in key) or (
            cache.is_full and tracer.functions.log is not None
        ):
            self._listener.refuse(FillsCache(f"the model looks up a number that varies in {cache.path}"))
        if any(map(is_placeholder, key)):
            self._refuse(cache, "under a key that comes from an argument's tensor")
        try:
            self._tracker.changes()
        except CaptureError as refusal:
            self._listener.refuse(refusal)
        return self._filling(cache)

    @contextmanager
    def for_real(self) -> Iterator[None]:
        """Run code that runs once in a process, on real tensors, and keep what it changes."""
        reads = self._listener.reads
        baselines = [*self._tracker.baselines(), *reads.baselines()]
        at_start = [entries(container) for container, _ in baselines]
        with tracing_paused():
            yield
        for (container, baseline), before in zip(baselines, at_start, strict=True):
            changed, removed = difference(before, entries(container))
            baseline.update(changed)
            for key in removed:
                baseline.pop(key, None)
            if changed:
                reads.follow_changes(baseline, changed.keys())
        reads.caches.catch_up()

    @contextmanager
    def _filling(self, cache: LruCache) -> Iterator[None]:
        with self.for_real(), _Checking(lambda *call: self._check(cache, *call)):
            yield

    def end(self, cache: LruCache, result: Any) -> None:
        """Check the `result` that the function is about to return to its cache, and guard it."""
        reads = self._listener.reads
        if any(map(is_placeholder, leaves_in(result, reads.has_reached))):
            self._refuse(cache, "from a tensor of the same call")
        reads.cached(cache, [result])

    def _check(self, cache: LruCache, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        recorder = self._tracer.recorder
        for leaf in pytree.tree_leaves((args, kwargs)):
            state = recorder.stand_ins.get(id(leaf))
            if is_placeholder(leaf) or (state is not None and state.root in recorder.written):
                self._refuse(cache, "from a tensor of the same call")
        if schema_of(op).is_mutable and args and id(args[0]) in recorder.stand_ins:
            self._refuse(cache, "by a function that changes the model")
        if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
            if any(map(_may_draw, recorder.ops)):
                self._refuse(cache, "with a random draw that follows others")
            if cache.is_full:
                self._refuse(cache, "with a random draw that takes the place of another")

    def _refuse(self, cache: LruCache, how: str) -> NoReturn:
        self._listener.refuse(
            CaptureError(f"the model fills the cache of {cache.path} {how}; an eager call must fill it first")
        )


class _Checking(TorchDispatchMode):
    """A mode that shows each call of an operator to `check`, and then makes it."""

    def __init__(self, check: Callable[..., None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._check(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Dynamo is off already."""
        return False


def _may_draw(op: Op) -> bool:
    return not op.is_kernel or draws(op) or facts(op).opaque


def _arguments(frame: FrameType) -> list[Any]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    return [values[name] for name in (*names, rest, keywords) if name is not None]
