"""Compilers count against the limit on memory."""

import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from memory_support import MIB, on_linux

from lastuse.cli.build import build as build_everything
from lastuse.devices.cpu.kernels import VECTOR_FLAGS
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
        lambda: build.CppSource("one", "int one;", compiler_bytes=100 * MIB).load(), failures.append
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
        build.CppSource("greedy", source, compiler_bytes=MIB).load()
    assert not list(build.cache_directory().glob("*.failed"))


@pytest.mark.parametrize(
    "ending", ["kill -9 $$", "echo 'fatal error: Killed signal terminated program' >&2; exit 1"]
)
def test_a_killed_build_is_not_a_failed_one(tmp_path, monkeypatch, ending):
    use_compiler(tmp_path, monkeypatch, f'[ -e again ] && exec c++ "$@"\ntouch again; {ending}')
    with pytest.raises(build.BuildError):
        build.CppSource("one", "int one;").load()
    assert build.CppSource("one", "int one;").load().one


def test_under_a_limit_compilers_run_one_at_a_time(tmp_path, monkeypatch):
    use_compiler(tmp_path, monkeypatch, 'mkdir running || exit 1\nsleep 0.1; c++ "$@"; rmdir running')
    leave(4096 * MIB)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda name: build.CppSource(name, "").load(), "abc"))


def test_a_wheel_needs_no_compiler_for_what_still_fits(tmp_path, monkeypatch):
    build.CppSource("one", "int one;", fits="2.13", folders=["-I/here"]).build()
    monkeypatch.setattr(build, "SHIPPED", tmp_path)
    monkeypatch.setattr(build, "cache_directory", lambda: tmp_path / "elsewhere")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "99"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.CppSource("one", "int one;", fits="2.13", folders=["-I/there"]).load().one
    with pytest.raises(build.BuildError, match="compiler was found"):
        build.CppSource("one", "int one;", fits="2.14").load()


def test_a_shipped_library_that_does_not_load_is_built(tmp_path, monkeypatch):
    (source := build.CppSource("one", "int one;")).build()
    (shipped := tmp_path / "shipped").mkdir()
    (shipped / next(tmp_path.glob("*.so")).name).write_text("for another system")
    monkeypatch.setattr(build, "SHIPPED", shipped)
    assert source.load().one


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs have one form of the kernels")
def test_the_command_builds_every_library_and_vector_width(monkeypatch, capsys):
    monkeypatch.undo()  # the usual cache has the libraries for this CPU
    monkeypatch.delenv("LASTUSE_NATIVE", raising=False)
    widths = []
    monkeypatch.setattr(build.CppSource, "build", lambda source: widths.append(source.flags))
    build_everything()
    assert "kernels, driver, allocator" in capsys.readouterr().out
    vector_flags = {tuple(flag for flag in flags if flag.startswith("-m")) for flags in widths}
    assert vector_flags == {(), *VECTOR_FLAGS.values()}


def test_the_command_says_why_it_cannot_build(tmp_path, monkeypatch):
    monkeypatch.setenv("LASTUSE_CACHE_DIR", str(tmp_path)), monkeypatch.setenv("CXX", "no-such-compiler")
    done = subprocess.run([sys.executable, "-m", "lastuse", "build"], capture_output=True, text=True)
    assert done.returncode == 2 and "no C++ compiler was found" in done.stderr
