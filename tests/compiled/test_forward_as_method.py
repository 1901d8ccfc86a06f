"""A stand-in for `forward` passes for the bound method that it replaces."""

import copy
import functools
import inspect
import pickle
import types

import pytest
import torch
from checks import assert_same
from torch import nn

import lastuse


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).eval().requires_grad_(False)


def test_it_answers_as_the_method_does():
    model = build()
    methods = [module.forward for module in model.modules()]
    lastuse.apply(model)
    for module, method in zip(model.modules(), methods, strict=True):
        assert inspect.ismethod(module.forward)
        assert module.forward.__self__ is module
        assert inspect.unwrap(module.forward.__func__) is method.__func__
        assert inspect.signature(module.forward) == inspect.signature(method)
        assert inspect.getfullargspec(module.forward) == inspect.getfullargspec(method)
        for name in ("__name__", "__qualname__", "__doc__", "__code__", "__defaults__", "__annotations__"):
            assert getattr(module.forward, name) == getattr(method, name)


def rebind(module):
    function = module.forward.__func__
    doubled = functools.wraps(function)(lambda self, x: function(self, x) * 2)
    module.forward = types.MethodType(doubled, module)


def wrap(module):
    method = module.forward
    module.forward = functools.wraps(method)(lambda x: method(x) * 2)


@pytest.mark.parametrize("change", [rebind, wrap])
def test_a_model_whose_methods_are_wrapped_stays_planned(change):
    model, reference, x = build(), build(), torch.randn(4, 8)
    fast = lastuse.apply(model)
    for module in (*model.modules(), *reference.modules()):
        change(module)
    with torch.no_grad():
        assert_same(model(x), reference(x), 1e-6)
        assert fast.plan.function.body.ops
        fast.remove()
        assert_same(model(x), reference(x))


class Branching(nn.Sequential):
    def forward(self, x):
        return x if x.isnan().any() else super().forward(x)


@pytest.mark.runs_as_python
@pytest.mark.filterwarnings("ignore:lastuse cannot capture")
@pytest.mark.parametrize("change", [rebind, wrap])
def test_a_model_may_wrap_its_own_methods_at_its_first_call(change):
    def wrap_all(model, args):
        if not args[0].isnan().any():
            hooks.pop(model).remove()
            for module in model.modules():
                change(module)

    model, reference, x = Branching(*build()).eval(), Branching(*build()), torch.randn(4, 8)
    hooks = {each: each.register_forward_pre_hook(wrap_all) for each in (model, reference)}
    fast = lastuse.compile(model)
    for _ in range(4):
        assert_same(fast(x), reference(x), 1e-6)
    assert_same(model(x), reference(x))


def test_a_model_with_a_wrapper_can_be_copied():
    model, x = build(), torch.randn(4, 8)
    lastuse.apply(model)
    expected = model(x)
    model.forward = functools.update_wrapper(functools.partial(model.forward), model.forward)
    assert_same(copy.deepcopy(model)(x), expected)


def test_the_function_serves_another_module_too():
    model, other, x = build(), nn.Linear(8, 8), torch.randn(4, 8)
    lastuse.apply(model)
    assert_same(model[0].forward.__func__(other, x), other(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_bound_to_its_own_module(duplicate):
    model, x = build(), torch.randn(4, 8)
    lastuse.apply(model)
    assert model.forward.__func__
    other = duplicate(model)
    assert other.forward.__self__ is other
    assert other.forward.group.applied
    assert_same(other.forward.__func__(other, x), model(x))


@torch.no_grad()
def test_a_shallow_copy_runs_with_its_own_attributes():
    model, x = nn.Sequential(nn.LeakyReLU(0.5)).eval(), -torch.ones(4)
    lastuse.apply(model)
    steeper = copy.copy(model[0])
    steeper.negative_slope = 2.0
    assert torch.equal(model(x), x / 2) and torch.equal(steeper(x), x * 2)
    assert type(copy.deepcopy(model).forward) is type(model.forward)
