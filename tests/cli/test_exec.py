"""`lastuse exec`."""

import re
import signal
import subprocess
import sys

import pytest
import torch
from memory_support import on_linux

pytestmark = on_linux
LAST_LINE = re.compile(r"lastuse: peak .+, read .+, written .+, compiling [\d.]+ s\n$")
SURROUNDINGS = """
import atexit, pickle, sys
class Own: ...
atexit.register(lambda: print(len(pickle.dumps(Own()))))
print(sys.argv[1:], __name__, sys.path[0], input(), "torch" in sys.modules, __file__)
"""
TRAINING = """
import copy, os, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from torch import nn
torch.manual_seed(0)
layers = [nn.Linear(2048, 2048) for _ in range(6)]
model = nn.Sequential(nn.Linear(16, 2048), *layers, nn.Dropout(0.5), nn.Linear(2048, 4))
average, speeds = copy.deepcopy(model).eval(), [torch.zeros_like(item) for item in model.parameters()]
data = torch.utils.data.TensorDataset(torch.randn(12, 16), torch.randint(4, (12,)))
for x, labels in torch.utils.data.DataLoader(data, 4, num_workers=1):
    loss = nn.CrossEntropyLoss()(model(x), labels)
    loss.backward()
    with torch.no_grad():
        for weight, mean, speed in zip(model.parameters(), average.parameters(), speeds):
            weight -= 0.01 * speed.mul_(0.9).add_(weight.grad)
            mean.lerp_(weight, 0.5)
    model.zero_grad()
    print(loss.item(), average(x).sum().item())
with torch.no_grad():
    print(nn.Linear(1, 8192)(torch.ones(8192, 1)).mean().item())  # a result that no plan has room for
torch.save(model[-1], "head.pt")
status = dict(line.split(":") for line in open("/proc/self/status"))
is_planned = "Planned" in type(model.forward).__name__
print(status["RssAnon"].split()[0], int(is_planned), torch.get_num_threads(), file=sys.stderr)
"""
TOOLS = """
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
class Unhashable(nn.Linear):
    __hash__ = None
model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(2, 4)
y = model(x)
print("Planned" in type(model.forward).__name__)
print(torch.jit.trace(model, x)(x).allclose(y))
print(torch.compile(model, backend="eager", fullgraph=True)(x).allclose(y))
with FlopCounterMode(display=False) as counter:
    model(x)
print(counter.get_total_flops())
print(Unhashable(4, 4)(x).shape == nn.Sequential(Unhashable(4, 4))(x).shape)
"""
SHARING = """
import copy, torch
from torch import nn
torch.manual_seed(0)
model, x = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.5)), torch.randn(2, 4)
results = [model(x)]
model.append(steeper := copy.copy(model[1]))
steeper.negative_slope = 3.0
results += [model(x), steeper(x)]
wrapper = nn.Linear(4, 4)
wrapper.forward = model.forward
results += [wrapper(x), wrapper(x), copy.deepcopy(wrapper)(x)]
print(*torch.cat(results).flatten().tolist())
"""


def run(folder, *words, memory=None, **options):
    start = ["-m", "lastuse", "exec", "--memory", memory] if memory else []
    command = [sys.executable, *start, *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)


@pytest.mark.parametrize("form", [["job.py"], ["-m", "job"], ["folder"]])
def test_a_script_sees_what_it_sees_under_python(tmp_path, form):
    (tmp_path / "folder").mkdir()
    for name in ("job.py", "folder/__main__.py"):
        (tmp_path / name).write_text(SURROUNDINGS)
    words = [*form, "--memory", "-m", "--help", "--", "x"]
    alone, limited = (run(tmp_path, *words, memory=memory, input="typed\n") for memory in (None, "1GiB"))
    assert (limited.returncode, limited.stdout) == (0, alone.stdout) and "typed" in alone.stdout
    assert LAST_LINE.fullmatch(limited.stderr)


@pytest.mark.parametrize("ending", ["exit(7)", "exit('no')", "1 / 0", "1 +", "raise EOFError"])
def test_it_ends_as_it_does_under_python(tmp_path, ending):
    (tmp_path / "job.py").write_text(ending)
    alone, limited = (run(tmp_path, "job.py", memory=memory) for memory in (None, "1GiB"))
    assert limited.returncode == alone.returncode != 0
    assert LAST_LINE.sub("", limited.stderr) == alone.stderr != limited.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_it(tmp_path, number):
    lines = [
        "import signal",
        "signal.signal(2, signal.default_int_handler)",
        f"signal.raise_signal({number:d})",
    ]
    (tmp_path / "job.py").write_text("\n".join(lines))
    assert run(tmp_path, "job.py", memory="1GiB").returncode == -number


@pytest.mark.parametrize(
    ("memory", "words", "message"),
    [
        ("1GiB", ["missing.py"], "cannot read"),
        ("1GiB", ["-m", "missing"], "no module"),
        ("lots", ["."], "limit"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, memory, words, message):
    done = run(tmp_path, *words, memory=memory)
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_an_unchanged_script_trains_inside_the_limit_with_its_own_results(tmp_path):
    (tmp_path / "job.py").write_text(TRAINING)
    alone, limited = run(tmp_path, "job.py"), run(tmp_path, "job.py", memory="460MiB")
    assert limited.returncode == 0, limited.stderr
    found, expected = (torch.tensor(list(map(float, side.stdout.split()))) for side in (limited, alone))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    anonymous, is_planned, threads = map(int, LAST_LINE.sub("", limited.stderr).split())
    assert anonymous < 400 << 10 < int(alone.stderr.split()[0]) and (is_planned, threads) == (1, 1)
    assert b"lastuse" not in (tmp_path / "head.pt").read_bytes()


def test_torchs_own_tools_see_the_model_as_it_is_written(tmp_path):
    (tmp_path / "job.py").write_text(TOOLS)
    done = run(tmp_path, "job.py", memory="2GiB")
    assert (done.returncode, done.stdout.split()) == (0, ["True", "True", "True", "64", "True"]), done.stderr


def test_a_shallow_copy_and_a_borrowed_forward_run_what_they_run_under_python(tmp_path):
    (tmp_path / "job.py").write_text(SHARING)
    alone, limited = run(tmp_path, "job.py"), run(tmp_path, "job.py", memory="2GiB")
    assert limited.returncode == 0, limited.stderr
    found, expected = (torch.tensor(list(map(float, side.stdout.split()))) for side in (limited, alone))
    torch.testing.assert_close(found, expected)
