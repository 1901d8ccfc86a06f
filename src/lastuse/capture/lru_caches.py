"""The `functools.lru_cache` functions that a run can reach: when one misses, and what a capture rests on."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from lastuse.capture.natives import Watch
from lastuse.capture.placeholders import holds_placeholder, is_module, leaves_in
from lastuse.support.user_code import Origin, origin_of


@dataclass(eq=False)
class LruCache:
    """One cached function. If it is bounded, its entries can be removed only all together."""

    function: Any
    path: str
    origin: Origin
    at_first: Any  # its `cache_info` when the run reached it
    misses: int  # that have been dealt with
    has_traced_misses: bool = False  # it ran on stand-ins, under a key that a later call could have too
    has_tensor_keys: bool = False  # it ran on stand-ins, one of which is in the key

    @property
    def is_full(self) -> bool:
        """Whether the next miss will push an entry out."""
        info = self.function.cache_info()
        return bool(info.currsize == info.maxsize)

    def results(self) -> list[Any]:
        """List what it holds. A bounded one shows its keys too."""
        *linked, table = self._referents()
        return list(table.values()) if self.at_first.maxsize is None else linked

    def remove_placeholders(self, can_be_found: bool) -> None:
        """Remove the entries that hold placeholders.

        Entries that no later call can find are not worth the loss of a bounded cache's older ones.
        """
        if self.at_first.maxsize is None:
            table = self._referents()[-1]
            for key in [entry[0] for entry in list(table.items()) if holds_placeholder(entry, is_module)]:
                del table[key]
        elif can_be_found or not self.at_first.currsize:
            self.function.cache_clear()
            self.misses = 0

    def _referents(self) -> list[Any]:
        """The keys and results that a bounded one has in its list, and then the table of any."""
        wrapped = self.function.__wrapped__
        return list(takewhile(lambda item: item is not wrapped, gc.get_referents(self.function)))


class LruCaches:
    """The caches that a run has reached. `by_code` has them by the `id` of the code that a miss enters."""

    def __init__(self) -> None:
        self.by_code: dict[int, list[LruCache]] = {}
        self._all: list[LruCache] = []

    def add(self, function: Any, path: str) -> LruCache | None:
        """Register a cached function. It gives None for one that keeps nothing, or nothing of a model's."""
        info, entered = function.cache_info(), _entered_function(function.__wrapped__)
        origin = origin_of(getattr(function, "__module__", None) or "")
        if entered is not None and origin is Origin.MACHINERY:
            origin = origin_of(entered)
        if info.maxsize == 0 or (entered is not None and origin is Origin.MACHINERY):
            return None
        self._all.append(cache := LruCache(function, path, origin, info, info.misses))
        if entered is not None:
            self.by_code.setdefault(id(entered.__code__), []).append(cache)
        return cache

    def missed(self, code: types.CodeType) -> LruCache | None:
        """The cache that has just called `code`, if it was not called directly."""
        for cache in self.by_code[id(code)]:
            if (misses := cache.function.cache_info().misses) != cache.misses:
                cache.misses = misses
                return cache
        return None

    def catch_up(self) -> None:
        """Take note of the misses inside a call on real tensors."""
        for cache in self._all:
            cache.misses = cache.function.cache_info().misses

    def remove_placeholders(self) -> str | None:
        """Clean all caches. It returns the name of one that the run filled with placeholders unnoticed."""
        unnoticed = None
        for cache in self._all:
            misses = cache.function.cache_info().misses
            if misses == cache.at_first.misses:
                continue
            if cache.has_tensor_keys:
                cache.remove_placeholders(can_be_found=cache.has_traced_misses)
            elif holds_placeholder(cache.results(), is_module):
                if misses != cache.misses and not cache.has_traced_misses:
                    unnoticed = cache.path
                cache.remove_placeholders(can_be_found=misses != cache.misses or cache.has_traced_misses)
        return unnoticed

    def watches(self) -> Iterator[Watch]:
        """Yield a watch for each cache that the run used, if that is the user's or has tensors."""
        for cache in self._all:
            is_used = cache.function.cache_info() != cache.at_first and not cache.has_tensor_keys
            if not is_used or not (results := cache.results()):
                continue
            tensors = (leaf for leaf in leaves_in(results, is_module) if isinstance(leaf, torch.Tensor))
            if cache.origin is not Origin.LIBRARY or next(tensors, None) is not None:
                yield Watch.of(f"the cache of {cache.path}", partial(_still_has, cache, results))


def _still_has(cache: LruCache, results: list[Any]) -> bool:
    return set(map(id, results)) <= set(map(id, cache.results()))


def _entered_function(wrapped: Any) -> types.FunctionType | None:
    """The Python function that a call of `wrapped` enters first."""
    if isinstance(wrapped, partial):
        return _entered_function(wrapped.func)
    if isinstance(wrapped, types.MethodType):
        return _entered_function(wrapped.__func__)
    if isinstance(wrapped, type):
        wrapped = wrapped.__init__  # type: ignore[misc]
    return wrapped if isinstance(wrapped, types.FunctionType) else None
