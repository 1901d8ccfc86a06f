"""Compilers count against the limit on memory."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from memory_support import MIB, on_linux

from lastuse.support import available, build

pytestmark = on_linux


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "cache_directory", lambda: tmp_path)
    yield
    build.share_limit(None)


def leave(free_bytes):
    build.share_limit(available.resident().anonymous + free_bytes)


def use_compiler(tmp_path, monkeypatch, script):
    (compiler := tmp_path / "compiler").write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))


def test_a_build_that_does_not_fit_waits_until_it_does():
    failures = []
    library = build.OptionalLibrary(
        lambda: build.load_library("one", "int one;", compiler_bytes=100 * MIB), failures.append
    )
    leave(80 * MIB)
    assert library() is None and library() is None
    assert len(failures) == 1 and "lastuse build" in str(failures[0])
    leave(200 * MIB)
    assert library() is not None


def test_a_compiler_that_takes_more_than_it_said_is_stopped_and_tried_again():
    source = "#include <regex>\nbool f(const char* text) { return std::regex(text).mark_count(); }"
    leave(48 * MIB)
    with pytest.raises(build.BuildError, match="lastuse build"):
        build.load_library("greedy", source, compiler_bytes=MIB)
    assert not list(build.cache_directory().glob("*.failed"))


@pytest.mark.parametrize(
    "ending", ["kill -9 $$", "echo 'fatal error: Killed signal terminated program' >&2; exit 1"]
)
def test_a_killed_build_is_not_a_failed_one(tmp_path, monkeypatch, ending):
    use_compiler(tmp_path, monkeypatch, f'[ -e again ] && exec c++ "$@"\ntouch again; {ending}')
    with pytest.raises(build.BuildError):
        build.load_library("one", "int one;")
    assert build.load_library("one", "int one;").one


def test_under_a_limit_compilers_run_one_at_a_time(tmp_path, monkeypatch):
    use_compiler(tmp_path, monkeypatch, 'mkdir running || exit 1\nsleep 0.1; c++ "$@"; rmdir running')
    leave(4096 * MIB)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda name: build.load_library(name, ""), "abc"))


def test_the_command_builds_everything_or_says_why_not(tmp_path, monkeypatch):
    command = [sys.executable, "-m", "lastuse", "build"]
    monkeypatch.delenv("LASTUSE_NATIVE", raising=False)
    assert "kernels, driver, allocator" in subprocess.run(command, capture_output=True, text=True).stdout
    monkeypatch.setenv("LASTUSE_CACHE_DIR", str(tmp_path)), monkeypatch.setenv("CXX", "no-such-compiler")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "no C++ compiler was found" in done.stderr
