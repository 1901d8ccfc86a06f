import copy
import dataclasses
import enum
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
import transformers
from memory_support import network, on_linux, on_meta, published, tight, unread
from safetensors.torch import load_file
from torch import nn

import lastuse
from lastuse.errors import UsageError
from lastuse.saved import container
from lastuse.saved.relocation import moved

Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Report:
    scores: torch.Tensor
    notes: dict


class Mood(enum.Enum):
    CALM = "calm"


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied = nn.Linear(16, 256), nn.Linear(256, 16), nn.Linear(16, 256)
        self.tied.weight = self.first.weight
        self.register_buffer("shift", torch.randn(32)[::2], persistent=False)
        self.scale = torch.randn(16)

    def forward(self, x, gain):
        return self.second(self.first(x).relu() * self.tied(x)) * self.scale * gain + self.shift


def example(rows=512):
    return torch.randn(rows, 16), torch.rand(16)


@pytest.fixture
def reloaded(tmp_path):
    def reload(fast):
        fast.save(tmp_path / "model.lastuse")
        return lastuse.load(tmp_path / "model.lastuse")

    torch.manual_seed(0)
    return reload


@pytest.fixture
def no_planning(monkeypatch):
    return lambda: monkeypatch.setattr(
        "lastuse.jit.planning.make_plan", lambda *_: pytest.fail("it planned again")
    )


@pytest.mark.parametrize("engine", ["interp", "vm", "aot"])
def test_the_same_machine_gets_the_same_plan_and_bits(reloaded, no_planning, engine):
    model, args = Network(), example()
    fast = lastuse.compile(model, args, budget="256KiB", engine=engine)
    no_planning()
    loaded = reloaded(fast)
    assert loaded.plan.to_json() == fast.plan.to_json()
    assert torch.equal(loaded(*args), fast(*args))
    assert loaded.stats == fast.stats
    assert loaded.stats.arena_allocations > 0 == loaded.stats.misses


def test_another_thread_count_plans_again_within_the_budget(reloaded, monkeypatch, tmp_path):
    model, args = Network(), example()
    lastuse.compile(model, args, budget="256KiB").save(tmp_path / "file")
    monkeypatch.setattr("lastuse.saved.captures.decode_plan", lambda *_: pytest.fail("the plan was reused"))
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        loaded = lastuse.load(tmp_path / "file")
        assert loaded.plan.peak_bytes <= 256 << 10 < loaded.plan.eager_bytes / 4
        torch.testing.assert_close(loaded(*args), model(*args))
    finally:
        torch.set_num_threads(threads)


def test_weights_keep_their_names_and_ties_and_may_change(reloaded):
    model, args = Network(), example()
    loaded = reloaded(lastuse.compile(model, args))
    assert loaded.state_dict().keys() == model.state_dict().keys()
    assert loaded.tied.weight is loaded.first.weight
    model.load_state_dict(Network().state_dict())
    loaded.load_state_dict(model.state_dict())
    torch.testing.assert_close(loaded.eval().requires_grad_(False)(*args), model(*args))
    loaded.second.bias = model.second.bias = nn.Parameter(torch.randn(16))
    torch.testing.assert_close(loaded(*args), model(*args))
    with pytest.raises(UsageError, match=r"needs .* as .*float32.*, not .*float64"):
        loaded.double()(*args)


def test_a_loaded_model_can_be_copied_reset_profiled_and_saved(reloaded):
    model, args = Network(), example()
    loaded = reloaded(reloaded(lastuse.compile(model, args)))
    loaded.reset()
    for each in (loaded, copy.deepcopy(loaded)):
        torch.testing.assert_close(each(*args), model(*args))
    assert "linear" in str(loaded.profile(*args))


def test_arguments_may_come_by_name_and_with_other_strides(reloaded):
    model, (x, gain) = Network(), example()
    loaded, expected = reloaded(lastuse.compile(model, (x, gain))), model(x, gain)
    torch.testing.assert_close(loaded(gain=gain, x=x), expected)
    torch.testing.assert_close(loaded(x.t().contiguous().t(), gain), expected)


@pytest.mark.parametrize(
    "args", [example(511), (torch.randn(512, 16).double(), torch.rand(16)), (torch.randn(512, 16), 2.0), ()]
)
def test_other_arguments_are_refused_with_both_calls_shown(reloaded, args):
    loaded = reloaded(lastuse.compile(Network(), example()))
    with pytest.raises(UsageError, match=r"saved: float32\[512, 16\], float32\[16\]\n  given: "):
        loaded(*args)


def test_one_tensor_may_serve_for_two_but_not_two_for_one(reloaded):
    x, y = torch.randn(2, 4)
    assert torch.equal(reloaded(lastuse.compile(torch.mul, (x, y)))(x, x), x * x)
    with pytest.raises(UsageError, match="one in several places"):
        reloaded(lastuse.compile(torch.mul, (x, x)))(x, y)


def test_an_input_that_the_call_changes_is_never_copied(reloaded):
    loaded, x = reloaded(lastuse.compile(lambda x: x.add_(1).sum(), torch.zeros(3, 3))), torch.zeros(3, 3)
    assert loaded(x) == x.sum() == 9
    with pytest.raises(UsageError, match="with strides"):
        loaded(x.t())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.complex64])
def test_tensors_of_any_kind_keep_their_values(reloaded, dtype):
    table, empty = torch.arange(12).to(dtype).reshape(3, 4), torch.empty(0, dtype=dtype)
    column, lazy = table[1:, 2], (table * (1j if dtype.is_complex else 1)).conj()

    def function(x):
        return torch.cat([x * column, lazy.sum(0, dtype=dtype), empty, table[0]])

    x = torch.ones(2, dtype=dtype)
    assert torch.equal(reloaded(lastuse.compile(function, x))(x), function(x))


def test_frozen_weights_are_folded_again(reloaded):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval(), torch.randn(2, 3, 9, 9)
    fast = lastuse.compile(model, x, freeze=True)
    assert torch.equal(reloaded(fast)(x), fast(x))


def test_variable_sizes_keep_their_conditions(reloaded):
    def halves(x, count):
        return x.reshape(-1, 2, 4).sum(1) * count if x.size(0) > 4 else x

    loaded = reloaded(lastuse.compile(halves, (torch.randn(64, 4), 3), dynamic=True))
    for rows in (6, 64, 1000):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(loaded(x, 3), halves(x, 3))
    for args in ((torch.randn(4, 4), 3), (torch.randn(7, 4), 3), (torch.randn(64, 4), 5)):
        with pytest.raises(UsageError, match="cannot serve"):
            loaded(*args)


def test_results_keep_their_structure(reloaded):
    labels = ["cat", "dog"]

    def describe(x):
        notes = {
            "labels": labels,
            (1, 2.5): Mood.CALM,
            "dtype": x.dtype,
            "shape": x.shape,
            "none": float("nan"),
        }
        return Report(x * 2, notes), Pair(x.min(), x.max()), x.max(0), x[x > 0]

    x = torch.randn(8, 3)
    report, pair, top, positive = reloaded(lastuse.compile(describe, x))(x)
    assert type(report) is not Report
    assert type(report).__name__ == "Report"
    assert torch.equal(report.scores, x * 2)
    assert repr(report.notes) == repr({**describe(x)[0].notes, (1, 2.5): "calm"})
    assert pair == (pair.low, pair.high) == (x.min(), x.max())
    assert isinstance(top, torch.return_types.max)
    assert torch.equal(positive, x[x > 0])


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.total = torch.zeros(4)

    def forward(self, x, log):
        self.total = self.total + x.sum(0)
        self.unread = log["last"] = self.norm(x)
        return self.total * 2


def test_state_and_arguments_change_as_the_model_changes_them(reloaded):
    model, x = Running(), torch.randn(8, 4)
    loaded = reloaded(lastuse.compile(model, (x, {})))
    for step in range(4):
        loaded, logs = reloaded(loaded) if step == 2 else loaded, ({}, {})
        torch.testing.assert_close(loaded(x, logs[0]), model(x, logs[1]))
        torch.testing.assert_close(*logs)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_kept_results_and_branches(reloaded):
    class Branching(nn.Sequential):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (super().forward(x),))

    model, x = Branching(nn.Linear(4, 4), nn.ReLU()), torch.rand(3, 4)
    loaded = reloaded(lastuse.compile(model, x, keep="1"))
    for sign, function in ((1, torch.sin), (-1, torch.cos)):
        torch.testing.assert_close(loaded(sign * x), function(model[0](sign * x).relu()))
        torch.testing.assert_close(loaded.kept, {"1": model[0](sign * x).relu()})


class Lazy(nn.Module):
    first = None

    def forward(self, x):
        self.first = x.clone() if self.first is None else self.first
        return x - self.first


def test_what_a_file_cannot_hold_is_refused(reloaded):
    x = torch.randn(4)
    with pytest.raises(UsageError, match="no plan to save"):
        reloaded(lastuse.compile(torch.sin))
    with pytest.raises(UsageError, match="function among the arguments"):
        reloaded(lastuse.compile(lambda x, function: function(x), (x, lambda x: x + 1)))
    with pytest.raises(UsageError, match="training has changed"):
        reloaded(lastuse.compile(nn.Dropout(), x).eval())
    with pytest.raises(UsageError, match="would change first"):
        reloaded(fast := lastuse.compile(Lazy(), x))
    fast(x), fast(x)
    assert torch.equal(reloaded(fast)(2 * x), x)


FRESH = """
import sys
sys.modules["transformers"] = None
import torch, lastuse
model = lastuse.load("model.lastuse")
assert "torch._dynamo" not in sys.modules
for inputs, logits, keys in torch.load("cases.pt"):
    result = model(**inputs)
    assert result.logits is result["logits"]
    torch.testing.assert_close(result.logits, logits)
    torch.testing.assert_close(list(result.values())[1].layers[0].keys, keys)
print(type(result).__name__)
"""


def test_a_fresh_process_needs_neither_the_source_nor_transformers(reloaded, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model, ids, cases = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (2, 9)), []
    for mask in (torch.ones_like(ids), (torch.arange(9) < torch.tensor([[9], [6]])).long()):
        expected = model(**(inputs := {"input_ids": ids, "attention_mask": mask}))
        cases.append((inputs, expected.logits, expected[1].layers[0].keys))
    torch.save(cases, tmp_path / "cases.pt")
    loaded = reloaded(lastuse.compile(model, kwargs=cases[0][0]))
    assert type(loaded(**cases[0][0])) is type(expected)
    done = subprocess.run([sys.executable, "-c", FRESH], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "CausalLMOutputWithPast\n", done.stderr


def test_a_saved_file_is_a_safetensors_file_with_the_weights_under_their_names(tmp_path):
    model = network()
    lastuse.compile(model, torch.zeros(2, dtype=torch.long)).save(tmp_path / "file")
    torch.testing.assert_close(load_file(tmp_path / "file"), dict(model.state_dict()))


@on_linux
def test_under_a_limit_the_weights_stay_in_the_saved_file_as_narrow_as_they_were(tmp_path):
    eager, ids = published(network(), tmp_path / "weights"), torch.randint(300, (3, 40))
    model = lastuse.map_weights(on_meta(), tmp_path / "weights")
    lastuse.compile(model, ids).save(tmp_path / "file")
    assert load_file(tmp_path / "file")["1.weight"].dtype == torch.bfloat16
    for memory in (None, tight()):
        loaded = lastuse.load(tmp_path / "file", memory=memory)
        torch.testing.assert_close(loaded(ids), eager(ids).detach(), rtol=1e-4, atol=1e-5)
        assert unread(loaded) == (unread(model) if memory else set())
    assert len(unread(model)) == 3


def test_a_file_from_a_device_that_is_not_here_loads_on_another(tmp_path):
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    lastuse.compile(lambda x: model(x) + torch.arange(4, device=x.device), x).save(tmp_path / "file")
    description, storages = container.read(tmp_path / "file")
    container.write(
        tmp_path / "file", moved(description, {"cpu": "cuda:7"}), dict(zip("ab", storages, strict=True))
    )
    with pytest.raises(lastuse.UsageError, match=r'saved on cuda:7.*device="cpu"'):
        lastuse.load(tmp_path / "file")
    torch.testing.assert_close(
        lastuse.load(tmp_path / "file", device="cpu")(x), model(x).detach() + torch.arange(4)
    )
