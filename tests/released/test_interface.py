"""Every name, argument, member, variable and flag in the released manual. Add to this; remove nothing."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from torch import nn

import lastuse
from lastuse import placement
from lastuse.cli import app, main

OPTIONS = "budget=None, dynamic=None, exact=False, freeze=False, engine='auto', arena=True, keep=()"
SIGNATURES = {
    "compile": f"(model=None, args=None, kwargs=None, *, {OPTIONS})",
    "apply": "(model, args=None, kwargs=None, **options)",
    "load": "(path)",
    "register_op": "(op, *, shape_only=(), tiling=None)",
    "train_step": "(model, args=None, kwargs=None, *, loss=None, optimizer=None, budget=None, dynamic=None, "
    "clip_grad_norm=None, process_group=None)",
    "audit": "(allow=(), strict=False)",
    "leaks": "()",
    "placement.Buffer": "(lower, upper, size, alignment=1, offset=None)",
    "placement.solve": "(buffers, capacity=None, time_limit=10.0)",
    "placement.check": "(buffers, offsets, capacity=None, ids=None)",
    "placement.lower_bound": "(buffers)",
    "placement.height": "(buffers, offsets)",
}
MODEL_FLAGS = "--budget 1MiB --train --batch 2 --seq 8 --json"
COMMANDS = [
    "demo --json",
    f"plan hf:NAME {MODEL_FLAGS} --exact --program --html a.html --csv a.csv",
    f"bench hf:NAME {MODEL_FLAGS} --exact --inductor --rounds 1",
    f"estimate hf:NAME {MODEL_FLAGS} --optimizer adamw --fits 8GiB",
    "run a.lu --engine vm --cycles collect --show parsed --json",
    "audit a.py --strict --json",
    "leaks a.py --strict --json",
    "pack a.csv --capacity 1MiB -o b.csv --output b.csv --html a.html --time-limit 1 --json",
]
PLAN = "peak_bytes assumptions arena_bytes lower_bound_bytes eager_bytes resident_bytes breakdown"
FINDING = "kind name source count bytes detail fix"
MODEL_FILE = """
import torch

class Loss(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).mean()

def make():
    return Loss(4, 4), (torch.ones(2, 4),)
"""


def missing(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).eval()


@pytest.fixture
def x():
    return torch.randn(3, 4)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(line, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["lastuse", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        output, errors = capsys.readouterr()
        assert (stop.value.code or 0) == status, errors
        return json.loads(output) if "--json" in line else output

    return run


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    """Only optional keywords may be added."""
    home, _, last = name.rpartition(".")
    parameters = inspect.signature(getattr(placement if home else lastuse, last)).parameters.values()
    released = re.findall(r"\w+", SIGNATURES[name])
    bare = [
        item.replace(annotation=item.empty)
        for item in parameters
        if item.name in released or item.kind is not item.KEYWORD_ONLY or item.default is item.empty
    ]
    assert str(inspect.Signature(bare)) == SIGNATURES[name]


@pytest.mark.parametrize(
    "kind", ["Capture", "Budget", "Program", "Placement", "UnusedInput", "Format", "Usage"]
)
def test_errors(kind):
    assert issubclass(getattr(lastuse, f"{kind}Error"), lastuse.Error)


def test_a_compiled_model(model, x):
    fast = lastuse.compile(model, keep=["1"])
    assert fast.plan is None
    torch.testing.assert_close(fast(x), model(x))
    assert fast.kept["1"].shape == (3, 8)
    assert fast.state_dict().keys() == model.state_dict().keys()
    assert not missing(fast.stats, "arena_allocations heap_allocations misses")
    profile = fast.profile(x)
    for row in (profile.operations[0], profile.operators[0]):
        assert not missing(row, "operator calls seconds bytes")
    fast.release()
    fast.reset()
    assert fast.plan is None


def test_a_plan(model, x):
    plan = lastuse.compile(model, x, freeze=True).plan
    assert not missing(plan, f"{PLAN} _repr_html_")
    assert "frozen weights" in plan.breakdown
    assert sum(plan.breakdown.values()) == plan.resident_bytes + plan.peak_bytes
    assert json.loads(plan.to_json())["peak_bytes"] == plan.peak_bytes
    plan.to_html(path="plan.html")
    assert str(plan) and Path("plan.html").exists()


@pytest.mark.parametrize(
    "options",
    [
        *({"budget": budget} for budget in ("64MiB", "1.5 GB", "512m", 1 << 20, "min")),
        *({"engine": engine} for engine in ("interp", "vm", "aot", "auto")),
        {"dynamic": True},
        {"dynamic": False, "exact": True, "arena": False},
    ],
    ids=str,
)
def test_options(model, x, options):
    torch.testing.assert_close(lastuse.compile(model, (x,), {}, **options)(x), model(x))


def test_a_budget_error_names_one_that_works(model, x):
    with pytest.raises(lastuse.BudgetError) as raised:
        lastuse.compile(model, x, budget=1)
    lastuse.compile(model, x, budget=raised.value.smallest)


def test_decorators_and_exported_programs(model, x):
    for decorate in (lastuse.compile, lastuse.compile(budget="1MiB")):
        assert torch.equal(decorate(lambda x: x + 1)(x), x + 1)
    torch.testing.assert_close(lastuse.compile(torch.export.export(model, (x,)))(x), model(x))


def test_apply_save_and_load(model, x):
    fast = lastuse.apply(model, budget="1MiB")
    expected = model(x)
    fast.save(path="model.lastuse")
    fast.remove()
    assert model(x).requires_grad
    loaded = lastuse.load("model.lastuse")
    assert torch.equal(loaded(x), expected)
    assert not missing(loaded, "plan stats release profile save state_dict")


def test_register_op(x):
    @torch.library.custom_op("released::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @torch.library.custom_op("released::ones_like", mutates_args=())
    def ones_like(like: torch.Tensor) -> torch.Tensor:
        return torch.ones(like.shape)

    double.register_fake(torch.empty_like)
    lastuse.register_op(double, tiling="...r* -> ...r*")
    lastuse.register_op(ones_like, shape_only=["like"])
    assert torch.equal(lastuse.compile(lambda x: double(x))(x), x * 2)


def test_training_and_estimates(model, x):
    def loss(model, x):
        return model(x).mean(), {"rows": x.sum()}

    options = {"loss": loss, "optimizer": torch.optim.SGD(model.parameters()), "budget": "1MiB"}
    step = lastuse.train_step(model, clip_grad_norm=1.0, **options)
    step.accumulate(x)
    value, extras = step(x)
    assert value.shape == extras["rows"].shape == () and step.grad_norm > 0
    assert not missing(step.plan, PLAN) and not missing(step.stats, "misses")
    step.release()
    step.reset()
    assert list(inspect.signature(lastuse.estimate).parameters)[:3] == ["model", "args", "kwargs"]
    plan = lastuse.estimate(model, x, train=True, **options)
    assert not missing(plan, f"{PLAN} to_json to_html eager_breakdown process_bytes eager_process_bytes")


def test_the_backend(x):
    from lastuse.integrations.backend import plans

    options = {"budget": "1MiB", "exact": True, "engine": "vm", "arena": False}
    fast = torch.compile(lambda x: x.sin() + 1, backend="lastuse", options=options)
    assert torch.equal(fast(x), x.sin() + 1)
    assert not missing(plans()[-1], PLAN)


@pytest.mark.parametrize("name", ["Trainer", "Seq2SeqTrainer"])
def test_trainers(name, model):
    import transformers

    arguments = transformers.Seq2SeqTrainingArguments("out", use_cpu=True, report_to=[])
    trainer = getattr(lastuse.integrations, name)(model, arguments, train_dataset=[], budget="1MiB")
    assert isinstance(trainer, getattr(transformers, name))
    assert trainer.plan is trainer.evaluation_plan is None


def test_audit():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def audited(**options):
        with lastuse.audit(**options) as report:
            Scale.apply(torch.ones(4, requires_grad=True) * 2).sum().backward()
        return report

    (finding,) = audited().findings
    assert (finding.kind, finding.name) == ("unused", "Scale.x")
    assert not missing(finding, f"{FINDING} fixable")
    with pytest.raises(lastuse.UnusedInputError):
        audited(strict=True)
    report = audited(allow={"Scale.*": "a reason", "Other.*": "a reason"}, strict=True)
    assert (len(report.allowed), len(report.stale), report.notes) == (1, 1, [])
    assert audited(allow=["Scale.*"]).allowed
    Path("pyproject.toml").write_text('[tool.lastuse.allow]\n"Scale.x" = "a reason"\n')
    assert audited().allowed


def test_leaks():
    history = []
    with lastuse.leaks() as report:
        for _ in range(3):
            history.append(torch.ones(64))
            report.step()
    (finding,) = report.findings
    assert (finding.kind, finding.name) == ("held", "history[*]")
    assert not missing(finding, FINDING) and not missing(report, "notes")


@pytest.mark.lastuse(leaks=True, peak="1MiB")
def test_the_marker(request):
    assert request.config.pluginmanager.has_plugin("lastuse-marker")


@pytest.mark.parametrize(("flags", "variable"), [(["--lastuse-audit"], ""), ([], "1")])
def test_switching_on_the_audit_of_tests(flags, variable, monkeypatch):
    monkeypatch.setenv("LASTUSE_AUDIT", variable)
    found = []

    class Spy:
        def pytest_sessionstart(self, session):
            found.append(session.config.pluginmanager.has_plugin("lastuse-audit"))

    pytest.main([*flags, "-q", "-p", "no:cacheprovider", "--collect-only", "."], plugins=[Spy()])
    assert found == [True]


def test_variables_of_the_build(tmp_path):
    """The compiler only notes its arguments."""
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/arguments\nexit 1\n')
    compiler.chmod(0o755)
    script = "from lastuse.devices.cpu import arena; assert not arena.is_available()"
    variables = {"CXX": str(compiler), "LASTUSE_CXXFLAGS": "-DMINE", "LASTUSE_CACHE_DIR": f"{tmp_path}/cache"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
    assert "-DMINE" in Path("arguments").read_text() and Path("cache").is_dir()


def test_switching_off_native_code(monkeypatch):
    from lastuse.devices.cpu import extensions

    monkeypatch.setenv("LASTUSE_NATIVE", "0")
    monkeypatch.setattr(extensions, "_extensions", [])
    assert extensions.Extension(lambda: "a library")() is None


def test_programs():
    text = """
    extern @twice(Int) -> Int
    def @main(%k: Option[Int]) {
      match (%k) { None => None, Some(%n) => Some((ref(@twice(%n)), fn(%x) { %x + %n })) }
    }
    """
    fast = lastuse.compile(lastuse.parse(text, externs={"twice": lambda n: 2 * n}))
    result = fast(fast.value({"Some": [2]}))
    ((cell, add),) = result.fields
    assert (result.constructor, cell.read(), add(1)) == ("Some", 4, 3)
    assert fast({"None": []}).to_python() == {"None": []}
    assert str(fast.program).startswith("lowered") and not missing(fast, "plan stats")


def test_placement():
    buffers = [placement.Buffer(0, 2, size=4), placement.Buffer(1, 3, 3, alignment=4, offset=4)]
    assert not missing(buffers[0], "lower upper size alignment offset")
    offsets = placement.solve(buffers, "7B")
    placement.check(buffers, offsets)
    assert placement.height(buffers, offsets) == placement.lower_bound(buffers) == 7
    with pytest.raises(lastuse.PlacementError) as raised:
        placement.solve(buffers, capacity=6)
    assert raised.value.proved


@pytest.mark.parametrize("line", COMMANDS)
def test_flags(line):
    name, *words = line.split()
    subcommand = typer.main.get_command(app).commands[name]
    declared = {flag for parameter in subcommand.params for flag in parameter.opts}
    assert {word for word in words if word.startswith("-")} <= declared
    subcommand.make_context(name, words)


def test_plan_and_estimate_commands(command):
    Path("model.py").write_text(MODEL_FILE)
    assert "peak_bytes" in command("plan model.py:make --exact --html a.html --csv a.csv --json")
    torch.export.save(torch.export.export(nn.Linear(4, 4), (torch.ones(2, 4),)), "model.pt2")
    command("plan model.pt2 --program")
    command("plan model.py:make --budget 1", status=1)
    command("plan absent.py:make", status=2)
    for optimizer in ("adamw", "adam", "adafactor", "sgd", "momentum"):
        facts = command(f"estimate model.py:make --train --optimizer {optimizer} --json")
        assert {"resident", "working", "overhead_bytes", "process_bytes"} <= facts["eager"].keys()


def test_run_command(command):
    Path("a.lu").write_text("def @main() { Some(1) }")
    for engine in ("interp", "vm", "aot", "auto"):
        facts = command(f"run a.lu --engine {engine} --cycles report --json")
        assert facts["result"] == {"Some": [1]}
    counts = "peak_tensor_bytes objects_allocated objects_reused cycles_collected leaked_objects"
    assert set(counts.split()) <= facts["stats"].keys()
    assert {"cells", "closures", "refs", "tensors"} <= facts["stats"]["allocated_by_kind"].keys()
    for stage in "parsed suspects inline borrow release reuse overwrite bytecode python".split():
        assert command(f"run a.lu --show {stage}")


@pytest.mark.parametrize("name", ["audit", "leaks"])
def test_script_commands(name, command):
    Path("a.py").write_text("import sys\nassert sys.argv[1:] == ['--strict']")
    assert command(f"{name} a.py --strict --json -- --strict")["findings"] == []


@pytest.mark.parametrize("columns", ["id,lower,upper", "buffer,start,end", "buffer_id,begin,upper"])
def test_pack_command(columns, command):
    Path("a.csv").write_text(f"{columns},size,alignment,offset,gaps,hint\na,0,2,4,2,,,\n")
    facts = command("pack a.csv --capacity 4 -o b.csv --html a.html --time-limit 1 --json")
    shared = {"buffers": 1, "lower_bound_bytes": 4}
    expected = {"fits": True, "capacity_bytes": 4, "height_bytes": 4, "offsets": {"a": 0}, **shared}
    assert facts.items() >= expected.items()
    assert Path("b.csv").read_text().startswith("id,lower,upper,size,alignment,offset\n")
    facts = command("pack a.csv --capacity 3 --json", status=1)
    assert facts.items() >= {"fits": False, "proved": True, **shared}.items() and facts["message"]
