"""What cannot be captured runs as Python, and the modules that it calls are planned under one budget."""

import copy
import random
import types
import warnings

import pytest
import torch
from checks import allocated_peak, assert_same, assert_same_gradients
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import lastuse

pytestmark = pytest.mark.filterwarnings("ignore:lastuse cannot capture")


def block():
    return nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 16))


class Dropping(nn.Module):
    """Skips layers at random while it trains, and keeps a figure of each call."""

    def __init__(self):
        super().__init__()
        self.layers, self.seen = nn.ModuleList(block() for _ in range(2)), []

    def forward(self, x):
        for layer in self.layers:
            if not self.training or random.random() > 0.3:
                x = x + layer(x)
        self.seen.append(x.mean().item())
        return x.square().mean()


class Holding(nn.Module):
    """Its Python holds `extra` bytes while its layer runs."""

    def __init__(self):
        super().__init__()
        self.layer = block()

    def forward(self, x, extra):
        ballast = torch.ones(int(extra) // 4) if extra > 0 else x
        return self.layer(x).sum() + ballast.sum()


@pytest.mark.runs_as_python
def test_one_warning_names_the_line_and_the_plan_lists_it():
    model, x = Dropping().eval(), torch.randn(1024, 16)
    expected, fast = model(x).detach(), lastuse.compile(model, budget="600KiB")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_same(fast(x), expected, 1e-5)
    (part,) = fast.plan.eager_parts
    assert "test_parts.py:" in part
    assert [part in str(item.message) for item in seen] == [True]
    assert len(model.seen) == 4
    assert any("not known beforehand" in text for text in fast.plan.assumptions)
    assert part in str(fast.plan)
    assert allocated_peak(lambda: fast(x)) <= 600 << 10
    assert "forward" not in vars(model.layers[0])
    with pytest.raises(lastuse.UsageError, match="runs as Python"):
        fast.save("never")
    with pytest.raises(lastuse.CaptureError):
        lastuse.compile(model, whole=True)(x)


@pytest.mark.runs_as_python
def test_what_python_holds_counts_in_the_budget():
    fast, x = lastuse.compile(Holding().eval(), budget="2MiB"), torch.randn(2048, 16)
    for extra in (0, 1600 << 10):
        fast(x, extra := torch.tensor(extra))
        assert allocated_peak(lambda: fast(x, extra)) <= fast.plan.peak_bytes <= 2 << 20  # noqa: B023
    with pytest.raises(lastuse.BudgetError) as refusal:
        fast(x, extra := torch.tensor(2 << 20))
    lastuse.compile(Holding().eval(), budget=refusal.value.smallest)(x, extra)


@pytest.mark.parametrize("as_step", [False, True])
@pytest.mark.runs_as_python
def test_training_in_parts_keeps_one_budget(as_step):
    torch.manual_seed(0)
    model, x = Dropping(), torch.randn(512, 16)
    reference, budget = copy.deepcopy(model), 1 << 20
    if as_step:
        planned = step = lastuse.train_step(model, budget=budget)
    else:
        planned, step = lastuse.apply(model, train=True, budget=budget), lambda x: model(x).backward()
    for each in (lambda x: reference(x).backward(), step):
        random.seed(0)
        torch.manual_seed(0)
        for _ in range(3):
            each(x)
    assert_same(torch.tensor(model.seen), torch.tensor(reference.seen), 1e-5)
    assert_same_gradients(model, reference, 1e-5)
    model.zero_grad()
    random.seed(0)
    assert allocated_peak(lambda: step(x)) <= budget < allocated_peak(lambda: reference(x).backward()) / 3
    assert planned.plan.eager_parts


@pytest.mark.runs_as_python
def test_a_function_has_its_modules_planned():
    layer, x = block().eval(), torch.randn(1024, 16)
    fast = lastuse.compile(lambda x: layer(x) if x.sum() < 1e9 else x, budget="300KiB")
    assert_same(fast(x), layer(x).detach(), 1e-5)
    assert allocated_peak(lambda: fast(x)) <= 300 << 10


@pytest.mark.runs_as_python
def test_the_models_own_error_passes():
    def checked(x):
        if x.numpy() != 0:
            raise FloatingPointError
        return x

    def misshapen(x):
        if x.sum() > 0:
            x = x + 1
        return x.view(5)

    with pytest.raises(FloatingPointError):
        lastuse.compile(checked)(torch.tensor(torch.nan))
    with pytest.raises(RuntimeError, match="invalid for input of size 4"):
        lastuse.compile(misshapen)(torch.ones(4))


class Viewing(nn.Module):
    """Writes through the view that one of its layers returns, and through that view's base."""

    def __init__(self):
        super().__init__()
        self.layer, self.flatten = block(), nn.Flatten(0)

    def forward(self, x):
        hidden = self.layer(x if x.sum() > 0 else -x)
        flat = self.flatten(hidden)
        flat += 1
        hidden.relu_()
        return (flat * hidden.flatten()).mean()


@pytest.mark.runs_as_python
@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_a_view_that_a_part_returns_of_its_argument_can_be_written(budget):
    reference, x = Viewing().eval(), torch.randn(4, 16)
    model = copy.deepcopy(reference)
    found, expected = lastuse.compile(model, train=True, budget=budget)(x), reference(x)
    found.backward(), expected.backward()
    assert_same(found, expected, 1e-5)
    assert_same_gradients(model, reference, 1e-4)


@pytest.mark.runs_as_python
def test_a_transform_around_a_planned_call_is_not_lost():
    model, x = block().eval(), torch.randn(3, 16)
    fast = lastuse.compile(model, train=True)
    fast(x)
    assert_same(torch.func.jvp(fast, (x,), (x,)), torch.func.jvp(model, (x,), (x,)))
    assert fast.plan.eager_parts
    fast(x)
    assert not fast.plan.eager_parts


class Transcriber(nn.Module):
    """Sparse gradients, a packed sequence and CTC loss."""

    def __init__(self):
        super().__init__()
        self.words, self.reader, self.head = nn.Embedding(9, 4, sparse=True), nn.GRU(4, 4), nn.Linear(4, 5)

    def forward(self, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.words(ids), lengths, enforce_sorted=False)
        scores = self.head(nn.utils.rnn.pad_packed_sequence(self.reader(packed)[0])[0]).log_softmax(-1)
        return nn.functional.ctc_loss(scores, ids[:2].t() % 4 + 1, lengths, lengths // 3)


@pytest.mark.runs_as_python
def test_unusual_tensors_train():
    model, inputs = Transcriber(), (torch.randint(9, (7, 2)), torch.tensor([5, 7]))
    reference = copy.deepcopy(model)
    assert_same(lastuse.train_step(model)(*inputs), expected := reference(*inputs), 1e-6)
    expected.backward()
    assert model.words.weight.grad.is_sparse
    torch.testing.assert_close(*([item.grad for item in each.parameters()] for each in (model, reference)))
    assert_same_gradients(model, reference, 1e-5)


class Halved(torch.Tensor):
    """A subclass that stores half its values, as a quantised weight stores fewer bits."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, half):
        made = torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype)
        made.half_of = half
        return made

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Halved(args[0].half_of)
        return op(*(item.half_of * 2 if isinstance(item, Halved) else item for item in args), **kwargs or {})


@pytest.mark.parametrize("is_trained", [False, pytest.param(True, marks=pytest.mark.runs_as_python)])
def test_a_subclass_is_planned_if_it_is_frozen_and_gets_its_gradient_if_not(is_trained):
    weight, x = nn.Parameter(Halved(torch.ones(4)), is_trained), torch.randn(4, requires_grad=True)
    fast = lastuse.compile(lambda x: (x * weight).sum(), train=True)
    fast(x).backward()
    assert x.grad.tolist() == [2.0] * 4
    assert bool(fast.plan.eager_parts) == is_trained
    assert_same(weight.grad, x.detach() if is_trained else None)


def test_an_exported_program_is_not_trained():
    program = torch.export.export(nn.Linear(2, 2), (torch.ones(1, 2),))
    with pytest.raises(lastuse.UsageError, match="custom backward"):
        lastuse.compile(program, train=True)


@pytest.mark.runs_as_python
def test_a_step_runs_the_hooks_on_parameters():
    model = nn.Linear(4, 1)
    model.weight.register_hook(lambda gradient: gradient * 2)
    step = lastuse.train_step(model, loss=lambda model, x: model(x).sum())
    step(torch.ones(1, 4))
    assert model.weight.grad.tolist() == [[2.0] * 4]
    assert not step.plan.eager_parts


def test_a_pipeline_has_each_of_its_modules_planned():
    pipeline = types.SimpleNamespace(first=block().eval(), second=block().eval(), name="text")
    x, fast = torch.randn(1024, 16), lastuse.apply(pipeline, budget="300KiB")
    with torch.no_grad():
        found = pipeline.second(pipeline.first(x))
        assert allocated_peak(lambda: pipeline.second(x)) <= fast.plan.peak_bytes <= 300 << 10
        fast.remove()
        assert_same(found, pipeline.second(pipeline.first(x)), 1e-5)


class Wavy(nn.Module):
    """All that its backward needs has one shape, so a checkpoint cannot tell those tensors apart."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def wave(self, x):
        hidden = self.layer(x)
        return hidden.sin() if hidden.isfinite().all() else hidden

    def forward(self, x, inside=True):
        return (checkpoint(self.wave, x, use_reentrant=False) if inside else self.wave(x)).sum()


@pytest.mark.runs_as_python
@pytest.mark.parametrize("way", ["compile", "around", "apply", "step"])
def test_a_part_under_a_checkpoint_has_eagers_gradients(way):
    reference, x = copy.deepcopy(model := Wavy()), torch.randn(3, 4)
    reference(x).backward()
    if way == "compile":
        lastuse.compile(model, train=True)(x).backward()
    elif way == "around":
        checkpoint(lastuse.compile(model, train=True), x, False, use_reentrant=False).backward()
    elif way == "apply":
        lastuse.apply(model, train=True)
        model(x).backward()
    else:
        lastuse.train_step(model)(x)
    assert_same_gradients(model, reference, 1e-5)


def test_a_checkpoint_notices_a_second_run_that_is_not_planned():
    model = Wavy()
    applied = lastuse.apply(model.layer, train=True)
    loss = model(torch.randn(3, 4))
    applied.remove()
    with pytest.raises(CheckpointError):
        loss.backward()
