"""Tensors that change between a planned call and its backward, in ways that leave their versions alone."""

import copy

import pytest
import torch
from checks import assert_same_gradients
from torch import nn

import lastuse
from lastuse.jit.changes import Fingerprint, _sums_both_ways, _words
from lastuse.memory import spilling
from lastuse.memory.access import is_in_scratch


class Net(nn.Module):
    def __init__(self, is_scalar):
        super().__init__()
        self.first, self.second, self.is_scalar = nn.Linear(8, 160), nn.Linear(160, 160), is_scalar
        self.scale = nn.Buffer(torch.rand(160))

    def forward(self, x):
        result = self.second(self.first(x).tanh() * self.scale).sin()
        return result.mean() if self.is_scalar else result


def pair(is_scalar):
    torch.manual_seed(0)
    model = Net(is_scalar)
    reference = copy.deepcopy(model)
    lastuse.apply(model, train=True)
    return model, reference, torch.randn(4, 8)


CHANGES = {
    "rebound": lambda tensor: setattr(tensor, "data", tensor.data * 2),
    "negated": lambda tensor: tensor.data.neg_(),
    "clamped": lambda tensor: tensor.data.clamp_(-0.01, 0.01),
    "one element": lambda tensor: tensor.data.view(-1)[17:18].add_(1),
    "reordered": lambda tensor: tensor.data.copy_(tensor.data.flip(0)),
}


@pytest.mark.parametrize("is_scalar", [False, True])
def test_a_change_that_backward_would_read_is_refused_and_loses_nothing(is_scalar):
    model, reference, x = pair(is_scalar)
    reference(x).sum().backward()
    for name, tensor in {"second.weight": model.second.weight, "scale": model.scale, "x": x}.items():
        for change in CHANGES.values():
            model.zero_grad()
            loss, values = model(x).sum(), tensor.detach().clone()
            change(tensor)
            with pytest.raises(lastuse.UsageError, match=f"{name} has been overwritten"):
                loss.backward()
            assert all(item.grad is None for item in model.parameters())
            tensor.data = values
            loss.backward()
            assert_same_gradients(model, reference, 1e-5)


@pytest.mark.parametrize("is_scalar", [False, True])
def test_a_change_that_backward_does_not_read_is_allowed(is_scalar):
    model, reference, x = pair(is_scalar)
    for each in (model, reference):
        loss, old = each(x).sum(), each.second.weight
        each.second.bias.data.mul_(2)
        each.second.weight = nn.Parameter(old.detach() * 2)
        loss.backward()
        each.second.weight = old
    assert_same_gradients(model, reference, 1e-5)


def test_a_tensor_is_compared_wherever_it_lives():
    weight = torch.randn(3000, 100)
    in_memory = Fingerprint(weight)
    spilling.spill(spilling.movable([weight]))
    in_a_file = Fingerprint(weight)
    assert is_in_scratch(weight)
    assert in_memory.compare(weight)
    assert in_a_file.compare(weight)
    weight.data[2900, 7] += 1
    assert not in_memory.compare(weight)
    assert not in_a_file.compare(weight)


def test_a_weight_in_a_checkpoint_is_compared_once_it_has_left_it(tmp_path):
    model = nn.Linear(300, 300)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    lastuse.map_weights(model, tmp_path / "weights.pt")
    fingerprint = Fingerprint(model.weight)
    assert fingerprint.compare(model.weight)
    assert not model.weight.is_loaded
    model.weight.load()
    assert fingerprint.compare(model.weight)
    model.weight.data[299, 7] += 1
    assert not fingerprint.compare(model.weight)


def test_only_a_views_own_elements_count():
    table = torch.randn(600, 100)
    view = table[:, :50].t().expand(3, -1, -1)
    fingerprint = Fingerprint(view)
    table[:, 50:] = 0
    assert fingerprint.compare(view)
    table[599, 49] += 1
    assert not fingerprint.compare(view)


def test_the_checksum_for_a_gpu_does_not_depend_on_where_the_elements_lie():
    values = torch.randn(101).bfloat16()
    shifted = torch.cat([values[:1], values])[1:]
    assert _words(shifted).sum() == _words(values).sum() != _words(values * 2).sum()


@pytest.mark.parametrize("rows", [4, 1024])
@pytest.mark.parametrize("write", ["exchange", "negate"])
def test_an_ordered_checksum_sees_what_a_sum_misses(rows, write):
    """The rows that change places are as far apart as the sums' own rows are long."""
    weight = torch.randn(rows, 64, dtype=torch.float64)
    on_cpu, for_gpu = Fingerprint(weight, ordered=True), _sums_both_ways(weight).clone()
    assert on_cpu.compare(weight) and torch.equal(_sums_both_ways(weight), for_gpu)
    if write == "exchange":
        weight[[0, 509 % rows]] = weight[[509 % rows, 0]]
    else:
        weight.neg_()
    assert not on_cpu.compare(weight) and not torch.equal(_sums_both_ways(weight), for_gpu)
