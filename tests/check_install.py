"""Install lastuse from a wheel and from a git URL, outside the checkout, and use it as a new user would.

    python tests/check_install.py

Each environment starts with nothing but links to the installed copies of what `pyproject.toml` requires. So
torch is not fetched again, and a dependency that is used but not declared is missed. The wheel is built from
the working tree, and the URL gives the last commit. Building needs setuptools from the package index.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parent.parent
SMALL_MODEL = """
import torch, lastuse
model = torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.GELU(), torch.nn.Linear(256, 2))
x = torch.ones(4096, 8)
fast = lastuse.compile(model, x, budget="1MiB")
torch.testing.assert_close(fast(x), model(x))
fast.plan.to_html("plan.html")
fast.save("model.lastuse")
torch.testing.assert_close(lastuse.load("model.lastuse")(x), model(x))
print(fast.stats.arena_allocations > 0)
"""
NO_TORCH = "import sys, lastuse, lastuse.cli; assert 'torch' not in sys.modules; print(lastuse.__file__)"


def run(*command, folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=inherited | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done


def required_distributions():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    found, waiting = {}, [(text, "") for text in project["dependencies"]]
    while waiting:
        text, extra = waiting.pop()
        wanted = Requirement(text)
        if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
            distribution = metadata.distribution(wanted.name)
            for extra in {"", *wanted.extras}:
                if found.setdefault((distribution.name, extra), distribution) is distribution:
                    waiting += [(text, extra) for text in distribution.requires or ()]
    return found.values()


def new_environment(folder):
    """Returns its `site-packages`."""
    venv.create(folder, symlinks=True, clear=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for distribution in required_distributions():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    return packages


def git_files(*arguments):
    return run("git", *arguments, folder=CHECKOUT).stdout.splitlines()


def build_wheel(scratch):
    """From a copy, so that the checkout gets no build folder. Also returns the files that were copied."""
    names = git_files("ls-files", "--cached", "--others", "--exclude-standard")
    names = [name for name in names if (CHECKOUT / name).is_file()]
    for name in names:
        (scratch / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, scratch / "source" / name)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", folder=scratch)
    return next(scratch.glob("lastuse-*.whl")), names


def check_install(folder, requirement, files):
    packages, python = new_environment(folder), folder / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, folder=folder)
    wanted = [name.removeprefix("src/") for name in files if name.startswith("src/lastuse/")]
    missing = [name for name in wanted if not (packages / name).exists()]
    assert "lastuse/py.typed" in wanted
    assert not missing, f"not installed: {missing}"
    assert run(python, "-c", NO_TORCH, folder=folder).stdout.startswith(str(packages))
    figures = json.loads(run(folder / "bin" / "lastuse", "demo", "--json", folder=folder).stdout)
    eager, *_, smallest = figures.values()
    assert smallest["peak_bytes"] < eager["peak_bytes"] / 2, figures
    assert run(python, "-c", SMALL_MODEL, folder=folder).stdout == "True\n"


def check_hardships(folder):
    """A home below a plain file cannot be written to, even by root. There only the allocator is built."""
    (folder / "file").touch()
    home = str(folder / "file" / "home")
    homeless = {"HOME": home, "XDG_CACHE_HOME": "", "LASTUSE_CACHE_DIR": ""}
    cases = {
        "not writable": ("True\n", {**homeless, "LASTUSE_NATIVE": "0"}),
        "no C++ compiler": (
            "False\n",
            {"CXX": "absent-compiler", "LASTUSE_CACHE_DIR": str(folder / "empty")},
        ),
    }
    for cause, (has_arena, variables) in cases.items():
        done = run(folder / "bin" / "python", "-c", SMALL_MODEL, folder=folder, **variables)
        notices = [line for line in done.stderr.splitlines() if "Warning" in line]
        assert done.stdout == has_arena
        assert len(notices) == 1, done.stderr
        assert cause in notices[0], done.stderr


def best_seconds(*command, folder):
    def once():
        started = time.perf_counter()
        run(*command, folder=folder)
        return time.perf_counter() - started

    return min(once() for _ in range(5))


def main():
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        # Both environments have one path, so that the second finds the C++ libraries built.
        folder, os.environ["LASTUSE_CACHE_DIR"] = scratch / "environment", str(scratch / "cache")
        check_install(folder, *build_wheel(scratch))
        print("from a wheel: passed", flush=True)
        for command in (("python", "-c", "import lastuse"), ("lastuse", "--help")):
            seconds = best_seconds(folder / "bin" / command[0], *command[1:], folder=folder)
            print(f"{' '.join(command)}: {seconds:.2f} s", flush=True)
        committed = git_files("ls-tree", "-r", "--name-only", "HEAD")
        check_install(folder, f"git+{CHECKOUT.as_uri()}", committed)
        print("from a git URL: passed", flush=True)
        check_hardships(folder)
        print("with a read-only home, and without a compiler: passed")


if __name__ == "__main__":
    main()
