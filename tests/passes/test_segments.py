"""A buffer that overlapping windows are added into is finished, and freed, a segment at a time."""

import pytest
import torch
from checks import allocated_peak, check, check_training
from torch import nn

ROWS, WIDTH = 2100, 256
BUFFER_BYTES = ROWS * WIDTH * 4


def operands():
    return [torch.randn(ROWS, 4), torch.randn(4, WIDTH)]


def windows(size=150, step=100):
    return [slice(start, start + size) for start in range(0, ROWS, step)]


def added(x, weight):
    scores = x.new_zeros(ROWS, WIDTH)
    for rows in windows():
        scores[rows] += (x[rows] - x[rows].mean(0)) @ weight
    return scores


def largest(x, weight):
    return added(x, weight).amax(1)


def centred(x, weight):
    scores = added(x, weight)
    return (scores - scores.mean(1, keepdim=True)).softmax(1).max(1).values


def averaged(x, weight):
    scores, counts = x.new_zeros(1, WIDTH, ROWS), x.new_zeros(1, 1, ROWS)
    for rows in windows():
        scores[:, :, rows] += (x[rows] @ weight).T
        counts[..., rows] += 1
    scores /= counts
    return scores[0].logsumexp(0)


def in_two_dimensions(x, weight):
    scores = x.new_full((ROWS, WIDTH), -1.0)
    for rows in windows():
        for columns in (slice(0, 160), slice(96, 256)):
            scores[rows, columns] = torch.maximum(scores[rows, columns], x[rows] @ weight[:, columns])
    return scores @ weight.T


def backwards_and_trimmed(x, weight):
    scores = x.new_zeros(ROWS, WIDTH)
    for rows in reversed(windows()):
        scores[rows].add_(x[rows] @ weight, alpha=2)
    return scores[30:-20].square().sum(1)


@pytest.mark.parametrize("function", [largest, centred, averaged, in_two_dimensions, backwards_and_trimmed])
def test_finished_rows_are_read_and_freed(function):
    fast, args = check(function, operands, 1e-5, budget=BUFFER_BYTES // 2), operands()
    assert allocated_peak(lambda: fast(*args)) <= BUFFER_BYTES // 2


def read_across_rows(x, weight):
    return added(x, weight).cumsum(0).sum(1)


def returned_too(x, weight):
    return (scores := added(x, weight)).sum(1), scores


def returned_in_two_views(x, weight):
    return (scores := added(x, weight)).sum(1), scores[:10], scores[5:20]


def read_between_writes(x, weight):
    scores = added(x, weight)
    before, early = scores.sum(1), scores[90:310]
    scores[50:400] *= 2
    return before, scores.amax(1), early.sum(0)


def shifted_onto_itself(x, weight):
    scores = added(x, weight)
    scores[:500] += scores[1000:1500]
    return scores.sum(1)


def cut_to_a_triangle(x, weight):
    scores = added(x, weight)
    scores[50:350].tril_()
    return scores.triu(-1000).sum(1)


def written_through_a_reshape(x, weight):
    scores = added(x, weight)
    scores.view(-1)[1000:90_000] = 3
    scores[::2] += 1
    return scores.sum(1)


@pytest.mark.parametrize(
    "function",
    [
        read_across_rows,
        returned_too,
        returned_in_two_views,
        read_between_writes,
        shifted_onto_itself,
        cut_to_a_triangle,
        written_through_a_reshape,
    ],
)
def test_other_uses_of_the_buffer_are_eagers(function):
    check(function, operands, 1e-5, calls=1)


def test_training_through_a_buffer_is_eagers():
    model = nn.ParameterList([torch.randn(4, WIDTH)])
    check_training(model, lambda: operands()[:1], lambda model, x: averaged(x, model[0]).mean())
