"""A call sees every change to what the model's Python read, and is not captured again for any other."""

import abc
import argparse
import array
import collections
import contextvars
import cProfile
import ctypes
import dataclasses
import enum
import functools
import importlib
import io
import itertools
import logging
import os
import queue
import random
import signal
import sys
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import lastuse

X = torch.arange(4.0)
SIGNALS = []


class Scaled(nn.Module):
    def __init__(self, held, read):
        super().__init__()
        self.held, self.read = held, read

    def forward(self, x):
        return x * self.read(self.held)


class Plain:
    def __init__(self, k=2.0):
        self.k = k

    def get(self):
        return self.k


class Other(Plain):
    def get(self):
        return -self.k


class Forwarding:
    def __init__(self):
        self.target = Plain()

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "target"), name)


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float = 2.0
    unread: int = 0


def nested(depth):
    return functools.reduce(lambda inner, _: Plain(inner), range(depth), Plain())


def innermost(item):
    return innermost(item.k) if isinstance(item.k, Plain) else item


def with_k(item):
    item.k = 2.0
    return item


def k_of(item):
    return item.k


def set_k(item):
    item.k = 3.0


def last(items):
    return float(items[-1])


def set_last(items):
    items[-1] = 3


def a_function(k=2.0):
    return types.FunctionType((lambda k: k).__code__, globals(), argdefs=(k,))


def a_variable():
    variable = contextvars.ContextVar("k")
    variable.set(2.0)
    return variable


def a_view(view):
    shown = {"k": 2.0}
    return view(shown), shown


def a_reference(kind):
    return kind(target := Plain()), target


# How to make what the model holds, how the model reads it, and how it then changes.
CHANGES = {
    "slots": (Slotted, k_of, set_k),
    "namespace": (lambda: types.SimpleNamespace(k=2.0), k_of, set_k),
    "thread-local": (lambda: with_k(threading.local()), k_of, set_k),
    "a function's attribute": (lambda: with_k(a_function()), k_of, set_k),
    "a tensor's attribute": (lambda: with_k(torch.ones(1)), k_of, set_k),
    "a class's attribute": (lambda: type("Settings", (), {"k": 2.0}), k_of, set_k),
    "an enumeration's member": (lambda: with_k(enum.Enum("Mode", "A").A), k_of, set_k),
    "an exception": (lambda: with_k(ValueError()), k_of, set_k),
    "a Python module": (lambda: with_k(types.ModuleType("settings")), k_of, set_k),
    "a computed name": (lambda: with_k(types.ModuleType("settings")), lambda m: getattr(m, chr(107)), set_k),
    "a computed name in a class": (
        lambda: type("Settings", (), {"k": 2.0}),
        lambda c: getattr(c, chr(107)),
        set_k,
    ),
    "a computed name that is absent": (
        lambda: type("Settings", (), {}),
        lambda cls: 2 + hasattr(cls, chr(113) * 2),
        lambda cls: setattr(cls, "q" + "q".lower(), 1),
    ),
    "getattr by another name": (
        lambda: type("Settings", (), {"k": 2.0}),
        lambda cls, look_up=getattr: look_up(cls, chr(107)),
        set_k,
    ),
    "__getattribute__": (
        lambda: with_k(types.ModuleType("settings")),
        lambda module: module.__getattribute__(chr(107)),
        set_k,
    ),
    "vars": (Plain, lambda item: sum(vars(item).values()), set_k),
    "a module's vars": (lambda: with_k(nn.ReLU()), lambda item: vars(item)[chr(107)], set_k),
    "a missing attribute": (argparse.Namespace, lambda item: getattr(item, "k", 2.0), set_k),
    "forwarded": (Forwarding, k_of, lambda item: set_k(item.target)),
    "deep": (lambda: nested(12), lambda item: innermost(item).k, lambda item: set_k(innermost(item))),
    "a key": (lambda: {Plain(): 0}, lambda keys: k_of(*keys), lambda keys: set_k(*keys)),
    "in a frozenset": (lambda: frozenset([Plain()]), lambda keys: k_of(*keys), lambda keys: set_k(*keys)),
    "deque": (lambda: collections.deque([2]), last, lambda items: items.append(3)),
    "long list": (lambda: [2] * 30_000, last, set_last),
    "array": (lambda: array.array("i", [2]), last, set_last),
    "bytearray": (lambda: bytearray([2]), last, set_last),
    "ctypes": (lambda: (ctypes.c_int * 1)(2), last, set_last),
    "large NumPy array": (lambda: np.full(100_000, 2.0), last, set_last),
    "dates": (lambda: np.array([2], "M8[D]"), lambda days: last(days.astype(int)), set_last),
    "chain of mappings": (lambda: collections.ChainMap({-1: 2}), last, set_last),
    "mapping proxy": (
        lambda: a_view(types.MappingProxyType),
        lambda p: p[0]["k"],
        lambda p: p[1].update(k=3),
    ),
    "a dict's values": (lambda: a_view(dict.values), lambda pair: sum(pair[0]), lambda p: p[1].update(k=3)),
    "a dict's method": (lambda: {"k": 2}.get, lambda get: get("k"), lambda get: get.__self__.update(k=3)),
    "weak reference": (lambda: a_reference(weakref.ref), lambda pair: pair[0]().k, lambda p: set_k(p[1])),
    "weak proxy": (lambda: a_reference(weakref.proxy), lambda pair: pair[0].k, lambda p: set_k(p[1])),
    "context variable": (a_variable, lambda variable: variable.get(), lambda variable: variable.set(3.0)),
    "event": (threading.Event, lambda event: 2 + event.is_set(), threading.Event.set),
    "class": (Plain, lambda item: item.get(), lambda item: setattr(item, "__class__", Other)),
    "__dict__": (Plain, k_of, lambda item: setattr(item, "__dict__", {"k": 3.0})),
    "code": (a_function, lambda f: f(), lambda f: setattr(f, "__code__", (lambda k: -k).__code__)),
    "defaults": (a_function, lambda f: f(), lambda f: setattr(f, "__defaults__", (3.0,))),
    "a cached object": (lambda: functools.cache(lambda: Plain()), lambda f: f().k, lambda f: set_k(f())),
    "a tensor in a tuple": (lambda: (torch.ones(1),), lambda t: len(t[0]), lambda t: t[0].resize_(2)),
    "learning rate": (
        lambda: torch.optim.SGD([torch.ones(1)], 2.0),
        lambda optimizer: optimizer.param_groups[0]["lr"],
        lambda optimizer: optimizer.param_groups[0].update(lr=3.0),
    ),
    "a logger's level": (
        lambda: logging.getLogger("guarded").getChild("inner"),
        lambda logger: 2 + logger.isEnabledFor(logging.DEBUG),
        lambda logger: logger.parent.setLevel(logging.DEBUG),
    ),
}


def assert_follows(model, change, calls=6):
    """After so many calls the native shortcut serves."""
    fast = lastuse.compile(model, whole=True)
    for _ in range(calls):
        before = fast(X)
    torch.testing.assert_close(before, model(X))
    fast(X)
    fast(X)
    change()
    after = model(X)
    assert not torch.equal(after, before)
    torch.testing.assert_close(fast(X), after)
    return fast


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_seen_wherever_it_is(case):
    make, read, change = CHANGES[case]
    model = Scaled(make(), read)
    fast = assert_follows(model, lambda: change(model.held))
    assert fast.forward.dispatcher.captures.count <= 3


def test_each_thread_has_its_own_local():
    model = Scaled(with_k(threading.local()), lambda local: getattr(local, "k", 5.0))
    fast = lastuse.compile(model, whole=True)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(6):
            assert torch.equal(fast(X), X * 2)
        assert torch.equal(pool.submit(fast, X).result(), X * 5)


LIBRARY = """
import torch
SCALE, CALLS, CACHE, OPTIONS = 2.0, 0, {}, {"shift": 0.0}
def helper(x): return x * SCALE + OPTIONS["shift"]
class Layer(torch.nn.Module):
    def forward(self, x): return torch.nn.functional.silu(helper(x))
def counting(x):
    global CALLS
    CALLS += 1
    return x * CALLS
KNOWN = {int}
def asking(x): return x * (2 if int in KNOWN else 3)
def caching(x): return x * CACHE.setdefault("k", 2.0)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "some_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("some_library")
    del sys.modules["some_library"]


@pytest.mark.parametrize(
    "patch",
    [
        lambda library: (library, "SCALE", 3.0),
        lambda library: (library, "helper", torch.neg),
        lambda library: (library.helper, "__code__", (lambda x: -x).__code__),
        lambda library: (library.Layer, "forward", lambda self, x: -x),
        lambda library: (library.Layer, "__call__", lambda self, x: -x),
        lambda library: (nn.functional, "silu", torch.neg),
    ],
)
def test_a_patch_to_a_library_is_seen(library, monkeypatch, patch):
    assert_follows(nn.Sequential(library.Layer()), lambda: monkeypatch.setattr(*patch(library)))


def test_a_librarys_options_are_seen(library):
    assert_follows(library.Layer(), lambda: library.OPTIONS.update(shift=1.0))


def test_a_librarys_cache_settles(library):
    fast = assert_follows(library.caching, lambda: library.CACHE.update(k=3.0))
    assert fast.forward.dispatcher.captures.count == 3


def test_a_librarys_set_of_classes_may_grow_but_not_shrink(library):
    fast = lastuse.compile(library.asking, X, whole=True)
    library.KNOWN.add(float)
    assert torch.equal(fast(X), X * 2) and fast.forward.dispatcher.captures.count == 1
    library.KNOWN.clear()
    assert torch.equal(fast(X), X * 3)


def test_a_librarys_counter_is_refused_and_left_as_it_was(library):
    with pytest.raises(lastuse.CaptureError, match="CALLS"):
        lastuse.compile(library.counting, X, whole=True)
    assert library.CALLS == 0


def importing(x):
    from late_settings import SCALE

    return x * SCALE


@pytest.mark.parametrize("replaced", [False, True])
def test_an_import_inside_forward_is_followed(tmp_path, monkeypatch, replaced):
    (tmp_path / "late_settings.py").write_text("SCALE = 2.0")
    monkeypatch.syspath_prepend(tmp_path)

    def change():
        if replaced:
            sys.modules["late_settings"] = types.ModuleType("late_settings")
        sys.modules["late_settings"].SCALE = 3.0

    fast = lastuse.compile(importing, whole=True)
    assert torch.equal(fast(X), X * 2)
    change()
    assert torch.equal(fast(X), X * 3)
    del sys.modules["late_settings"]


def test_the_environment_is_seen(monkeypatch):
    assert_follows(lambda x: x * float(os.getenv("GAIN", "2")), lambda: monkeypatch.setenv("GAIN", "3"))


def test_a_graph_module_that_is_edited():
    model = torch.fx.symbolic_trace(lambda x: x * 2)

    def change():
        node = next(node for node in model.graph.nodes if node.op == "call_function")
        node.args = node.args[0], 5
        model.recompile()

    assert_follows(model, change)


def swallowing(items):
    try:
        return next(items[0].k)
    except Exception:
        return 1


def bump(counts):
    counts[0] += 1
    return float(counts[0])


UNGUARDABLE = {
    "iterator": (itertools.count, next),
    "the iterator": (lambda: [Plain(iter([2, 3]))], swallowing),
    "random generator": (np.random.default_rng, lambda generator: generator.random()),
    "generator held": (random.Random, lambda generator: generator.random()),
    "could not see": (queue.SimpleQueue, lambda items: items.qsize()),
    "too large": (lambda: np.zeros(3 << 20), last),
    "changes held": (lambda: np.zeros(1), bump),
    "clock": (lambda: None, lambda _: time.time()),
    "opens a file": (lambda: __import__("pathlib").Path(__file__), lambda path: len(path.read_text())),
}


@pytest.mark.parametrize("reason", UNGUARDABLE)
def test_what_no_guard_can_vouch_for_is_refused(reason):
    make, read = UNGUARDABLE[reason]
    with pytest.raises(lastuse.CaptureError, match=reason):
        lastuse.compile(Scaled(make(), read), X, whole=True)


def test_a_refused_model_has_lost_nothing():
    for model, first in (Scaled(itertools.count(7), next), 7), (Scaled(np.zeros(1), bump), 1):
        with pytest.raises(lastuse.CaptureError):
            lastuse.compile(model, X, whole=True)
        assert torch.equal(model(X), X * first)


class Talkative(nn.Module):
    def __init__(self):
        super().__init__()
        self.log, self.lock = logging.getLogger("talkative"), threading.Lock()
        self.trainer = Plain(Slotted())
        self.trainer.steps, self.trainer.batches = 0, itertools.count()

    def forward(self, x):
        with self.lock:
            self.log.debug("called with %s", len(x))
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        return x * (random.random() if self.training else self.trainer.k.k)


@pytest.mark.filterwarnings("ignore:old")
def test_what_was_not_read_may_change(monkeypatch):
    model = Talkative().eval()
    monkeypatch.setattr(model.log, "handlers", [logging.StreamHandler(io.StringIO())])
    fast = lastuse.compile(model, whole=True)
    for step in range(8):
        assert torch.equal(fast(X), X * 2)
        model.trainer.steps = model.trainer.k.unread = next(model.trainer.batches)
        logging.getLogger(f"talkative.{step}").warning("%s", random.random())
        monkeypatch.setenv("UNREAD", str(step))
    assert fast.forward.dispatcher.captures.count == 1


def test_a_recurrent_layers_weak_references_pass_the_quick_check():
    fast = lastuse.compile(nn.LSTM(4, 4).eval(), X[None], whole=True)
    assert fast.forward.dispatcher.last.entry.capture.state.is_untouched()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_a_scripted_module_is_never_stale():
    model = nn.Sequential(torch.jit.script(nn.LeakyReLU().eval()), torch.jit.script(nn.Linear(4, 4))).eval()
    fast = lastuse.compile(model)
    fast(X)
    model[1].weight = nn.Parameter(torch.randn(4, 4))
    torch.testing.assert_close(fast(X), model(X))


def test_a_signal_handler_is_not_part_of_the_model():
    previous = signal.signal(signal.SIGUSR1, lambda *_: SIGNALS.append(time.time()))
    try:
        fast = lastuse.compile(lambda x: signal.raise_signal(signal.SIGUSR1) or x * 2, X, whole=True)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert SIGNALS and torch.equal(fast(X), X * 2)


def test_capture_leaves_classes_and_a_profiler_as_they_were():
    def later():
        pass

    with cProfile.Profile() as profiler:
        lastuse.compile(Scaled(Plain(), k_of), X)
        later()
    assert later.__code__ in [entry.code for entry in profiler.getstats()]
    assert "__getattribute__" not in {*vars(Plain), *vars(nn.Module)}


@pytest.mark.parametrize(
    "look_up", [lambda owner, name: getattr(owner, name), lambda owner, name: vars(owner)[name]]
)
def test_a_model_with_an_abstract_base_may_compute_names(look_up):
    class Block(nn.Module, abc.ABC):
        def forward(self, x):
            return look_up(torch.nn.functional, "gelu")(x)

    assert torch.equal(lastuse.compile(Block(), whole=True)(X), Block()(X))


def test_what_getattr_was_not_asked_for_is_not_guarded():
    class Block(nn.Module):
        gain, calls, stream = 2.0, 0, iter(())

        def forward(self, x):
            return x * getattr(type(self), "GAIN".lower())

    fast = lastuse.compile(Block(), whole=True)
    for Block.calls in range(3):
        assert torch.equal(fast(X), X * 2)
    assert fast._lastuse_forward.dispatcher.captures.count == 1
    assert "getattr" not in globals()
