"""Gradients that no plan gives, against eager's: by a returned result, of a gradient, and in batches."""

import copy
import gc
import weakref

import pytest
import torch
from checks import assert_same
from torch import nn
from torch.autograd import grad
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import lastuse
from lastuse.differentiable.rerun import Original


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Layers(nn.Module):
    """Scores and hidden states, with a skip, a shared weight, draws, a buffer and a backward of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 8), nn.Linear(8, 3)
        self.norm, self.dropout, self.gain = nn.BatchNorm1d(8), nn.Dropout(0.25), nn.Parameter(torch.rand(8))

    def forward(self, x, times=2):
        start = self.dropout(self.norm(self.first(x)))
        low = nn.functional.silu(start) * Halved.apply(self.gain)
        high = self.second(self.second(low).tanh()).relu_() + start * low.detach()
        self.last = high
        return self.head(Halved.apply(high) + low).sin() * times, [low, high]


class Hooked(Layers):
    def forward(self, x):
        low = self.first(x).tanh()
        low.register_hook(lambda gradient: gradient * 3)
        high = self.second(low).tanh()
        return self.head(high), [low, high]


class Checkpointed(Layers):
    def forward(self, x):
        low = checkpoint(lambda x: self.dropout(self.first(x)).tanh(), x, use_reentrant=False)
        return self.head(low).sin(), [low]


def same_as_eager(loop, cls=Layers, tolerance=2e-5, **options):
    torch.manual_seed(0)
    model, outcomes = cls(), []
    reference = copy.deepcopy(model)
    lastuse.apply(model, train=True, whole=True, **options)
    for each in (reference, model):
        torch.manual_seed(1)
        found = [loop(each, torch.randn(rows, 8)) for rows in (16, 12)]
        gradients = [item.grad for item in each.parameters()]
        outcomes.append((found, gradients, list(each.buffers()), torch.get_rng_state()))
    assert_same(outcomes[1], outcomes[0], tolerance)


def by_grad(model, x):
    scores, (low, high) = model(x)
    return grad(scores.sum() + low.square().sum() + high.mean(), [low, high, model.first.weight])


def by_grad_alone(model, x):
    scores, (low, _) = model(x)
    return [grad(scores[:, column].sum(), low, retain_graph=True) for column in range(2)]


def between_hidden_states(model, x):
    _, (low, high) = model(x)
    return grad(high.square().sum(), torch.autograd.graph.get_gradient_edge(low))


def by_inputs(model, x):
    scores, (low, high) = model(x)
    (scores.square().sum() + high.sum()).backward(inputs=[low, model.second.bias])
    return low.grad


def retained(model, x):
    scores, hidden = model(x.requires_grad_())
    for item in hidden:
        item.retain_grad()
    scores.square().sum().backward(retain_graph=True)
    scores.sum().backward()
    return [item.grad for item in (x, *hidden)]


def hook_on_a_result_that_is_gone(model, x):
    seen, (scores, hidden) = [], model(x)
    hidden[0].register_hook(seen.append)
    del hidden
    scores.sum().backward()
    return seen


def hooks_that_change(model, x):
    scores, (low, high) = model(x)
    low.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    high.register_hook(lambda gradient: gradient + 1)
    with model.second.weight.register_hook(lambda gradient: gradient * 2):
        (scores.sum() + low.sum()).backward()


def hook_on_the_node(model, x):
    seen, (scores, (low, _)) = [], model(x)
    low.grad_fn.register_prehook(lambda gradients: seen.append(gradients[0]))
    scores.sum().backward()
    return seen


def hook_that_nothing_reaches(model, x):
    scores, (low, _) = model(x)
    scores.register_hook(lambda gradient: gradient * 2)
    low.sum().backward()


def penalty(model, x):
    scores = model(x.requires_grad_())[0]
    (slope,) = grad(scores.sum(), x, create_graph=True)
    ((slope.norm(dim=1) - 1).square().mean() + scores.square().mean()).backward()
    return slope, x.grad


def penalty_on_a_hidden_state(model, x):
    scores, (low, _) = model(x)
    grad(scores.square().sum(), low, create_graph=True)[0].square().sum().backward()


def hessian_times_vector(model, x):
    weights = [model.first.weight, model.second.weight]
    slopes = grad(model(x)[0].square().mean(), weights, create_graph=True)
    return grad(slopes, weights, [torch.randn(8, 8), torch.randn(8, 8)])


def adapted(model, x):
    weights = dict(model.named_parameters())
    for _ in range(2):
        loss = functional_call(model, weights, x)[0].square().mean()
        slopes = grad(loss, [weights["second.weight"]], create_graph=True)
        weights = {**weights, "second.weight": weights["second.weight"] - 0.5 * slopes[0]}
    functional_call(model, weights, x)[0].square().mean().backward()


def batched(model, x):
    scores, (low, _) = model(x)
    vectors = torch.randn(4, *scores.shape)
    first = grad(scores, model.second.weight, vectors, is_grads_batched=True, retain_graph=True)
    second = grad(scores, low, vectors, is_grads_batched=True, retain_graph=True)
    return first, second, torch.vmap(lambda vector: grad(scores, model.second.bias, vector))(vectors)


def frozen_meanwhile(model, x):
    scores, (low, _) = model.requires_grad_()(x)
    model.second.requires_grad_(False)
    return grad(scores.sum(), low)


def model_changed_meanwhile(model, x):
    seen = {}
    with model.second.register_forward_hook(lambda _, args, result: seen.update(last=result) or result * 2):
        scores = model.train()(x, times=3)[0]
    last = seen.pop("last"), model.last
    model.eval()
    found = grad(scores.sum(), last, create_graph=True)
    assert not seen
    assert model.last is last[1]
    assert not model.training
    return found


@pytest.mark.parametrize(
    "loop",
    [
        by_grad,
        by_grad_alone,
        between_hidden_states,
        by_inputs,
        retained,
        hook_on_a_result_that_is_gone,
        hooks_that_change,
        hook_on_the_node,
        hook_that_nothing_reaches,
        penalty,
        penalty_on_a_hidden_state,
        hessian_times_vector,
        adapted,
        batched,
        frozen_meanwhile,
        model_changed_meanwhile,
    ],
)
def test_a_loop_gets_the_gradients_of_eager(loop):
    same_as_eager(loop)


@pytest.mark.parametrize("loop", [retained, hooks_that_change])
def test_the_models_own_hook_runs_once_and_first(loop):
    same_as_eager(loop, Hooked)


def test_a_model_with_a_checkpoint_has_a_double_backward():
    same_as_eager(penalty, Checkpointed)


def test_forward_runs_again_under_the_autocast_that_it_had():
    def loop(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            scores, (low, _) = model(x)
        return grad(scores.float().sum(), low)

    same_as_eager(loop, Hooked, 1e-2)


def test_a_loop_that_watches_nothing_stays_planned(monkeypatch):
    def loop(model, x):
        scores, (low, _) = model(x)
        scores.register_hook(lambda gradient: gradient * 2)
        (scores.sum() + low.sum()).backward()
        scores, _held = model(x)
        return grad(scores.sum(), list(model.parameters()))

    monkeypatch.delattr(Original, "rerun")
    same_as_eager(loop)


def test_a_second_derivative_by_a_hidden_state_is_refused():
    scores, (low, _) = lastuse.compile(Layers(), train=True)(torch.randn(4, 8))
    (slope,) = grad(scores.sum(), low, create_graph=True)
    with pytest.raises(lastuse.UsageError, match="second derivative"):
        grad(slope.square().sum(), low)


def test_a_rerun_leaves_nothing_behind():
    fast = lastuse.compile(Hooked(), train=True)
    by_grad(fast, torch.randn(4, 8))
    gc.disable()
    try:
        dead = weakref.ref(x := torch.randn(4, 8))
        by_grad(fast, x)
        del x
        assert dead() is None
    finally:
        gc.enable()
