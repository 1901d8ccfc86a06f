"""Imports point one way, and the layers that plan need no torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import lastuse

ROOT = Path(lastuse.__file__).parent
WITHOUT_TORCH = ["ir", "analysis", "passes", "placement", "plan"]
ORDER = [*WITHOUT_TORCH, "ops", "frontends", "training", "integrations"]


def modules(layer):
    return sorted((ROOT / layer).rglob("*.py"))


@pytest.mark.parametrize("layer", ORDER)
def test_a_layer_imports_none_that_comes_after_it(layer):
    later = tuple(f"lastuse.{name}." for name in (*ORDER[ORDER.index(layer) + 1 :], "cli"))
    for path in modules(layer):
        imported = [
            node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
        ]
        assert [name for name in imported if f"{name}.".startswith(later)] == [], path


def test_planning_and_the_command_line_import_no_torch():
    paths = [
        path.relative_to(ROOT.parent).with_suffix("") for layer in WITHOUT_TORCH for path in modules(layer)
    ]
    names = [".".join(path.parts).removesuffix(".__init__") for path in paths]
    script = f"import sys, lastuse.cli, {', '.join(names)}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
