"""A tensor that forward keeps in a cache behaves as in eager, and no capture leaves one without data."""

import contextvars
import functools
import sys
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lastuse

pytestmark = pytest.mark.filterwarnings("ignore:lastuse cannot capture")

# Each defines `table(n)`, which keeps what `make(n)` gives.
CACHES = {
    "lru_cache": "@functools.lru_cache(maxsize=8)\ndef table(n): return make(n)",
    "cache": "@functools.cache\ndef _table(n): return make(n)\ndef table(n): return _table(n=n)",
    "over a decorator": "@functools.cache\n@torch.no_grad()\ndef table(n): return make(n)",
    "of a partial": "table = functools.cache(functools.partial(lambda k, n: k * make(n), 1))",
    "nested": "inner = functools.cache(lambda n: make(n))\ntable = functools.cache(lambda n: inner(n) + 0)",
    "behind a decorator": """
def caching(function):
    cached = functools.lru_cache(function)
    return functools.wraps(function)(lambda n: function(n) if torch.compiler.is_compiling() else cached(n))
@caching
def table(n): return make(n)
""",
    "method": """
class Tables:
    @functools.lru_cache
    def _get(self, n): return make(n)
tables = Tables()
def table(n): return tables._get(n)
""",
    "class": """
@functools.cache
class Table:
    def __init__(self, n): self.values = make(n)
def table(n): return Table(n).values
""",
    "cached_property": """
class Tables:
    @functools.cached_property
    def all(self): return make(16)
tables = Tables()
def table(n): return tables.all[:n]
""",
    "global dict": """
_TABLES = {}
def table(n):
    if n not in _TABLES: _TABLES[n] = make(n)
    return _TABLES[n]
""",
    "global and its length": """
_TABLE = _LENGTH = None
def table(n):
    global _TABLE, _LENGTH
    if _LENGTH is None: _TABLE, _LENGTH = make(16), 16
    return _TABLE[:n]
""",
    "objects in a dict": """
_TABLES = {}
class Entry:
    def __init__(self, n): self.values = make(n)
def table(n):
    if (n, "cpu") not in _TABLES: _TABLES[n, "cpu"] = Entry(n)
    return _TABLES[n, "cpu"].values
""",
    "class attribute": """
class Tables:
    _all = None
def table(n):
    if Tables._all is None: Tables._all = make(16)
    return Tables._all[:n]
""",
    "closure": """
def closed():
    kept = None
    def table(n):
        nonlocal kept
        if kept is None: kept = make(16)
        return kept[:n]
    return table
table = closed()
""",
    "default argument": """
def table(n, kept={}):
    if n not in kept: kept[n] = make(n)
    return kept[n]
""",
    "function attribute": """
def table(n):
    if not hasattr(table, "kept"): table.kept = make(16)
    return table.kept[:n]
""",
    "dict in a cache": """
@functools.cache
def _tables(): return {}
def table(n):
    if n not in _tables(): _tables()[n] = make(n)
    return _tables()[n]
""",
}
# The call that fills one of these runs as Python.
FILLED_AS_PYTHON = {
    "list": """
_TABLES = []
def table(n):
    if not _TABLES: _TABLES.append(make(16))
    return _TABLES[0][:n]
""",
    "native function": "_draw = functools.cache(torch.randn)\ndef table(n): return _draw(16)[:n]",
    "context variable": """
_TABLE = contextvars.ContextVar("table", default=None)
def table(n):
    if _TABLE.get() is None: _TABLE.set(make(16))
    return _TABLE.get()[:n]
""",
    "draw after a draw": """
_table = functools.cache(lambda: make(16))
def table(n): return torch.rand(n) + _table()[:n] * torch.rand(n)
""",
}
OWNERS = {"user": "/project/tables.py", "library": "/env/site-packages/tables.py"}


def load(source, owner="user"):
    module = types.ModuleType("tables")
    vars(module).update(__file__=OWNERS[owner], torch=torch, functools=functools, contextvars=contextvars)
    exec(f"def make(n): return torch.randn(n)\n{source}", vars(module))
    return module


class Adding(nn.Module):
    def __init__(self, tables, checks=False):
        super().__init__()
        self.tables, self.checks, self.weight = tables, checks, nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        y = x * self.weight + self.tables.table(x.size(0))
        return -y if self.checks and y.sum() > 1000 else y


def results(model, lengths):
    torch.manual_seed(1)
    with torch.no_grad():
        return [*(model(torch.ones(length)) for length in lengths), torch.get_rng_state()]


def assert_as_eager(source, owner, checks=False, lengths=(4, 4, 5, 4, 6, 5), **options):
    """Returns the plan of the last call."""
    eager, model = (Adding(load(source, owner), checks).eval() for _ in range(2))
    fast = lastuse.apply(model, **options)
    assert_close(results(model, lengths), results(eager, lengths))
    plan = fast.plan
    fast.remove()
    assert_close(results(model, (4, 7)), results(eager, (4, 7)))
    return plan


@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize("kind", CACHES)
def test_a_cached_draw_is_drawn_once(kind, owner):
    assert_as_eager(CACHES[kind], owner, whole=True)


@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize("kind", ["lru_cache", "global dict", "objects in a dict"])
def test_a_cache_is_filled_under_sizes_that_vary(kind, owner):
    assert_as_eager(CACHES[kind], owner, lengths=(4, 4, 5), whole=True, dynamic=True)


@pytest.mark.runs_as_python
@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize("kind", FILLED_AS_PYTHON)
def test_a_cache_that_python_has_filled_is_captured(kind, owner):
    assert not assert_as_eager(FILLED_AS_PYTHON[kind], owner, lengths=(4, 4, 4)).eager_parts


@pytest.mark.runs_as_python
@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize("kind", CACHES | FILLED_AS_PYTHON)
def test_a_capture_that_fails_leaves_nothing_behind(kind, owner):
    assert assert_as_eager((CACHES | FILLED_AS_PYTHON)[kind], owner, checks=True, lengths=(4, 4)).eager_parts


@pytest.mark.runs_as_python
def test_a_draw_that_is_evicted_is_drawn_again():
    source = "one = functools.lru_cache(1)(lambda n, k: make(n))\ndef table(n): return one(n, 0) + one(n, 1)"
    assert_as_eager(source, "user", lengths=(4, 4, 4))


def test_a_table_that_is_evicted_is_made_again():
    source = "table = functools.lru_cache(1)(lambda n: torch.arange(n) * 2.0)"
    assert_as_eager(source, "library", lengths=(4, 5, 4, 5), whole=True)


@pytest.mark.parametrize("owner", OWNERS)
def test_a_cache_that_is_cleared_is_filled_again(owner):
    tables = load(CACHES["lru_cache"], owner)
    fast, x = lastuse.compile(Adding(tables).eval(), whole=True), torch.zeros(4)
    first = [fast(x) for _ in range(6)][-1]
    tables.table.cache_clear()
    assert_close(second := fast(x), tables.table(4))
    assert not torch.equal(first, second)


def test_what_a_cached_function_does_is_done_once(capsys):
    made = []

    @functools.cache
    def table(n):
        made.append(n)
        print("making", n)
        return torch.randn(n, generator=torch.Generator().manual_seed(n))

    fast = lastuse.compile(lambda x: x + table(len(x)), whole=True)
    for length in (4, 4, 5, 4):
        assert_close(fast(torch.zeros(length)), table(length))
    assert (made, capsys.readouterr().out) == ([4, 5], "making 4\nmaking 5\n")


@pytest.mark.runs_as_python
def test_a_table_is_made_from_a_buffer_as_the_call_has_left_it():
    count = torch.zeros(4)
    table = functools.cache(lambda: count * 2)
    fast = lastuse.compile(lambda x: x + count.add_(1) + table())
    assert [fast(torch.zeros(4))[0].item() for _ in range(3)] == [3, 4, 5]


def test_a_fill_guards_nothing_that_the_model_does_not_read():
    model = Adding(load(CACHES["lru_cache"])).eval()
    fast = lastuse.compile(model, whole=True)
    for step in range(3):
        model.unread = step
        fast(torch.ones(4))
    assert fast.forward.dispatcher.captures.count == 1


@pytest.mark.parametrize("most", [None, 4])
def test_a_temporary_as_a_key_misses_in_each_call(most):
    double = functools.lru_cache(most)(lambda x: x * 2)
    fast = lastuse.compile(lambda x: double(x + 1), whole=True, dynamic=True)
    assert [fast(torch.full((size,), size))[0].item() for size in (2, 3, 4)] == [6, 8, 10]
    assert (double.cache_info().currsize, fast.forward.dispatcher.captures.count) == (0, 1)


@pytest.mark.runs_as_python
@pytest.mark.parametrize("checks", [False, True])
def test_a_module_that_forward_imports_has_real_tensors(checks, tmp_path, monkeypatch):
    (tmp_path / "late_tables.py").write_text("import torch\nTABLE = torch.arange(16.0)")
    monkeypatch.syspath_prepend(tmp_path)
    tables = load("def table(n):\n import late_tables\n return late_tables.TABLE[:n]")
    fast = lastuse.compile(Adding(tables, checks).eval(), whole=not checks)
    try:
        for _ in range(3):
            assert_close(fast(torch.zeros(4)), torch.arange(4.0))
        assert_close(sys.modules["late_tables"].TABLE, torch.arange(16.0))
    finally:
        del sys.modules["late_tables"]


def test_a_size_that_is_returned_as_a_key_is_a_number():
    fast = lastuse.compile(lambda x: {x.size(0): x + 1}, whole=True, dynamic=True)
    assert [type(key) for size in (2, 3) for key in fast(torch.ones(size))] == [int, int]


@pytest.mark.parametrize("kind", ["lru_cache", "cache", "global dict"])
def test_a_model_without_data_leaves_a_cache_as_it_was(kind):
    tables = load(CACHES[kind], "library")
    lastuse.estimate(Adding(tables).to("meta").eval(), torch.ones(4, device="meta"))
    assert type(tables.table(4)) is torch.Tensor


@pytest.mark.parametrize("kind", ["method", "global dict"])
def test_training_with_a_cached_draw(kind):
    model = Adding(load(CACHES[kind], "library"))
    fast, x = lastuse.compile(model, train=True, whole=True), torch.ones(4)
    for _ in range(3):
        (found,) = torch.autograd.grad(fast(x).square().sum(), model.weight)
        assert_close(found, torch.autograd.grad(model(x).square().sum(), model.weight)[0])
