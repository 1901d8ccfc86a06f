import io
import sys
import threading

from watching_support import comes_true

from lastuse.support import build, progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_long_wait_is_counted_on_a_terminal_and_then_wiped(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.waiting("blinking"):
        pass
    assert not terminal.getvalue()
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.waiting("planning"):
        assert comes_true(terminal.getvalue)
    assert "lastuse: planning (" in terminal.getvalue() and terminal.getvalue().endswith("\x1b[J")


def test_a_log_gets_one_line_for_all_builds_and_no_counter(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(build, "cache_directory", lambda: tmp_path)
    monkeypatch.setattr(build, "_first_build", threading.Lock())
    with progress.waiting("building"):
        for name in ("one", "other"):
            build.CppSource(name, "").load()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"lastuse: compiling its C++ into {tmp_path}")
