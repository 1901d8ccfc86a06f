"""Probes give kernels only valid arguments, leave the generator alone, and stay within the budget."""

import weakref

import pytest
import torch
from checks import allocated_peak, check, check_training
from torch import nn
from torch.nn import functional as F

import lastuse
from lastuse.ir.nodes import Op, Var
from lastuse.ir.operators import HeapReason
from lastuse.ir.types import tensor
from lastuse.ops.stand_ins import ProbeOperand, valid_rows

MIB = 1 << 20


def unprobed(plan):
    trace = plan.layout.trace
    return [
        trace.instructions[at].name
        for at, seen in trace.footprints.items()
        if any(item.unmeasured is HeapReason.PROBE_FAILED for item in seen)
    ]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_are_probed_on_valid_offsets(mode):
    def batch():
        return torch.randint(9, (12,)), torch.tensor([0, 3, 3, 12])

    model = nn.EmbeddingBag(9, 4, mode=mode, include_last_offset=True)
    step = check_training(model, batch, lambda model, *batch: model(*batch).sin().sum())
    assert not unprobed(step.plan)


def test_solvers_are_probed_on_regular_matrices_and_real_pivots():
    def solve(a, b):
        return torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b) + torch.linalg.inv(a)

    assert not unprobed(check(solve, lambda: torch.randn(2, 3, 4, 4).unbind(), exact=True).plan)


def test_an_integer_operand_of_unknown_role_is_never_made_up():
    repeats = Var("repeats", tensor("int64", (5,)))
    assert valid_rows(Op("aten.repeat_interleave.Tensor", (repeats,)), {}) is None


def test_the_global_generator_is_not_touched(monkeypatch):
    def noisy(x):
        return (
            F.dropout(x, 0.37) + torch.randn(3, 11) + torch.rand_like(x).uniform_() + torch.poisson(x.abs())
        )

    x, state = torch.ones(3, 11), torch.get_rng_state()
    monkeypatch.setattr(torch, "set_rng_state", lambda _: None)
    plan = lastuse.compile(noisy, x).plan
    assert torch.equal(torch.get_rng_state(), state)
    assert not unprobed(plan)


def test_a_refusal_does_not_take_what_it_refuses():
    weight, x, refusals = torch.randn(48, 3, 3, 3), torch.randn(1, 3, 420, 420), []

    def convolve(x):
        return F.conv2d(x, weight).logsumexp(1)

    def refuse():
        with pytest.raises(lastuse.BudgetError) as caught:
            lastuse.compile(convolve, x, budget=MIB, exact=True)
        refusals.append(caught.value)

    assert allocated_peak(refuse) < 17 * MIB
    smallest = refusals[0].smallest
    assert 0.9 * smallest < lastuse.compile(convolve, x, budget=smallest, exact=True).plan.peak_bytes


def test_a_refusal_names_scratch_and_the_operator_without_a_rule():
    with pytest.raises(lastuse.BudgetError, match=r"KiB  aten\.\w*fft\w*\.default \(scratch\)"):
        lastuse.compile(lambda x: torch.fft.rfft(x).abs().amax(), torch.randn(10007), budget=100_000)
    with pytest.raises(lastuse.BudgetError, match=r"aten\.histc\.default has no tiling rule.*test_probe"):
        lastuse.compile(lambda x: (x[:, None] * x).histc(), torch.randn(200), budget=20_000)


@pytest.mark.parametrize(
    "function",
    [lambda x: x[x > 0].sum(), lambda x: x.masked_select(x > 0), lambda x: x[x[:, 0] > 0].sort(1)[0].sum()],
)
def test_the_peak_bounds_sizes_that_depend_on_data(function):
    x = torch.rand(300, 100) + 1
    fast = lastuse.compile(function, x, exact=True, arena=False)
    assert allocated_peak(lambda: fast(x)) <= fast.plan.peak_bytes


def test_stand_ins_do_not_wait_for_the_collector(monkeypatch):
    made, make = [], ProbeOperand.make

    def make_when_others_are_gone(self, regular):
        assert sum(item() is not None for item in made) < 3
        made.append(weakref.ref(stand_in := make(self, regular)))
        return stand_in

    monkeypatch.setattr(ProbeOperand, "make", make_when_others_are_gone)
    check(
        lambda x: x.exp().sin().cos().tanh().erf().flip(0).sum(0), lambda: (torch.randn(131, 77),), exact=True
    )
    assert len(made) > 5
