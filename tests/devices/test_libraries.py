import os
import subprocess
import sys

import pytest

from lastuse.devices.cpu import extensions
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


def test_a_failed_build_is_tried_again_only_when_it_might_work(tmp_path, monkeypatch):
    compiler, runs = tmp_path / "compiler", tmp_path / "runs"
    compiler.write_text(f"#!/bin/sh\necho >> {runs}\necho no luck >&2\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(build, "cache_directory", lambda: tmp_path)

    def runs_after_loading():
        with pytest.raises(build.BuildError, match="no luck"):
            build.load_library("nothing", "")
        return len(runs.read_text())

    assert [runs_after_loading(), runs_after_loading()] == [1, 1]
    (failure,) = tmp_path.glob("*.failed")
    os.utime(failure, (0, 0))
    assert [runs_after_loading(), runs_after_loading()] == [2, 2]
    os.utime(compiler, (0, 0))
    assert runs_after_loading() == 3


def test_a_build_is_found_again_while_another_thread_fills_sysconfig(monkeypatch, tmp_path):
    keys, source = [], tmp_path / "empty.cpp"
    source.touch()
    monkeypatch.setattr(extensions, "load_library", lambda *args: keys.append(args[3]))
    extensions.load_against_torch(source, [], 0)
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: None)
    extensions.load_against_torch(source, [], 0)
    assert keys[0] == keys[1]
