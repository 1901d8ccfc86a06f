"""A frozen model follows every write to a weight, also those that torch does not count."""

import os
import tempfile

import pytest
import torch
from native_support import needs_native
from torch import nn

import lastuse
from lastuse.devices.cpu.writes import MemoryWatch

X = torch.randn(2, 3, 4, 4)


def make():
    """The linear layer's weight is large enough for its pages to be tracked."""
    return nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(128, 160)).eval()


def fused_step(model, array):
    model(X).sum().backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def new_statistics(model, array):
    model.train()(X * 5 + 3)
    model.eval()


def read_into(model, array):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write((array[80] + 1).tobytes())
        file.seek(0)
        assert file.readinto(array[80]) == 512


WRITES = {
    "fused optimizer": fused_step,
    "statistics": new_statistics,
    "system call": read_into,
    "first element": lambda model, array: model[3].weight.data[0, 0].add_(1),
    "last element": lambda model, array: model[3].weight.data[-1, -1].add_(1),
    "an older NumPy view": lambda model, array: array.__setitem__((80, 7), array[80, 7] + 1),
    "rows exchanged": lambda model, array: array.__setitem__([70, 90], array[[90, 70]]),
    "signs flipped": lambda model, array: model[3].weight.data.neg_(),
    "channels exchanged": lambda model, array: model[0].weight.data.copy_(model[0].weight.flip(1)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("natively", [True, False])
def test_a_write_is_seen_by_each_compiled_model(write, natively, monkeypatch):
    if not natively:
        monkeypatch.setattr(MemoryWatch, "can_watch", lambda tensors: False)
    model = make()
    array = model[3].weight.detach().numpy()
    compiled = [lastuse.compile(model, freeze=True) for _ in range(2)]
    for _ in range(2):
        for fast in compiled * 6:
            torch.testing.assert_close(fast(X), model(X), atol=1e-4, rtol=1e-4)
        before = model(X)
        WRITES[write](model, array)
        assert not torch.allclose(model(X), before, atol=1e-3)


@needs_native
def test_a_write_of_the_same_values_folds_nothing_again():
    model = make()
    fast = lastuse.compile(model, X, freeze=True)
    frozen = fast.forward.dispatcher.last.executable.frozen
    folded = frozen._made
    for _ in range(3):
        fast(X)
        model[3].weight.data.mul_(1)
    assert frozen._made is folded


@needs_native
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_forked_childs_write_is_seen_where_it_lands(is_shared):
    weight = torch.zeros(1 << 15).share_memory_() if is_shared else torch.zeros(1 << 15)
    watch = MemoryWatch([weight])
    assert watch.is_unchanged() and watch.is_unchanged()
    if not (child := os.fork()):
        weight.numpy()[1 << 14] = 1
        os._exit(watch.is_unchanged())
    assert os.waitpid(child, 0)[1] == 0
    assert watch.is_unchanged() != is_shared
