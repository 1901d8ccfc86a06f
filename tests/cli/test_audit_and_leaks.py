import json
import sys

import pytest

from lastuse.cli import main

POOLING = """
import sys, torch
print(sys.argv[1:], __name__)
torch.nn.functional.avg_pool1d(torch.ones(1, 1024, requires_grad=True) * 2, 2).sum().backward()
"""
TRAINING = """
import sys, torch

def main():
    model, history = torch.nn.Linear(1, 1024), []
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(4):
        logits = model(torch.ones(1))
        logits.sum().backward()
        history.append(logits if "--leak" in sys.argv else None)
        optimizer.step()

main()
"""


@pytest.fixture
def lastuse(tmp_path, monkeypatch, capsys):
    def run(command, source, *arguments):
        monkeypatch.chdir(tmp_path)
        if source is not None:
            (tmp_path / "script.py").write_text(source)
        monkeypatch.setattr(sys, "argv", ["lastuse", command, "script.py", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_audit_prints_one_object_and_passes_arguments_on(lastuse):
    status, out, err = lastuse("audit", POOLING, "--json", "-n", "5", "--fast", "--", "--strict")
    (finding,) = json.loads(out)["findings"]
    assert (status, finding["kind"], finding["bytes"]) == (1, "shape_only", 4096)
    assert finding["source"].endswith("script.py:4")
    assert "['-n', '5', '--fast', '--strict'] __main__" in err


def test_a_strict_audit_shows_pytorchs_findings_and_fails_on_the_scripts(lastuse):
    status, out, _ = lastuse("audit", POOLING, "--strict")
    assert (status, "AvgPool2DBackward0.self" in out) == (0, True)
    own = """
import torch
@torch.library.custom_op("script::first", mutates_args=())
def first(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.clone()
first(torch.ones(1), torch.ones(1))
raise SystemExit(0)
"""
    status, out, _ = lastuse("audit", own, "--strict")
    assert (status, "script::first.b" in out) == (1, True)


def test_leaks_follows_the_optimizers_steps_into_a_function(lastuse):
    assert lastuse("leaks", TRAINING)[0] == 0
    status, out, _ = lastuse("leaks", TRAINING, "--leak", "--json")
    findings = [(each["kind"], each["name"], each["bytes"]) for each in json.loads(out)["findings"]]
    assert (status, findings) == (1, [("held", "history[*]", 4 * 4096)])


def test_a_scripts_own_variables_count_only_when_strict(lastuse):
    source = "import torch\nresult = torch.ones(1024)\n"
    assert lastuse("leaks", source)[0] == 0
    assert "held  result" in lastuse("leaks", source, "--strict")[1]
    assert "held  kept[0]" in lastuse("leaks", source + "kept = [torch.ones(1024)]")[1]


@pytest.mark.parametrize("command", ["audit", "leaks"])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot read the script"),
        ("def f(:", "is not a Python script"),
        ("x = 1\nx / 0", "script.py:2 raised ZeroDivisionError"),
        ("raise SystemExit(3)", "exited with 3"),
    ],
)
def test_a_bad_script_gets_one_message(lastuse, command, source, message):
    status, out, err = lastuse(command, source)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
