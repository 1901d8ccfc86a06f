import os
import subprocess
import sys

import pytest
import torch

from lastuse.devices.cpu.linking import Interface, against_torch
from lastuse.support import build

SCRIPT = """
import torch, lastuse
from torch import nn
model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Tanh()).eval()
for options in ({}, {"freeze": True, "engine": "aot"}):
    x = torch.randn(1, 2, 6, 6)
    torch.testing.assert_close(lastuse.compile(model, **options)(x), model(x))
"""


def test_a_failed_build_falls_back_with_one_notice(tmp_path):
    environment = {**os.environ, "CXX": "false", "LASTUSE_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-W", "always", "-c", SCRIPT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("RuntimeWarning: lastuse:") == 1
    assert "<string>:7: RuntimeWarning: lastuse:" in done.stderr


def test_a_failed_build_is_tried_again_only_when_it_might_work(tmp_path, monkeypatch):
    compiler, runs = tmp_path / "compiler", tmp_path / "runs"
    compiler.write_text(f"#!/bin/sh\necho >> {runs}\necho no luck >&2\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(build, "cache_directory", lambda: tmp_path)

    def runs_after_loading():
        with pytest.raises(build.BuildError, match="no luck"):
            build.CppSource("nothing", "").load()
        return len(runs.read_text())

    assert [runs_after_loading(), runs_after_loading()] == [1, 1]
    (failure,) = tmp_path.glob("*.failed")
    os.utime(failure, (0, 0))
    assert [runs_after_loading(), runs_after_loading()] == [2, 2]
    os.utime(compiler, (0, 0))
    assert runs_after_loading() == 3


def fits(tmp_path):
    (file := tmp_path / "empty.cpp").touch()
    return {uses: against_torch(file, uses, [], 0).fits for uses in Interface}


def test_a_build_is_found_again_while_another_thread_fills_sysconfig(monkeypatch, tmp_path):
    before = fits(tmp_path)
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: None)
    assert fits(tmp_path) == before


@pytest.mark.parametrize(
    ("built_with", "used_with", "fitting"),
    [
        ("2.13.0+cpu", "2.13.0", "STABLE C10 PYTHON"),
        ("2.13.0+cpu", "2.13.1+cu130", "STABLE C10"),
        ("2.13.0", "2.14.0", "STABLE"),
        ("2.14.0a0+git1234567", "2.14.0a0+git7654321", "STABLE"),
    ],
)
def test_which_builds_fit_another_torch(monkeypatch, tmp_path, built_with, used_with, fitting):
    monkeypatch.setattr(torch, "__version__", built_with)
    before = fits(tmp_path)
    monkeypatch.setattr(torch, "__version__", used_with)
    assert [uses.name for uses, key in fits(tmp_path).items() if key == before[uses]] == fitting.split()
