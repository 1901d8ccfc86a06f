"""A diagonal is made without the rest of its matrix, or else tiled along its rows."""

import pytest
import torch
from checks import check, check_training, operators
from torch import nn


def pair():
    return torch.randn(509, 8), torch.randn(509, 8)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a @ b.T).diag(),
        lambda a, b: ((a @ b.T).T.tanh() * a[:, 0] + b[:, :1]).diagonal(),
        lambda a, b: (a[None] @ b.T * a.T[:3, None]).diagonal(dim1=-1, dim2=-2),
        lambda a, b: torch.trace((a @ b.T).square()),
        lambda a, b: torch.where(a[:, :1] > b[:, 0], a @ b.T, 2).diag(),
    ],
)
def test_nothing_but_the_diagonal_is_made(function):
    plan = check(function, pair, 1e-5, calls=1).plan
    assert plan.peak_bytes < 64 << 10
    assert "for" not in operators(plan)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a @ b.T).diagonal(1),
        lambda a, b: (a[:99] @ b.T).sin().diagonal(),
        lambda a, b: (a @ b[:99].T).diagonal(),
        lambda a, b: (a @ b.T).tril(-1).flip(0).diagonal(),
        lambda a, b: (scores := a @ b.T, scores.diagonal()),
        lambda a, b: a[:8].diagonal(),
    ],
)
def test_other_diagonals_keep_their_values_and_their_storage(function):
    check(function, pair, 1e-5, calls=1)


def test_a_loss_on_the_diagonal_is_tiled_by_rows():
    def loss(layer, a, b):
        return -(layer(a) @ layer(b).T).log_softmax(1).diag().mean()

    check_training(nn.Linear(8, 8), pair, loss, budget="400KiB")


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: nn.functional.batch_norm(a @ b.T, a[:, 0], b[:, 0].abs()).diagonal(),
        lambda a, b: nn.functional.pixel_shuffle((a @ b.T).repeat(8, 1, 1) * 2, 2).diagonal(0, 1, 2),
        lambda a, b: nn.functional.pixel_unshuffle((a[1:] @ b[1:].T).repeat(2, 1, 1), 2).diagonal(0, 1, 2),
    ],
)
def test_a_call_that_tiles_along_every_dimension_may_not_be_elementwise(function):
    check(function, pair, 1e-5, calls=1)
