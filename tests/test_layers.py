"""Imports point one way, and the layers that plan need no torch."""

import ast
import re
import subprocess
import sys
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch

import lastuse

ROOT = Path(lastuse.__file__).parent
WITHOUT_TORCH = "errors support ir analysis passes placement plan report".split()
WITH_TORCH = """internals devices memory checkpoints ops refcount engines capture jit differentiable
    updates language compiled saved training integrations measuring estimating diagnose cli""".split()
ENTRANCES = (
    "__init__ __main__ planned forwards storage".split()
)  # the package's names, and those in old pickles
ORDER = [*WITHOUT_TORCH, *WITH_TORCH, *ENTRANCES]
# Methods in the public interface whose work lies in a later layer. They import it when they are called.
UPWARD = {"plan/plan.py": "report", "compiled/module.py": "saved"}
WITHOUT_CIRCLES = ["jit", "memory", "ops"]
# Private names of Python, NumPy and Hugging Face. Any other that lastuse does not define counts as torch's.
OTHERS_PRIVATE_NAMES = """_asdict _check_running _current_frames _fields _getframe _name _rand _replace
    _run_module_as_main
    _fix_state_dict_keys_on_load _from_config _keep_in_fp32_modules _model_mapping""".split()


def modules(layer):
    return sorted([*(ROOT / layer).rglob("*.py"), *ROOT.glob(f"{layer}.py")])


def imported_names(source, package):
    """Imports inside functions count, and so do relative ones and the package's own lazy names."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "lastuse":
            names.append(f"lastuse.{node.attr}")
    return names


def imported_layers(source, package):
    inside = [name.split(".")[1] for name in imported_names(source, package) if name.startswith("lastuse.")]
    return {lastuse._HOMES[name].split(".")[1] if name in lastuse._HOMES else name for name in inside}


def circle_in(folder):
    """Some of a folder's modules that import each other in a circle, or none."""
    names = {
        path: ".".join(path.relative_to(folder.parents[1]).with_suffix("").parts).removesuffix(".__init__")
        for path in folder.rglob("*.py")
    }
    known, graph = set(names.values()), {}
    for path, module in names.items():
        package = module if path.stem == "__init__" else module.rpartition(".")[0]
        imported = imported_names(path.read_text(), package)
        graph[module] = known & {name if name in known else name.rpartition(".")[0] for name in imported}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def test_every_folder_and_loose_module_has_its_place():
    found = {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")}
    assert found == set(ORDER)


@pytest.mark.parametrize("layer", [*WITHOUT_TORCH, *WITH_TORCH])
def test_a_layer_imports_none_that_comes_after_it(layer):
    for path in modules(layer):
        allowed = {*ORDER[: ORDER.index(layer) + 1], UPWARD.get(path.relative_to(ROOT).as_posix())}
        package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
        assert imported_layers(path.read_text(), package) <= allowed, path


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    from lastuse.training.step import train_step",
        "import lastuse.training.step",
        "from lastuse import training",
        "from ..training import step",
        "import lastuse\nlastuse.train_step()",
    ],
)
def test_no_form_of_import_goes_unseen(source):
    assert imported_layers(source, "lastuse.ir") == {"training"}


@pytest.mark.parametrize("folder", WITHOUT_CIRCLES)
def test_no_files_of_a_folder_import_each_other_in_a_circle(folder):
    assert modules(folder)
    assert circle_in(ROOT / folder) == []


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    from lastuse.ops.first import name",
        "if TYPE_CHECKING:\n    import lastuse.ops.first",
        "from .. import first",
    ],
)
def test_no_form_of_circle_goes_unseen(source, tmp_path):
    folder = tmp_path / "lastuse" / "ops"
    (folder / "inner").mkdir(parents=True)
    (folder / "first.py").write_text("from lastuse.ops.inner import name")
    (folder / "inner" / "__init__.py").write_text(source)
    assert set(circle_in(folder)) == {"lastuse.ops.first", "lastuse.ops.inner"}


def test_planning_and_the_command_line_import_no_torch():
    paths = [
        path.relative_to(ROOT.parent).with_suffix("") for layer in WITHOUT_TORCH for path in modules(layer)
    ]
    names = [".".join(path.parts).removesuffix(".__init__") for path in paths]
    script = f"import sys, lastuse.cli, {', '.join(names)}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


@cache
def own_private_names():
    """The attributes and methods that lastuse's classes define."""
    names = set()
    for path in ROOT.rglob("*.py"):
        for cls in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef)):
            names |= {node.name for node in cls.body if isinstance(node, ast.FunctionDef)}
            names |= {ast.unparse(node.target) for node in cls.body if isinstance(node, ast.AnnAssign)}
            names |= {node.attr for node in ast.walk(cls) if is_set_on_self(node)}
    return names


def is_set_on_self(node):
    is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_set and ast.unparse(node.value) == "self"


@cache
def torchs_private_names():
    """Those of the kinds of object that lastuse handles."""
    layer = torch.nn.Linear(1, 1)
    tensor, optimizer = layer(torch.ones(1)), torch.optim.SGD(layer.parameters())
    samples = layer, tensor, tensor.grad_fn, tensor.untyped_storage(), optimizer, torch.ops.aten.add.Tensor
    names = {name for sample in samples for name in dir(sample) if is_private(name)}
    return names - {"_name", "_is_all_true", "_is_any_true"}  # one of ctypes' too, and two operators


def private_uses(source):
    """The private names in a module that are not lastuse's own: imported, as attributes, or in strings."""
    found = [name for name in imported_names(source, "lastuse") if re.match(r"torch\b.*\._[A-Za-z]", name)]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and node.value in torchs_private_names():
            found.append(node.value)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) in ("self", "cls", "_aten", "aten", "torch.ops.aten"):
                continue  # an operator's name is data, which saved files hold too
            is_own = node.attr in own_private_names() or node.attr.startswith("_lastuse")
            if node.attr in torchs_private_names() or not (is_own or node.attr in OTHERS_PRIVATE_NAMES):
                found.append(node.attr)
    return found


def test_private_names_of_torch_are_met_in_one_module():
    uses = {path.relative_to(ROOT).as_posix(): private_uses(path.read_text()) for path in ROOT.rglob("*.py")}
    assert uses.pop("internals.py")
    assert {path: names for path, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from torch._C import DispatchKey",
        "from torch.utils import _pytree",
        "torch._C.DispatchKey",
        "tensor._version",
        "operator(name)._op(tensor)",
        "node._forward_cls",
        "vars(module)['_modules']",
    ],
)
def test_no_form_of_private_name_goes_unseen(source):
    assert private_uses(source)
