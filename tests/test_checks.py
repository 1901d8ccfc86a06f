"""The comparisons in `checks.py` fail when they should."""

import copy

import pytest
import torch
from checks import assert_same, assert_same_gradients
from torch import nn


def with_gradients(*gradients):
    """A layer with a parameter for each."""
    layer = nn.ParameterList(torch.zeros_like(gradient) for gradient in gradients)
    for parameter, gradient in zip(layer, gradients, strict=True):
        parameter.grad = gradient
    return layer


def two_layers(small):
    return nn.ModuleList([with_gradients(torch.full((3,), 1e6)), with_gradients(small)])


@pytest.mark.parametrize("size", [1.0, 1e-6, 1e-30, 1j])
@pytest.mark.parametrize("factor", [0.0, 1.001, -1.0, torch.nan])
def test_a_wrong_gradient_fails_however_small_it_is(size, factor):
    small = torch.full((3,), size)
    assert_same_gradients(two_layers(small * 1.000001), two_layers(small), 1e-5)
    with pytest.raises(AssertionError, match=r"1\.0: off by"):
        assert_same_gradients(two_layers(small * factor), two_layers(small), 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_small_gradient_has_its_own_scale_within_a_layer_too(dtype):
    large, small = torch.ones(3, dtype=dtype), torch.full((3,), 1e-5, dtype=dtype)
    with pytest.raises(AssertionError, match="1: off by"):
        assert_same_gradients(with_gradients(large, small * 0), with_gradients(large, small), 0.02)


def test_a_gradient_that_is_only_rounding_may_differ_but_not_grow():
    reference = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    model, x = copy.deepcopy(reference), torch.randn(64, 8)
    reference(x).sin().sum().backward()
    model(x.flip(0)).sin().sum().backward()
    assert not torch.equal(model[0].bias.grad, reference[0].bias.grad)
    assert_same_gradients(model, reference, 1e-5)
    model[0].bias.grad += 1e-3 * model[0].weight.grad.norm()
    with pytest.raises(AssertionError, match=r"0\.bias"):
        assert_same_gradients(model, reference, 1e-5)


def test_a_missing_gradient_fails_and_so_does_a_reference_without_any():
    model, reference = two_layers(torch.zeros(3)), two_layers(torch.zeros(3))
    model[1][0].grad = None
    for pair in ((model, reference), (reference, model)):
        with pytest.raises(AssertionError, match=r"1\.0"):
            assert_same_gradients(*pair, 1e-5)
    with pytest.raises(AssertionError, match="no gradients"):
        assert_same_gradients(nn.Linear(2, 2), nn.Linear(2, 2), 1e-5)


def test_each_tensor_of_a_result_has_its_own_scale():
    large, small = torch.full((3,), 1e6), torch.full((3,), 1e-6)
    assert_same([large + 1, small], [large, small], 1e-5)
    with pytest.raises(AssertionError):
        assert_same([large, small * 0], [large, small], 1e-5)
