"""`train=True` against the same loop in eager."""

import copy
import gc
import weakref

import pytest
import torch
from checks import allocated_peak, assert_same, assert_same_gradients, operators
from torch import nn
from torch.utils.checkpoint import checkpoint

import lastuse


class Two(nn.Module):
    """Two results, one of which has a layer to itself."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.3), nn.Tanh())
        self.first, self.second = nn.Linear(64, 4), nn.Linear(64, 2)

    def forward(self, x):
        hidden = self.body(x)
        return self.first(hidden).sigmoid(), self.second(hidden)


def same_as_eager(loop, model=None, tolerance=1e-5, **options):
    torch.manual_seed(0)
    model = model or Two()
    reference, outcomes = copy.deepcopy(model), []
    fast = lastuse.apply(model, train=True, whole=True, **options)
    for each in (reference, model):
        torch.manual_seed(1)
        outcomes.append((loop(each), list(each.buffers()), torch.get_rng_state()))
    assert_same(outcomes[1], outcomes[0], tolerance)
    if any(item.grad is not None for item in reference.parameters()):
        assert_same_gradients(model, reference, tolerance)
    else:
        assert all(item.grad is None for item in model.parameters())
    return fast


def batch(rows=16):
    return torch.randn(rows, 8)


def scaled_and_accumulated(model):
    for scale in (3.0, 0.25):
        (model(batch())[0].square().mean() * scale).backward()


def several_forwards(model):
    first, second = model(batch())[0], model(batch())[0]
    (first * second).sum().backward()


def the_other_result(model):
    for _ in range(2):
        model(batch())[1].square().sum().backward()


def results_in_turn(model):
    for chosen in ((0,), (0, 1), (1,), (1,)):
        results = model(batch())
        sum(results[at].square().sum() for at in chosen).backward()


def retained(model):
    first, second = model(batch())
    first.sum().backward(retain_graph=True)
    torch.rand(3)
    second.square().sum().backward(retain_graph=True)
    first.square().sum().backward()


def gradient_of_input(model):
    x = batch().requires_grad_()
    return torch.autograd.grad(model(x * 2)[0].square().sum(), [x, model.first.weight])


def chosen_inputs(model):
    model(batch())[0].square().sum().backward(inputs=[model.first.bias])


def hooks(model):
    seen = []
    model.first.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    model.second.weight.register_hook(lambda gradient: gradient * 2)  # which no gradient reaches
    model.first.bias.register_post_accumulate_grad_hook(lambda item: seen.append(item.grad.clone()))
    scaled_and_accumulated(model)
    return seen


def result_changed_in_place(model):
    for _ in range(2):
        model(batch())[1].mul_(3).relu_().sum().backward()


def sizes_that_vary(model):
    for rows in (16, 9, 30, 12):
        model(batch(rows))[0].square().sum().backward()


def under_a_checkpoint(model):
    checkpoint(lambda x: model(x)[0].sin(), batch(), use_reentrant=False).sum().backward()


def without_gradients(model):
    with torch.no_grad():
        result = model(batch())
    assert not result[0].requires_grad
    return result


@pytest.mark.parametrize(
    "loop",
    [
        scaled_and_accumulated,
        several_forwards,
        the_other_result,
        results_in_turn,
        retained,
        gradient_of_input,
        chosen_inputs,
        hooks,
        result_changed_in_place,
        sizes_that_vary,
        under_a_checkpoint,
        without_gradients,
    ],
)
def test_a_loop_behaves_as_in_eager(loop):
    same_as_eager(loop)


@pytest.mark.parametrize("engine", ["interp", "vm"])
def test_every_engine_runs_both_halves(engine):
    same_as_eager(scaled_and_accumulated, engine=engine)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


def shifted(hidden):
    hidden.register_hook(lambda gradient: gradient + 0.01)
    return hidden


class Scalar(nn.Module):
    def __init__(self, between, width=16):
        super().__init__()
        self.first, self.between, self.second = nn.Linear(8, width), between, nn.Linear(width, 64)

    def forward(self, x):
        return self.second(self.between(self.first(x))).square().mean()


@pytest.mark.parametrize(
    ("between", "is_ahead"), [(nn.Dropout(), True), (Clip.apply, False), (shifted, False)]
)
def test_backward_runs_ahead_of_a_scaled_loss_only_if_it_is_linear(between, is_ahead):
    def loop(model):
        for scale in (50.0, -0.5):
            (model(batch()) * scale).backward()

    assert ("lastuse.cut" not in operators(same_as_eager(loop, Scalar(between)).plan)) == is_ahead


def test_backward_does_not_run_ahead_of_a_loop_that_may_never_ask():
    def loop(model):
        losses = [model(batch()) for _ in range(3)]
        assert all(item.grad is None for item in model.parameters())
        (losses[0] * losses[2]).backward(retain_graph=True)
        losses[0].backward()

    assert "lastuse.cut" in operators(same_as_eager(loop, Scalar(nn.Tanh())).plan)


def test_a_saved_result_that_was_changed_is_made_again():
    """Eager refuses this: the sigmoid needs its result."""
    model, x = nn.Sequential(nn.Linear(8, 4), nn.Sigmoid()), batch()
    expected = torch.autograd.grad((model(x) * 2).sum(), model[0].weight)
    result = lastuse.compile(model, train=True)(x).mul_(2)
    assert_same(torch.autograd.grad(result.sum(), model[0].weight), expected, 1e-6)


def test_autocast_and_a_scaler_that_skips():
    """The loss has no minimum, near which gradients would cancel and leave only float16's rounding."""

    def loop(model):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**19)
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(batch()).float().mean() / 2
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert 2.0**13 < scaler.get_scale() < 2.0**19
        return scaler.get_scale(), list(model.parameters())

    same_as_eager(loop, nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)), 2e-3)


def test_a_buffer_that_is_changed_is_not_taken_for_another_of_its_shape():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.utils.spectral_norm(nn.Linear(8, 1)))
    same_as_eager(lambda model: (model(batch()) - model(batch())).square().sum().backward(), model)


class Watched(nn.Module):
    """`watch` arranges for the gradient of the hidden layer to be `seen`."""

    def __init__(self, watch):
        super().__init__()
        self.first, self.second, self.watch = nn.Linear(8, 8), nn.Linear(8, 4), watch
        self.found, self.total = [None], nn.Buffer(torch.zeros(16, 8))

    def forward(self, x):
        return self.second(self.watch(self, self.first(x)).tanh()).square().sum()

    def seen(self):
        return self.total if self.found[0] is None else self.found[0].grad


def stored_by_a_hook(model, hidden):
    hidden.register_hook(lambda gradient: setattr(model, "total", gradient))
    return hidden


def added_by_a_hook(model, hidden):
    hidden.register_hook(lambda gradient: [model.total.add_(gradient), None][1])
    return hidden


def retained_on_the_model(model, hidden):
    hidden.retain_grad()
    model.found[0] = hidden
    return hidden


def given_to_a_new_leaf(model, hidden):
    model.found[0] = torch.zeros_like(hidden, requires_grad=True)
    return hidden + model.found[0]


@pytest.mark.parametrize(
    "watch", [stored_by_a_hook, added_by_a_hook, retained_on_the_model, given_to_a_new_leaf]
)
@pytest.mark.runs_as_python
def test_a_model_that_watches_its_own_backward_sees_it(watch):
    model, x = Watched(watch), batch()
    reference = copy.deepcopy(model)
    (reference(x) * 3).backward()
    with pytest.warns(RuntimeWarning, match="runs as Python"):
        (lastuse.compile(model, train=True)(x) * 3).backward()
    assert reference.seen().any()
    assert_same(model.seen(), reference.seen(), 1e-5)
    assert_same_gradients(model, reference, 1e-5)


def test_an_argument_whose_gradient_the_model_asks_for_gets_it():
    x = batch()
    lastuse.compile(lambda x: x.requires_grad_().square().sum(), train=True, whole=True)(x).backward()
    assert_same(x.grad, 2 * x.detach())


def test_an_argument_that_numpy_overwrites_is_not_read_again():
    layer, array = nn.Linear(8, 4), batch().numpy()
    fast = lastuse.compile(lambda x: layer(x / 2).tanh(), train=True)
    loss = fast(torch.from_numpy(array)).sum()
    loss.backward(retain_graph=True)
    array[3, 5] += 1
    with pytest.raises(lastuse.UsageError, match="x has been overwritten"):
        loss.backward()


def test_what_autograd_refuses_is_refused():
    model = Two()
    lastuse.apply(model, train=True)
    loss = model(batch())[0].sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    loss = model(batch())[0].sum()
    with torch.no_grad():
        model.first.weight.add_(1)
    with pytest.raises(RuntimeError, match=r"inplace operation: first\.weight"):
        loss.backward()


def test_a_forward_whose_backward_never_comes_leaks_nothing():
    fast = lastuse.compile(Two(), train=True)
    fast(batch())
    gc.disable()
    try:
        x, before = batch(), lastuse.devices.cpu.arena.allocated_bytes()
        results, dead = fast(x), weakref.ref(x)
        del x, results
        assert dead() is None
        assert lastuse.devices.cpu.arena.allocated_bytes() <= before
    finally:
        gc.enable()


@pytest.mark.parametrize("between", [nn.Dropout(0.1), Clip.apply])
def test_the_budget_covers_forward_and_backward_and_gradients_count_once(between):
    model, x, budget = Scalar(between, 4096), batch(256), 2 << 20

    def loop(model):
        for _ in range(2):
            model(x).backward()

    eager = allocated_peak(lambda: loop(copy.deepcopy(model)))
    fast = same_as_eager(loop, model, budget=budget)
    model.zero_grad()
    assert allocated_peak(lambda: loop(model)) <= budget < eager / 4
    assert fast.plan.breakdown["activations"] >= sum(item.nbytes for item in model.parameters()) > budget / 2
    assert fast.stats.misses == 0


def test_a_model_in_training_that_would_get_no_gradient_says_so():
    with pytest.warns(RuntimeWarning, match="train=True"):
        lastuse.apply(nn.Linear(8, 8))(batch())
