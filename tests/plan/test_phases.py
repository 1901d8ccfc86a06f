"""Loops that cross what needs all their tiles, and the two ways of recomputing that people use by hand."""

from collections import Counter

import pytest
import torch
from checks import allocated_peak, check, check_training, operators
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import lastuse

NORMS = {
    "group": lambda: nn.GroupNorm(4, 16),
    "instance": lambda: nn.InstanceNorm2d(16, affine=True),
    "batch": lambda: nn.BatchNorm2d(16),
}


def randomised(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_is_crossed_in_space_with_the_statistics_of_the_whole(norm):
    layers = [nn.Conv2d(1, 16, 3, padding=1), NORMS[norm](), nn.SiLU(), nn.Upsample(scale_factor=2)]
    layers += [
        nn.Conv2d(16, 16, 3, 1, 1),
        NORMS[norm](),
        nn.Conv2d(16, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 1, 3, 2),
    ]

    def image():
        return (torch.randn(1, 1, 403, 24) + torch.linspace(0, 9, 403)[:, None],)

    fast = check(randomised(nn.Sequential(*layers)), image, 1e-4, calls=2, budget="1500KiB")
    assert "lastuse.moments" in operators(fast.plan)


def line():
    return torch.randn(40_009), torch.randn(16)


def table(x, scales):
    """Its rows are mixed, so it cannot be cut into columns."""
    return (x[:, None] * scales).cumsum(1)


@pytest.mark.parametrize(
    "along",
    [
        lambda y: y.softmax(0),
        lambda y: y.log_softmax(0),
        lambda y: y.masked_fill(torch.arange(len(y))[:, None] < 30_000, -torch.inf).softmax(0),
        lambda y: (y * 0 + torch.finfo().min).softmax(0),
        lambda y: (y + 50 - (y + 50).mean(0)) / (y + 50).std(0),
        lambda y: y * torch.var_mean(y, correction=0)[0],
        lambda y: y / y.max(0).values,
        lambda y: functional.layer_norm(y, y.shape),
    ],
)
def test_two_passes_along_the_dimension_of_a_loop(along):
    check(lambda *args: along(table(*args)).sort(1).values[:, 3], line, 1e-4, calls=1, budget="700KiB")


@pytest.mark.parametrize(
    "choose", [torch.argmax, lambda y: y.argmin(0), lambda y: y.max(0, True), lambda y: y.min(0)]
)
@pytest.mark.parametrize("nans", [[], [20_000, 39_000]])
def test_the_first_extreme_is_found_online(choose, nans):
    def args():
        x, scales = line()
        return x.round().clamp(-2, 2).index_fill(0, torch.tensor(nans).long(), torch.nan), scales

    fast = check(lambda *args: choose(table(*args).sort(1).values), args, calls=1, budget="600KiB")
    assert "lastuse.extreme" in operators(fast.plan)


def test_a_value_needed_along_two_dimensions_is_made_twice():
    def function(a, b):
        scores = (a @ b.T).tanh()
        return scores.sort(0).values[5], scores.sort(1).values[:, 5]

    check(function, lambda: (torch.randn(709, 64), torch.randn(809, 64)), 1e-5, calls=1, budget="1MiB")


def encoder(depth, width=128):
    return nn.Sequential(nn.Linear(4, width), *(Residual(width) for _ in range(depth)), nn.Linear(width, 4))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        return x + self.inner(x)


def contrastive(left, right, **options):
    scores, labels = left @ right.T, torch.arange(len(left))
    labels[:5] = -100
    return functional.cross_entropy(scores, labels, **options) + functional.cross_entropy(
        scores.T, labels, **options
    )


@pytest.mark.parametrize("weight", [None, torch.linspace(1, 2, 701)])
def test_a_loss_along_rows_and_columns(weight):
    def loss(layer, a, b):
        return contrastive(layer(a), layer(b), weight=weight)

    check_training(nn.Linear(4, 4), lambda: torch.randn(2, 701, 4).unbind(), loss, calls=1, budget="600KiB")


def test_forward_runs_twice_by_micro_batches_around_a_coupled_loss():
    def loss(towers, a, b):
        return contrastive(towers[0](a).mean(1), towers[1](b).mean(1))

    towers = nn.ModuleList([encoder(3, 32), encoder(2, 32)])
    step = check_training(
        towers, lambda: torch.randn(2, 61, 96, 4).unbind(), loss, calls=1, against_float64=True, budget="1MiB"
    )
    assert step.plan.slowdown < 3


@pytest.mark.parametrize(
    "norm", [lambda: nn.BatchNorm1d(64), lambda: nn.GroupNorm(2, 64), lambda: nn.Softmax(2)]
)
def test_gradients_pass_through_two_passes(norm):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.norm = nn.Parameter(torch.ones(64, 1)), norm()

        def forward(self, x):
            return self.norm((x * self.scale).cumsum(1).sin()).cumsum(1).cos().square().sum()

    check_training(
        randomised(Net()).double(), lambda: (torch.randn(1, 1, 9001).double(),), None, 1e-9, 1, budget="2MiB"
    )


def test_in_the_memory_of_checkpointing_no_product_is_made_a_third_time():
    model, x = encoder(12), torch.randn(1, 2048, 4)

    def loss(model, x, run=lambda layer, x: layer(x)):
        for layer in model:
            x = run(layer, x - x.mean(1, keepdim=True))
        return x.square().mean()

    budget = allocated_peak(
        lambda: loss(model, x, lambda *args: checkpoint(*args, use_reentrant=False)).backward()
    )
    model.zero_grad()
    plan = lastuse.train_step(model, (x,), loss=loss, budget=budget).plan
    assert plan.slowdown < 1.45
    assert Counter(operators(plan))["aten.addmm.default"] <= 2 * 26


@pytest.mark.parametrize("norm", [nn.Identity, lambda: nn.BatchNorm2d(16)])
def test_one_image_is_trained_on_in_strips(norm):
    layers = [
        nn.Conv2d(1, 16, 5, padding=1),
        norm(),
        nn.Tanh(),
        nn.Conv2d(16, 16, 3, 2, 2, dilation=2, groups=2),
    ]
    model = nn.Sequential(
        *layers, nn.Tanh(), nn.ConvTranspose2d(16, 16, 3, 2, 1, 1), nn.Tanh(), nn.Conv2d(16, 1, 2)
    )

    def loss(model, image):
        return model(image).square().mean()

    check_training(
        model.double(), lambda: (torch.randn(1, 1, 1503, 12).double(),), loss, 1e-9, 1, budget="1800KiB"
    )
