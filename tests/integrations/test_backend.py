import copy
import subprocess
import sys

import pytest
import torch
from checks import assert_same_gradients
from torch import nn
from torch.testing import assert_close

import lastuse
from lastuse.integrations.backend import plans


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def new_plans():
    before = plans()
    return lambda: [plan for plan in plans() if plan not in before]


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="lastuse", dynamic=dynamic, options=options or None)


def block(*between):
    return nn.Sequential(nn.Linear(8, 256), *between, nn.GELU(), nn.Linear(256, 8))


class Branching(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.second = first, block()

    def forward(self, x):
        x = self.first(x)
        if x.sum() > 0:
            return self.second(x).square().mean()
        return x.abs().mean()


def test_the_backend_is_found_without_importing_lastuse():
    code = "import torch._dynamo as d; print(d.lookup_backend('lastuse').__module__)"
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert found.stdout.strip() == "lastuse.integrations.backend"


def test_a_model_that_cannot_be_captured_whole_runs_in_planned_stretches(new_plans):
    model, x = Branching(block()).eval(), torch.randn(4096, 8)
    with pytest.raises(lastuse.CaptureError, match="value of a tensor"):
        lastuse.compile(model, x, whole=True)
    fast = compiled(model, budget="1MiB")
    with torch.no_grad():
        for bias in (1, -1, 1):
            model.first[-1].bias.fill_(bias)
            assert_close(fast(x), model(x))
    assert len(new_plans()) == 3
    assert max(plan.peak_bytes for plan in new_plans()) <= 2**20 < new_plans()[0].eager_bytes / 4


def test_sizes_that_vary_for_torch_vary_in_one_plan(new_plans):
    model = block().eval()
    fast = compiled(model, dynamic=True)
    with torch.no_grad():
        assert_close(fast(x := torch.randn(64, 8)), model(x))
        first = new_plans()
        for rows in (33, 7):
            assert_close(fast(x := torch.randn(rows, 8)), model(x))
    assert len(first) == 1 and new_plans() == first


@pytest.mark.parametrize("budget", [None, "2MiB"])
def test_gradients_buffers_and_random_state_are_eagers(budget):
    model = Branching(block(nn.BatchNorm1d(256), nn.Dropout(0.3)))
    nn.init.ones_(model.first[-1].bias)
    eager = copy.deepcopy(model)
    fast = compiled(model, budget=budget)
    for rows in (16, 12):
        outcomes = []
        for call, module in ((fast, model), (eager, eager)):
            torch.manual_seed(rows)
            x = torch.randn(rows, 8, requires_grad=True)
            (loss := call(x) + call(2 * x)).backward()
            gradients = [item.grad for item in module.parameters()]
            outcomes.append((loss, x.grad, gradients, module.state_dict(), torch.get_rng_state()))
        assert_close(*outcomes)
        assert_same_gradients(model, eager, 1e-5)


def test_a_budget_covers_backward(new_plans):
    model, x = block(), torch.randn(8192, 8)
    eager = copy.deepcopy(model)
    compiled(model, budget="2MiB")(x).square().mean().backward()
    eager(x).square().mean().backward()
    assert_close([item.grad for item in model.parameters()], [item.grad for item in eager.parameters()])
    assert_same_gradients(model, eager, 1e-5)
    forward, backward = new_plans()
    assert max(forward.peak_bytes, backward.peak_bytes) <= 2**21 < backward.eager_bytes / 4


@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_an_input_changed_in_place_keeps_its_gradient_and_its_aliases(budget):
    def function(x, weight):
        x.mul_(weight.sin())
        return x.exp(), x[0]

    outcomes = []
    for call in (compiled(function, budget=budget), function):
        source, weight = (torch.linspace(0, 1, 6).view(2, 3).requires_grad_() for _ in range(2))
        result, row = call(x := source * 2, weight)
        result.sum().backward(retain_graph=budget is not None)
        outcomes.append((result, x, source.grad, weight.grad, row.data_ptr() == x.data_ptr()))
    assert_close(*outcomes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budgit": 1}, "no option 'budgit'"),
        ({"freeze": True}, "no option 'freeze'"),
        ({"budget": "x"}, "budget"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(lastuse.Error, match=message):
        compiled(block(), **options)(torch.randn(2, 8))


def test_a_budget_that_is_too_small_is_a_budget_error():
    with torch.no_grad(), pytest.raises(lastuse.BudgetError):
        compiled(block(), budget=100)(torch.randn(64, 8))
