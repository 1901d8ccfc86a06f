import os
import subprocess
import sys

import pytest

pytest_plugins = ["pytester"]

WASTEFUL = """
import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2

def test_scale():
    Scale.apply(torch.ones(1024, requires_grad=True) + 1).sum().backward()
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest in this process, where torch is loaded already."""
    monkeypatch.delenv("LASTUSE_AUDIT", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    import torch  # noqa: F401  pytester unloads whatever the inner run imports first

    import lastuse.diagnose.peak
    import lastuse.diagnose.plugin_hooks

    assert lastuse.audit and lastuse.leaks
    return lambda *options: pytester.runpytest("-p", "lastuse.diagnose.plugin", *options)


def test_the_audit_fails_the_run_by_option_or_by_variable(pytester, run, monkeypatch):
    pytester.makepyfile(WASTEFUL)
    assert run().ret == 0
    result = run("--lastuse-audit")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["4.0 KiB  unused  Scale.x"])
    monkeypatch.setenv("LASTUSE_AUDIT", "1")
    assert run().ret == 1


def test_the_projects_allow_list_applies(pytester, run):
    pytester.makepyfile(WASTEFUL)
    pytester.makepyprojecttoml('[tool.lastuse.allow]\n"Scale.x" = "for later"\n"Gone.*" = "old"')
    result = run("--lastuse-audit")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*'Gone.[*]'*"])
    assert "stale" in result.stdout.str()


def test_the_marker(pytester, run):
    pytester.makepyfile(
        """
        import pytest, torch
        kept = []

        @pytest.mark.lastuse(leaks=True, peak="1MiB")
        def test_clean():
            for _ in range(4):
                x = torch.ones(100_000)

        @pytest.mark.lastuse(leaks=True)
        def test_leak():
            kept.append(torch.ones(1024))

        @pytest.mark.lastuse(peak="1MiB")
        def test_peak():
            torch.ones(2**18) + 1

        @pytest.mark.lastuse(peak="much")
        def test_bad_size(): ...

        @pytest.mark.lastuse(leak=True)
        def test_bad_name(): ...
        """
    )
    result = run("--strict-markers")
    result.assert_outcomes(passed=1, failed=4)
    result.stdout.fnmatch_lines(
        [
            "4.0 KiB  held  *kept[[]0]",
            "*was 2.0 MiB, over the limit of 1.0 MiB",
            "*cannot read 'much'*",
            "*takes*",
        ]
    )


def test_switched_off_it_is_installed_and_imports_no_torch(tmp_path):
    (tmp_path / "test_light.py").write_text(
        "import sys\n"
        "def test_light():\n"
        "    assert 'lastuse.diagnose.plugin' in sys.modules and 'torch' not in sys.modules\n"
    )
    environment = {name: value for name, value in os.environ.items() if name != "LASTUSE_AUDIT"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stdout
