"""A capture does what the model's Python did, or says that it cannot."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from checks import assert_same_gradients, later_torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lastuse
from lastuse.capture.capture import Target, capture
from lastuse.capture.trees import Flattened


def captured(function, *args):
    return capture(Target(function, (function,)), Flattened((args, {})), {})


def names(function, *args):
    return [op.name.split(".")[1] for op in captured(function, *args).block.ops]


def count(fast):
    return fast._lastuse_forward.dispatcher.captures.count


def assert_whole(function, *calls):
    """The results and the generator's state are eager's, and nothing ran as Python."""
    fast = lastuse.compile(function, whole=True)
    for seed, args in enumerate(calls):
        outcomes = []
        for side in (function, fast):
            torch.manual_seed(seed)
            with torch.no_grad():
                outcomes.append((side(*args), torch.get_rng_state()))
        assert_close(*outcomes)
    return fast


def assert_trains(model, loss, *args):
    eager, step = copy.deepcopy(model), lastuse.train_step(model, loss=loss, whole=True)
    for seed in range(2):
        torch.manual_seed(seed)
        (expected := loss(eager, *args)).backward()
        state = torch.get_rng_state()
        torch.manual_seed(seed)
        assert_close((step(*args), torch.get_rng_state()), (expected, state))
    assert_close([item.grad for item in model.parameters()], [item.grad for item in eager.parameters()])
    assert_same_gradients(model, eager, 1e-5)


def seeded(x):
    torch.manual_seed(3)
    return x + torch.randn_like(x)


def forked(x):
    first = torch.rand(4)
    with torch.random.fork_rng():
        torch.random.manual_seed(5)
        second = torch.rand(4)
    return x + first + 2 * second + 4 * torch.rand(4)


def rewound(x):
    state = torch.get_rng_state()
    first = nn.functional.dropout(x)
    torch.set_rng_state(state)
    return first, nn.functional.dropout(x * 2), state


@pytest.mark.parametrize("function", [seeded, forked, rewound])
def test_the_generator_is_saved_restored_and_seeded_in_every_call(function):
    assert_whole(function, *[(torch.randn(6, 4),) for _ in range(3)])


def test_a_checkpoint_draws_its_masks_again():
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.5), nn.Linear(32, 8))

    def loss(model, x):
        for _ in range(2):
            x = checkpoint(model, x, use_reentrant=False)
        return x.square().mean()

    assert_trains(model, loss, torch.randn(16, 8))


def test_a_generator_that_nothing_draws_from_is_not_saved():
    def function(x):
        with torch.random.fork_rng():
            return x.sin()

    assert names(function, torch.ones(2)) == ["sin"]


def swallowing(read):
    def function(x):
        try:
            scale = read(x)
        except Exception:
            scale = 1.0
        return x / scale

    return function


def reshaping(x):
    return x.unsqueeze_(0) * 2


def in_double(x):
    torch.set_default_dtype(torch.float64)
    try:
        return x + torch.ones(4)
    finally:
        torch.set_default_dtype(torch.float32)


LAYER = nn.Linear(4, 4)


def clamping(x):
    LAYER.weight.data = LAYER.weight.data.clamp(-0.1, 0.1)
    return LAYER(x)


def descending(x):
    with torch.enable_grad():
        LAYER(x).sum().backward()
    return x


@pytest.mark.parametrize(
    "function",
    [
        swallowing(lambda x: float(x.max().numpy())),
        swallowing(lambda x: 2.0 if x.sum() > 0 else 3.0),
        swallowing(lambda x: 2.0 if x.sum().item() > 0 else 3.0),
        swallowing(lambda x: int(x.sum())),
        swallowing(lambda x: x.to_sparse().values().sum()),
        swallowing(lambda x: x.data_ptr() % 2 + 1),
        swallowing(lambda x: random.random()),
        lambda x: x * random.Random().random(),
        lambda x: x * np.random.rand(),
        lambda x: (torch.default_generator.manual_seed(0), x + torch.rand(4))[1],
        lambda x: x + torch.rand(4, generator=torch.Generator()),
        lambda x: x * (LAYER.weight.grad is None),
        lambda x: LAYER.requires_grad_(False)(x),
        reshaping,
        in_double,
        clamping,
        descending,
    ],
)
def test_what_cannot_be_repeated_is_refused_with_its_line(function):
    before, generators = copy.deepcopy(LAYER.state_dict()), (random.getstate(), np.random.get_state()[2])
    with pytest.raises(lastuse.CaptureError, match=r"\n  at .*test_faithful.py:\d+"):
        captured(function, torch.randn(2, 4))
    assert_close(LAYER.state_dict(), before)
    assert (random.getstate(), np.random.get_state()[2]) == generators
    assert LAYER.weight.requires_grad and LAYER.weight.grad is None


def test_assigning_data_changes_the_values_and_not_the_gradient():
    def loss(model, x):
        y = model(x).tanh()
        y.data = y.data.sign()
        return y.square().mean()

    assert_trains(nn.Linear(8, 4), loss, torch.randn(16, 8))


def test_a_parameter_is_itself():
    layer = nn.Linear(4, 4)
    layer.weight.scale, rates = 2.0, {layer.bias: 3.0}

    def function(x):
        is_same = layer.weight.to(x.dtype) is layer.weight and type(layer.weight) is nn.Parameter
        return layer(x) * getattr(layer.weight, "scale", 1.0) * rates.get(layer.bias, 1.0) * is_same

    assert_whole(function, (torch.randn(2, 4),))


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.t(), x.t() @ gradient / 2


halved = Halved.apply


def test_a_custom_function_keeps_its_backward_and_leaves_the_real_parameter_alone():
    model, fired = nn.Linear(4, 4), []
    model.weight.register_hook(fired.append)
    target = Target(lambda x: Halved.apply(x, model.weight).sum(), (model,), loss_of=lambda loss: loss)
    assert len(capture(target, Flattened(((torch.ones(2, 4),), {})), {}).trained) == 1 and not fired
    assert_trains(
        nn.Linear(4, 4), lambda model, x: halved(model(x), model.weight).sin().sum(), torch.randn(3, 4)
    )


@pytest.mark.parametrize(
    ("function", "stays_variable"),
    [
        (lambda x, k: x[:, :k] if isinstance(k, int) and k > 3 else x * k, True),
        (lambda x, k: x * (2 if isinstance(x.size(0) / 2, float) else 3), True),
        (lambda x, k: (x.sum() * k**-0.5, k / 2, x.size(0)), True),
        (lambda x, k: x[:, :k] if type(k) is int else x * k, True),
        (lambda x, k: x * {"7": 2.0}.get(f"{x.shape[0]}", 0.0), False),
        (lambda x, k: x * ("6" in str(x.shape)), False),
        (lambda x, k: x * {7: 2.0}.get(k, 0.0), False),
    ],
)
def test_a_variable_size_is_an_integer_to_the_model(function, stays_variable):
    fast = assert_whole(function, *[(torch.randn(k, 9), k) for k in range(2, 8)])
    assert (count(fast) <= 3) == stays_variable


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("norm", [None, nn.LayerNorm(8)])
def test_torchs_encoder_gives_what_eager_does_at_padding(norm):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1, norm).eval()
    right = torch.arange(5) >= torch.tensor([[5], [3], [1]])
    assert_whole(model, *[(torch.randn(3, 5, 8), None, padding) for padding in (right, right.flip(1))])


def into_empty(x):
    out = x.new_empty(0)
    torch.mul(x, 2, out=out)
    return out + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).transpose_(0, 1).unsqueeze_(0).swapaxes_(0, 2).squeeze_(),
        lambda x: torch.stft(x, 8, window=torch.hann_window(8), return_complex=True).abs(),
        pytest.param(lambda x: x.quantile(0.3, dim=1), marks=later_torch),
        lambda x: x[x.argmax() % 4, : x.size(1) // 2] * x.max().item(),
        lambda x: x.view(torch.tensor([2, 32]).tolist()) if torch.tensor(2.0).sqrt() > 1 else x,
        lambda x: (x[x > 0].sum(), x[x > 1].sum(), x[x > 0].numel()),
        lambda x: torch.compile(torch.sin)(x) if torch.compiler.is_compiling() or x.any() else x,
        lambda x: torch.func.vmap(torch.func.grad(lambda row: LAYER(row.view(4, 4)).sin().sum()))(x),
        lambda x: torch.native_batch_norm(x, None, None, x[0], x[1].exp(), False, 0.1, 1e-5),
        into_empty,
    ],
)
def test_less_usual_calls_are_captured_whole(function):
    assert_whole(function, (torch.randn(4, 16),), (torch.randn(4, 16),))


def test_a_model_is_not_told_that_it_is_compiled_unless_it_needs_that():
    assert names(lambda x: x.sin() if torch.compiler.is_compiling() else x.cos(), torch.ones(2)) == ["cos"]


def test_a_batch_first_recurrent_layer_trains():
    assert_trains(nn.GRU(3, 4, batch_first=True), lambda model, x: model(x)[0].sum(), torch.randn(2, 3, 3))


@pytest.mark.skipif(not hasattr(nn.functional, "grouped_mm"), reason="needs a later torch")
def test_grouped_products_train_in_float32():
    def loss(model, x, ends):
        return nn.functional.grouped_mm(x, model[0], offs=ends).square().mean()

    model = nn.ParameterList([torch.randn(3, 8, 4)])
    assert_trains(model, loss, torch.randn(12, 8), torch.tensor([4, 4, 12], dtype=torch.int32))


def test_linear_layers_and_attention_stay_whole():
    def function(x):
        return nn.functional.scaled_dot_product_attention(*[LAYER(x)] * 3)

    assert names(function, torch.ones(1, 2, 3, 4)) == ["linear", "scaled_dot_product_attention"]


def test_hooks_that_a_model_installs_in_its_first_call_stay():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.factor, self.is_ready = nn.Linear(4, 4), 2, False

        def forward(self, x):
            if not self.is_ready:
                self.layer.register_forward_hook(lambda module, inputs, result: result * self.factor)
                self.is_ready = True
            return self.layer(x)

    model, x = Lazy(), torch.randn(2, 4)
    assert names(model, x) == ["linear", "mul"]
    assert len(model.layer._forward_hooks) == 1


def test_another_thread_sees_the_real_model_and_the_real_generators():
    seen = []

    def look():
        state = torch.get_rng_state()
        np.random.rand()
        seen.append(
            (type(LAYER(torch.ones(4))), type(state), torch.compiler.is_compiling(), random.random() < 1)
        )

    def function(x):
        start.set()
        done.wait()
        return LAYER(x)

    start, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (start.wait(), look(), done.set()))
    thread.start()
    capture(Target(function, (LAYER,)), Flattened(((torch.ones(4),), {})), {})
    thread.join()
    assert seen == [(torch.Tensor, torch.Tensor, False, True)]


def _from_tokens(x):
    """An image as attention leaves it: channels last, but with a batch stride that says otherwise."""
    return x.flatten(2).transpose(1, 2).contiguous().transpose(1, 2).reshape(x.shape)


@pytest.mark.parametrize("layout", [_from_tokens, lambda x: x.to(memory_format=torch.channels_last)])
@pytest.mark.parametrize(
    "between",
    [
        lambda x: x / 2,
        lambda x: x * x.mean(),
        lambda x: nn.functional.group_norm(x / 2, 2),
        lambda x: nn.functional.group_norm(x, 2) * 2,
    ],
)
def test_one_image_has_the_layout_that_the_real_kernels_give_it(layout, between):
    def function(x, weight):
        return nn.functional.conv2d(between(layout(x)), weight).relu() + 1

    args = torch.randn(1, 8, 6, 6), torch.randn(8, 8, 3, 3)
    expected = function(*args)
    assert captured(function, *args).block.returned[0].tensor.has_strides(expected.stride())
    assert lastuse.compile(function, args)(*args).stride()[1:] == expected.stride()[1:]
