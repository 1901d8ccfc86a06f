"""A test whose other outcome only raises is an assertion in the program. A call that fails it is eager's."""

import copy
from contextlib import nullcontext, suppress

import pytest
import torch
from checks import assert_same, assert_same_gradients, check, check_training, generator_states, operators
from torch import nn
from torch.distributions import Categorical, Normal

import lastuse
from lastuse.errors import CheckFailed
from lastuse.jit.as_json.programs import decode_function, encode_function


def by_assert(x):
    assert (x == x).all(), f"{x.isnan().sum()} are NaN"


def by_raise(x):
    if x.isnan().any() or x.isinf().any():
        rows = [at for at, row in enumerate(x) if not row.isfinite().all()]
        print("bad rows")
        raise ValueError(f"rows {rows}")


def by_return(x):
    if bool(x.isfinite().all()):
        return
    raise KeyError("not finite")


def by_number(x):
    if x.isnan().sum().item() > 0:
        raise FloatingPointError(x.isnan().sum().item())


def by_count(x):
    if x.isnan().sum().item():
        raise ValueError("some")


def by_comparison(x):
    if not torch.equal(x, x) or not x.allclose(x, rtol=0):
        raise ValueError("differs from itself")


def by_distribution(x):
    Normal(x, 1.0)


class Checked(nn.Module):
    """Before its check it draws, and changes buffers and an attribute."""

    def __init__(self, test=by_raise):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Dropout(0.5))
        self.last, self.test = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(0.5), nn.Linear(64, 1)), test

    def forward(self, x, extra):
        hidden = self.first(x) + extra
        self.test(hidden)
        self.seen = hidden.detach().sum()
        return self.last(hidden).square().mean()


def batch(is_bad=False):
    extra = torch.zeros(32, 64)
    extra[3, 5] = torch.nan if is_bad else 0
    return torch.randn(32, 8), extra


def outcome(call, model, is_bad):
    """All that a caller can see of one call."""
    torch.manual_seed(0)
    try:
        result = call(*batch(is_bad))
    except Exception as error:
        result = type(error), str(error)
    gradients = [item.grad is None for item in model.parameters()]
    return result, gradients, model.state_dict(), getattr(model, "seen", None), generator_states()


@pytest.mark.parametrize(
    "test", [by_assert, by_raise, by_return, by_number, by_count, by_comparison, by_distribution]
)
def test_a_call_that_fails_raises_eagers_error_and_leaves_eagers_state(test):
    reference = copy.deepcopy(model := Checked(test))
    fast = lastuse.compile(model, whole=True)
    for is_bad in (False, False, True, False):
        with torch.no_grad():
            found, expected = outcome(fast, model, is_bad), outcome(reference, reference, is_bad)
        assert isinstance(expected[0], tuple) == is_bad
        if test is by_assert and is_bad:  # pytest writes the tensors' addresses into the text
            found, expected = ((item[0][0], *item[1:]) for item in (found, expected))
        assert_same(found, expected, 1e-5)
    assert "lastuse.check" in operators(fast.plan)


def with_backward(function):
    def call(*args):
        (loss := function(*args)).backward()
        return loss.detach()

    return call


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("as_step", [False, True])
def test_a_step_that_fails_leaves_no_gradient(as_step, budget):
    reference = copy.deepcopy(model := Checked())
    options = {"budget": budget, "whole": True}
    fast = (
        lastuse.train_step(model, **options)
        if as_step
        else with_backward(lastuse.compile(model, train=True, **options))
    )
    for is_bad in (True, False, True, False):
        assert_same(outcome(fast, model, is_bad), outcome(with_backward(reference), reference, is_bad), 1e-5)
    assert_same_gradients(model, reference, 1e-4)


def test_a_step_by_micro_batches_that_fails_updates_no_weight():
    model = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 4))
    step = lastuse.train_step(
        model,
        loss=lambda model, x: -Categorical(logits=model(x)).entropy().mean(),
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        budget="1MiB",
        whole=True,
    )
    step(x := torch.randn(1024, 8))
    before, x[-1] = copy.deepcopy(model.state_dict()), torch.nan
    with pytest.raises(ValueError, match="Expected parameter logits"):
        step(x)
    assert_same(model.state_dict(), before)
    assert all(item.grad is None for item in model.parameters())


@pytest.mark.parametrize("make", [lambda h: Categorical(logits=h), lambda h: Normal(h, h.exp())])
def test_a_policy_trains_as_one_program(make):
    def loss(model, x):
        policy = make(model(x))
        return (policy.log_prob(policy.sample()) * policy.entropy()).mean()

    check_training(nn.Linear(8, 4), lambda: [torch.randn(16, 8)], loss, whole=True)


def test_the_check_is_what_raises_even_if_a_loop_meets_the_bad_index_first():
    table = torch.randn(10, 512)

    def look_up(ids):
        if (ids >= 10).any():
            raise KeyError("unknown word")
        return table[ids].sum(1)

    fast = check(look_up, lambda: [torch.randint(10, (4096,))], 1e-5, calls=6, budget="256KiB")
    with pytest.raises(KeyError, match="unknown word"):
        fast(torch.arange(4096))


def test_a_cache_is_as_eager_leaves_it():
    def extend(cache, x):
        cache["keys"] = torch.cat([cache["keys"], x])
        by_raise(x)
        cache["values"] = torch.cat([cache["values"], x])

    fast, cache = lastuse.compile(extend, whole=True), {"keys": torch.ones(2, 4), "values": torch.ones(2, 4)}
    with pytest.raises(ValueError, match="rows"):
        fast(cache, torch.full((1, 4), torch.nan))
    assert [len(item) for item in cache.values()] == [3, 2]


def test_a_large_input_is_not_changed_before_the_check_that_precedes_it():
    def update(state, x):
        doubled = x * 2
        by_raise(x.sum(0, keepdim=True))
        state.add_(doubled)

    state = torch.zeros(1024, 512)
    with pytest.raises(ValueError, match="rows"):
        lastuse.compile(update, whole=True)(state, torch.full_like(state, torch.nan))
    assert not state.any()


def catches(x):
    try:
        by_raise(x)
    except ValueError:
        return x.nan_to_num()
    return x + 1


def branches(x):
    if x.sum() > 0:
        if x.size(0) > 10**6:
            raise ValueError("large")
        return x + 1
    return x


def changes_much_first(x):
    by_raise(x.mul_(2))


@pytest.mark.parametrize("function", [catches, branches, changes_much_first])
def test_what_is_no_check_or_cannot_be_undone_is_not_captured(function):
    with pytest.raises(lastuse.CaptureError, match="needs the value"):
        lastuse.compile(function, torch.ones(1024, 512), whole=True)


class Halves:
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return self

    def __next__(self):
        if self.x.sum() < 1:
            raise StopIteration
        self.x = self.x / 2
        return self.x


def iterates(x):
    return sum(Halves(x))


def suppresses(x):
    with suppress(ValueError):
        while True:
            by_raise(x := x * x + 1)
    return x


@pytest.mark.runs_as_python
@pytest.mark.parametrize("function", [iterates, suppresses])
def test_a_loop_that_only_an_error_ends_gives_eagers_result(function, monkeypatch):
    monkeypatch.setattr("lastuse.capture.checks._MOST_REPEATS", 20 if function is suppresses else 1 << 60)
    with pytest.warns(RuntimeWarning, match="needs the value"):
        assert torch.equal(lastuse.compile(function)(torch.ones(8)), function(torch.ones(8)))


def test_a_call_that_goes_on_after_all_gives_eagers_result():
    def either(x):
        if not any(map(bool, x > 0)):
            raise ValueError("none is positive")
        return x + 1

    fast = lastuse.compile(lambda x: either(x) * 2)
    for first in (1.0, -1.0):
        with nullcontext() if first > 0 else pytest.warns(RuntimeWarning, match="raises nothing"):
            assert fast(torch.tensor([first, 1.0])).tolist() == [2 * first + 2, 4]


@pytest.mark.parametrize("engine", ["interp", "vm", "aot"])
def test_every_engine_checks_at_every_size(engine):
    fast = lastuse.compile(
        lambda x: by_number(x) or by_raise(x) or x + 1, engine=engine, dynamic=True, whole=True
    )
    for rows in (8, 5):
        assert fast(torch.ones(rows, 3)).eq(2).all()
        with pytest.raises(ValueError, match="rows"):
            fast(torch.full((rows, 3), torch.inf))


def test_the_plan_of_a_step_with_checks_can_be_kept_on_disk():
    function = lastuse.train_step(Checked(), batch(), budget="min").plan.function
    assert {"lastuse.check", "lastuse.after_checks"} <= {op.name for op in function.body.walk()}
    assert encode_function(decode_function(encode_function(function))) == encode_function(function)


def test_a_saved_program_keeps_its_checks(tmp_path):
    model, (x, extra) = Checked().eval(), batch()
    lastuse.compile(model, (x, extra), whole=True).save(tmp_path / "model")
    loaded = lastuse.load(tmp_path / "model")
    assert_same(loaded(x, extra), model(x, extra).detach(), 1e-5)
    with pytest.raises(CheckFailed, match=r"check at .*test_assertions\.py"):
        loaded(*batch(is_bad=True))
