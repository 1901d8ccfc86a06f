"""Many calls and steps leave `malloc` and Python's heap level."""

import ctypes
import gc
import sys
import threading
from typing import NamedTuple

import pytest
import torch
from memory_support import network, on_linux, on_meta, published, tight, unread
from native_support import count, kernels_in, needs_native
from tiny_models import llama
from torch import nn
from torch.nn import functional as F

import lastuse

CALLS, WINDOWS = 60, 4
LEAST_BLOCK = 32  # of malloc's, in bytes
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
pytestmark = pytest.mark.skipif(not hasattr(_libc, "mallinfo2"), reason="needs glibc")


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    ]


class Held(NamedTuple):
    malloc_bytes: float
    python_blocks: float


def fill_thread_cache():
    """glibc counts the few freed blocks of each small size that a thread keeps as being in use."""
    _libc.malloc.restype, _libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    for size in range(24, 1033, 16):
        for block in [_libc.malloc(size) for _ in range(32)]:
            _libc.free(block)


def held():
    gc.collect()
    sys._clear_type_cache()  # it keeps the last few thousand names that were looked up
    fill_thread_cache()
    _libc.mallinfo2.restype = _MallocInfo
    info = _libc.mallinfo2()
    return Held(info.uordblks + info.hblkhd, sys.getallocatedblocks())


def is_level(call, calls=CALLS):
    """Whether some run of calls gains under half a block a call. A leak shows in all, but caches fill up."""
    for _ in range(5):
        call()
    gc.collect()
    gc.freeze()  # which makes the collections below quick
    try:
        for _ in range(WINDOWS):
            before = held()
            for _ in range(calls):
                call()
            gain = Held(*((new - old) / calls for new, old in zip(held(), before, strict=True)))
            if gain.malloc_bytes < LEAST_BLOCK / 2 and gain.python_blocks < 1 / 2:
                return True
            print(f"gained for each call: {gain}")
        return False
    finally:
        gc.unfreeze()


class Mixed(nn.Module):
    """Has work for each of the native kernels."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(50, 64), nn.Conv2d(16, 16, 3, padding=1)
        self.wide, self.norm, self.narrow = nn.Linear(64, 256), nn.LayerNorm(256), nn.Linear(256, 64)

    def forward(self, ids):
        x = self.conv(self.table(ids).view(2, 16, 8, 8)).relu().reshape(2, 1, 16, 64)
        x = x + F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return (x + self.narrow(F.silu(self.norm(F.gelu(self.wide(x)))))).square().mean()


IDS = torch.randint(50, (2, 16))


def test_the_least_leak_is_seen():
    kept, places = [None] * 1000, iter(range(1000))
    assert not is_level(lambda: _libc.malloc(1))
    assert not is_level(lambda: kept.__setitem__(next(places), object()))
    assert is_level(lambda: kept.copy())


@needs_native
@pytest.mark.parametrize("activation", ["", "relu", "no function has this rather long name"])
def test_a_native_kernel_frees_its_strings_even_if_it_raises(activation):
    product, x = kernels_in("native").operators.product, torch.ones(4, 4)

    def call():
        try:
            product(x, x, None, x, activation)
        except RuntimeError:
            assert " " in activation

    assert is_level(call)


@pytest.mark.parametrize("engine", ["auto", "aot", "vm", "interp"])
def test_inference(engine):
    fast = lastuse.compile(Mixed().eval(), IDS, engine=engine)
    assert is_level(lambda: fast(IDS))


@needs_native
def test_frozen_inference():
    fast = lastuse.compile(Mixed().eval(), IDS, freeze=True)
    assert all(count(fast, f"lastuse.{name}") for name in ("fused", "product", "convolve", "attend"))
    assert is_level(lambda: fast(IDS))


def test_sizes_that_vary_under_a_budget():
    model, rows = network()[1:4].append(nn.Linear(640, 8)).eval(), iter(range(10_000))
    fast = lastuse.compile(model, torch.ones(200, 128), dynamic=True, budget="300KiB")
    assert is_level(lambda: fast(torch.ones(200 - next(rows) % 5 * 30, 128)))


def test_generation():
    model, prompt = lastuse.apply(llama().eval()), torch.randint(50, (1, 5))
    assert is_level(lambda: model.generate(prompt, min_new_tokens=4, max_new_tokens=4, do_sample=False), 20)


@pytest.mark.parametrize("goes_back", [True, False])
@pytest.mark.parametrize("budget", [None, "min"])
def test_a_differentiable_call(budget, goes_back):
    model = Mixed()
    fast, optimizer = lastuse.compile(model, train=True, budget=budget), torch.optim.SGD(model.parameters())

    def step():
        loss = fast(IDS)
        if goes_back:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    assert is_level(step)


def test_a_training_step():
    model = Mixed()
    step = lastuse.train_step(model, optimizer=torch.optim.AdamW(model.parameters()), budget="1MiB")
    assert is_level(lambda: step(IDS))


@on_linux
@pytest.mark.parametrize("rows", [1, 40])
def test_weights_that_stay_in_their_file(tmp_path, rows):
    published(network(), tmp_path / "model.safetensors")
    model, ids = on_meta().eval(), torch.randint(300, (rows,))
    lastuse.map_weights(model, tmp_path / "model.safetensors")
    fast = lastuse.compile(model, memory=tight())
    assert is_level(lambda: fast(ids))
    assert unread(model)


@on_linux
def test_a_training_step_in_scratch_files():
    model, ids = network(), torch.randint(300, (8,))
    options = {"loss": lambda model, ids: model(ids).square().mean(), "memory": tight()}
    step = lastuse.train_step(model, optimizer=torch.optim.AdamW(model.parameters()), **options)
    assert is_level(lambda: step(ids), 20)


@pytest.mark.parametrize("options", [{}, {"engine": "vm"}, {"train": True}])
def test_calls_that_raise(options):
    fast = lastuse.compile(Mixed().eval(), **options)
    fast(IDS)

    def call():
        with pytest.raises(IndexError):
            fast(IDS + 50)

    assert is_level(call)


@pytest.mark.parametrize("train", [False, True])
def test_threads_that_come_and_go(train):
    fast, losses = lastuse.compile(Mixed().eval(), train=train), [0]

    def work():
        loss = fast(IDS)
        if train:
            loss.backward()
        losses[0] += 1

    def call():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    assert is_level(call)
    assert losses[0] > CALLS


@pytest.mark.parametrize("engine", ["aot", "vm", "interp"])
def test_a_program_with_closures_and_cycles(engine):
    text = """
    def @main(%x: Tensor[(4), float32]) {
      let %cell = ref(fn(%y) { aten.exp(%y) });
      ref_write(%cell, fn(%y) { let %inner = ref_read(%cell); aten.sin(aten.add(%x, %y)) });
      ref_read(%cell)(aten.cos(aten.exp(%x)))
    }"""
    fast = lastuse.compile(lastuse.parse(text), engine=engine)
    assert is_level(lambda: fast(torch.ones(4)))
