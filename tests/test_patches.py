"""Whatever lastuse changes in torch or Python goes through one helper, and is listed in the docs."""

import ast
import re
from pathlib import Path

import pytest

import lastuse

ROOT = Path(lastuse.__file__).parent
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in ROOT.rglob("*.py")}
HELPER = "support/patching.py"
# These assign attributes by name to the model's objects, or to ones that they have made themselves.
ASSIGN_BY_NAME = """capture/attributes.py capture/containers.py capture/environment.py capture/trees.py
    compiled/module.py saved/state.py""".split()
SETTERS = {"setattr", "delattr", "__setattr__", "__delattr__"}
# Calls that change the process: the helper's, and the hooks and settings that torch and Python offer.
CHANGES = re.compile(
    r"patched|patch_for_good|shadowed_builtin|overridden|watch_data_assignments|register_optimizer_step_\w+"
    r"|register_module_\w+|addaudithook|setprofile|settrace|setrecursionlimit|set_threshold"
)


def called_name(node):
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def root_of(node):
    """`torch` in `torch.nn.Module.forward`, and in `vars(torch)["equal"]`."""
    while isinstance(node, ast.Attribute | ast.Subscript) or called_name(node) == "vars":
        node = node.args[0] if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", None)


def patches_by_hand(source, may_assign_by_name=False):
    """The code that assigns to another library's module or class, or by name to an unknown owner."""
    nodes, foreign, found = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or ""
            if module == "lastuse.internals" or not module.startswith("lastuse"):
                foreign |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    for node in nodes:
        is_attribute = isinstance(node, ast.Attribute) or called_name(getattr(node, "value", None)) == "vars"
        if is_attribute and isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            found += [node] if root_of(node) in foreign else []
        elif called_name(node) in SETTERS:
            owner = root_of(node.args[0]) or ""
            is_own = owner == "self" or owner.startswith("_") or may_assign_by_name
            found += [node] if owner in foreign or not is_own else []
    return list(map(ast.unparse, found))


def test_only_the_helper_replaces_attributes_of_other_libraries():
    found = {path: patches_by_hand(source, path in ASSIGN_BY_NAME) for path, source in SOURCES.items()}
    assert found.pop(HELPER)
    assert {path: code for path, code in found.items() if code} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from torch import nn\nnn.Module.__call__ = call",
        "import torch.nn\ndel torch.nn.Module.forward",
        "import torch as t\nvars(t)['equal'] = equal",
        "from lastuse.internals import TensorBase\nTensorBase.size = size",
        "setattr(owner, name, value)",
        "type.__setattr__(owner, name, value)",
    ],
)
def test_no_form_of_patch_goes_unseen(source):
    assert patches_by_hand(source)


def test_the_docs_list_every_file_that_changes_the_process():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    section = page.partition("## What is patched")[2].partition("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")]
    listed = {path for row in rows for path in re.findall(r"`([\w/]+\.py)`", row)}
    changing = {
        path
        for path, source in SOURCES.items()
        if any(CHANGES.fullmatch(called_name(node)) for node in ast.walk(ast.parse(source)))
    }
    assert changing - listed == set()
    assert listed - SOURCES.keys() == set()
