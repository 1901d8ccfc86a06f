"""Confirms each fact by experiment: change the input's data, and compare the results."""

import itertools
from collections import defaultdict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lastuse.ops import shape_only
from lastuse.ops.shape_only import RULES, rule_for, shape_only_inputs

aten = torch.ops.aten
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "backward" in op.name():
            self.calls.append(bind(op, *args, **(kwargs or {})))
        return op(*args, **(kwargs or {}))


def bind(op, *args, **kwargs):
    return op, {
        **dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)),
        **kwargs,
    }


def layers(x, make):
    """Forward calls on a batch with 4 channels and 1, 2 or 3 more dimensions."""
    n, labels = x.dim() - 2, torch.randint(4, x[:, 0].shape, device=x.device)
    for pool in ("avg_pool", "max_pool", "adaptive_avg_pool", "adaptive_max_pool"):
        yield partial(getattr(F, f"{pool}{n}d"), x, 2)
        yield partial(getattr(F, f"{pool}{n}d"), x, 3)
    yield partial(getattr(F, f"avg_pool{n}d"), x, 3, 2, 1, ceil_mode=True, count_include_pad=False)
    yield partial(getattr(F, f"max_pool{n}d"), x, 3, 2, 1, dilation=2, ceil_mode=True)
    if n > 1:
        yield partial(getattr(F, f"fractional_max_pool{n}d"), x, 2, output_size=3)
    for mode in ("reflect", "replicate"):
        yield partial(F.pad, x, [1, 2] * n, mode)
    for kind, groups, dilation in itertools.product(("conv", "conv_transpose"), (1, 4), (1, 2)):
        weight = make(4, 4 // groups, *[3] * n)
        yield partial(getattr(F, f"{kind}{n}d"), x, weight, make(4), groups=groups, dilation=dilation)
    for training in (False, True):
        statistics = make(4).detach(), make(4).detach().abs()
        yield partial(F.batch_norm, x, *statistics, make(4), make(4), training)
        yield partial(F.rrelu, x, training=training)
    for reduction, weight in itertools.product(("none", "mean", "sum"), (None, make(4).detach())):
        yield partial(F.nll_loss, x.contiguous(), labels, weight, ignore_index=1, reduction=reduction)
        yield partial(F.nll_loss, x.flatten(2)[..., 0], labels.flatten(1)[:, 0], weight, reduction=reduction)
    yield partial(F.layer_norm, x, x.shape[-1:], make(x.shape[-1]), make(x.shape[-1]))
    yield partial(F.group_norm, x, 2, make(4), make(4))
    for function in (
        F.relu,
        F.gelu,
        F.silu,
        F.elu,
        F.mish,
        F.softplus,
        F.hardswish,
        F.tanh,
        F.sigmoid,
        F.glu,
    ):
        yield partial(function, x)
    yield partial(F.log_softmax, x, 1)
    yield partial(F.mse_loss, x, make(*x.shape).detach())


def backward_calls(device, dtype):
    """What autograd really calls, for each layout, and then with each set of requested gradients."""
    make = partial(torch.randn, device=device, dtype=dtype, requires_grad=True)
    inputs = [make(2, 4, 8), make(2, 4, 8, 8), make(1, 4, 8, 8), make(2, 4, 6, 6, 6)]
    inputs += [make(2, 8, 8, 4).movedim(-1, 1), make(2, 6, 6, 6, 4).movedim(-1, 1)]
    recorder = Calls()
    for layer in (layer for x in inputs for layer in layers(x, make)):
        try:
            y = layer()
        except NotImplementedError:  # not for this dtype
            continue
        with recorder:
            y.backward(torch.randn_like(y))
    for op, arguments in recorder.calls:
        masks = itertools.product((False, True), repeat=3) if "output_mask" in arguments else [None]
        for mask in masks:
            if mask is None or any(mask):
                yield op, arguments if mask is None else {**arguments, "output_mask": list(mask)}


def direct_calls(device, dtype):
    """Operators that autograd does not call, or that it takes apart first."""
    make = partial(torch.randn, device=device, dtype=dtype)
    x, index = make(4, 6), torch.randint(4, (4, 6), device=device)
    for name in ("empty_like", "zeros_like", "ones_like", "rand_like", "randn_like", "sym_numel"):
        yield bind(getattr(aten, name).default, x.t())
    for name in ("new_empty", "new_zeros", "new_ones"):
        yield bind(getattr(aten, name).default, x, [3])
    for op in (aten.full_like.default, aten.randint_like.default, aten.fill.Scalar):
        yield bind(op, x, 5)
    for name in ("expand_as", "view_as", "reshape_as", "type_as", "is_same_size"):
        yield bind(getattr(aten, name).default, x, make(4, 6))
    yield bind(aten.to.other, x.double(), make(1))
    yield bind(aten.fill.Tensor, x, make(()))
    yield bind(aten.new_empty_strided.default, x, [3], [1])
    yield bind(aten.new_full.default, x, [3], 5)
    yield bind(aten.bernoulli.p, x, 0.5)
    yield bind(aten.sym_size.int, x, 1)
    yield bind(aten.sym_stride.int, x, 1)
    yield bind(aten._assert_tensor_metadata.default, x, [4, 6])
    yield bind(aten.gather_backward.default, make(4, 6), x, 0, index, False)
    yield bind(aten.gather_backward.default, make(4, 6), x, 0, index, True)
    yield bind(aten.cummaxmin_backward.default, make(4, 6), x, index, 0)
    yield bind(aten.masked_select_backward.default, make(int((index > 1).sum())), x, index > 1)
    for beta, (rows, inner) in itertools.product((0, 0.0, 1), [(4, 5), (4, 0), (1, 5), (64, 64)]):
        yield bind(aten.addmm.default, make(rows, 64), make(rows, inner), make(inner, 64), beta=beta)
        yield bind(aten.addmm.default, make(64), make(rows, inner), make(inner, 64), beta=beta)
        yield bind(aten.baddbmm.default, make(2, rows, 6), make(2, rows, inner), make(2, inner, 6), beta=beta)
    for mask in itertools.product((False, True), repeat=3):
        tensors = make(2, 3, 4, 4), make(2, 2, 6, 6), make(3, 2, 3, 3)
        yield bind(aten._slow_conv2d_backward.output_mask, *tensors, [3, 3], [1, 1], [0, 0], list(mask))


def results(op, arguments):
    torch.default_generator.manual_seed(0)
    if len(DEVICES) > 1:
        torch.cuda.manual_seed(0)
    with torch.no_grad():
        found = tree_leaves(op(**arguments))
    if "empty" in op.name():
        return [(tensor.shape, tensor.stride()) for tensor in found]
    return list(itertools.compress(found, arguments.get("output_mask", itertools.repeat(True))))


def same(a, b):
    return torch.equal(a.to_dense(), b.to_dense()) if torch.is_tensor(a) else a == b


def depends_on(op, arguments, names):
    expected = results(op, arguments)
    for fill in (lambda t: t.fill_(torch.nan), lambda t: t.normal_(std=100)):
        changed = {}
        for name in names:
            original = arguments[name]
            changed[name] = fill(original.new_empty_strided(original.shape, original.stride()))
        if not all(map(same, results(op, arguments | changed), expected)):
            return True
    return False


def false_facts(calls):
    facts = [(op, arguments, shape_only_inputs(op, arguments)) for op, arguments in calls]
    return {op.name() for op, arguments, names in facts if names and depends_on(op, arguments, names)}


@pytest.fixture(scope="module", autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_every_fact_holds(device, dtype):
    calls = [*backward_calls(device, dtype), *direct_calls(device, dtype)]
    assert false_facts(calls) == set()
    if dtype is torch.float32:
        tried = {op.name()[6:] for op, arguments in calls if shape_only_inputs(op, arguments)}
        tried |= {name.partition(".")[0] for name in tried} | {f"{name}.default" for name in tried}
        assert RULES.keys() - tried == set()


def test_the_experiment_catches_a_false_fact(monkeypatch):
    monkeypatch.setitem(shape_only.RULES, "gelu_backward", lambda arguments: ["self"])
    assert false_facts([bind(aten.gelu_backward.default, torch.ones(3), torch.ones(3))]) == {
        "aten::gelu_backward"
    }


def test_the_table_lacks_no_fact_about_an_activation_of_these_layers():
    """An input that is as large as a batch, and that no call depends on, belongs in the table."""
    unlisted = defaultdict(list)
    for op, arguments in backward_calls("cpu", torch.float32):
        for name, value in arguments.items():
            large = torch.is_tensor(value) and value.is_floating_point() and value.dim() > 2
            if large and name not in shape_only_inputs(op, arguments):
                unlisted[op, name].append(arguments)
    missing = [
        key for key, calls in unlisted.items() if not any(depends_on(key[0], c, key[1:]) for c in calls)
    ]
    assert missing == []


def test_no_fact_rests_on_an_unknown_option_or_concerns_a_written_argument():
    assert shape_only_inputs(aten.convolution_backward.default, {"input": "x", "weight": "w"}) == set()
    assert shape_only_inputs(aten.addmm.default, {"self": "x", "beta": object()}) == set()
    assert rule_for(aten.avg_pool2d_backward.grad_input) is None
