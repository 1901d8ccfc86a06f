"""What a model asks of its process or its thread is asked again in each call."""

import builtins
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lastuse

X = torch.ones(1)


@pytest.mark.parametrize("ask", [threading.get_ident, threading.current_thread])
def test_the_thread_is_seen(ask):
    main = ask()
    fast = lastuse.compile(lambda x: x * (2 if ask() == main else 3), X, whole=True)
    with ThreadPoolExecutor(1) as pool:
        assert (fast(X).item(), pool.submit(fast, X).result().item()) == (2, 3)


def test_anomaly_mode_is_seen():
    fast = lastuse.compile(lambda x: x * (2 + torch.is_anomaly_enabled()), X, whole=True)
    with torch.autograd.set_detect_anomaly(True):
        assert fast(X).item() == 3


def test_a_setting_among_the_builtins_is_seen(monkeypatch):
    monkeypatch.setattr(builtins, "GAIN", 2, raising=False)
    fast = lastuse.compile(lambda x: x * GAIN, X, whole=True)  # noqa: F821
    monkeypatch.setattr(builtins, "GAIN", 3)
    assert fast(X).item() == 3


@pytest.mark.parametrize("read", [torch.load, lambda path: np.fromfile(path).size])
def test_a_file_that_torch_or_numpy_reads_is_refused(read, tmp_path):
    torch.save(2, path := str(tmp_path / "gain"))
    with pytest.raises(lastuse.CaptureError, match="opens a file"):
        lastuse.compile(lambda x: x * read(path), X, whole=True)
