"""cuDNN's recurrent layers run and train with eager's results, by parts of the batch."""

import copy
import warnings

import pytest
import torch
from checks import assert_same_gradients, check, check_training, operators
from cuda_support import needs_gpu, workspace_bytes
from torch import nn
from torch.utils._pytree import tree_leaves

import lastuse
from lastuse.measuring.memory import working_bytes

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore:RNN module weights")]  # of a copy
DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True}


@pytest.fixture(autouse=True)
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def loss(model, x):
    output, *states = tree_leaves(model(x))
    return output.square().mean() + states[-1].sum()


def sequences(steps=5, batch=7):
    return lambda: [torch.randn(steps, batch, 8, device="cuda")]


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (nn.LSTM, DEEP),
        (nn.LSTM, {"proj_size": 4}),
        (nn.GRU, DEEP),
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
    ],
)
def test_a_layer_runs_and_trains(cell, options):
    model = cell(8, 16, **options).cuda()
    check_training(model, sequences(), loss, 1e-4, whole=True)
    model.eval()
    check(lambda x: model(x), sequences(), 1e-4, calls=1, whole=True)


def test_a_frozen_layer_is_part_of_a_step():
    model = nn.ModuleList([nn.GRU(8, 16).requires_grad_(False), nn.Linear(16, 2)]).cuda()
    check_training(model, sequences(), lambda model, x: model[1](model[0](x)[0]).sum(), 1e-4, whole=True)


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_layers_train_by_parts_of_the_batch(cell):
    model, make_args = cell(8, 32, 2).cuda(), sequences(20, 256)
    (x,) = make_args()
    eager_bytes = working_bytes(lambda: loss(model, x).backward(), model.zero_grad, cuda=True)
    model.zero_grad()
    budget = eager_bytes // 2 + workspace_bytes()
    step = check_training(model, make_args, loss, 1e-4, calls=1, budget=budget)
    assert working_bytes(lambda: step(x), model.zero_grad, cuda=True) <= budget
    assert "for" in operators(step.plan)


def test_dropout_between_layers_is_not_captured():
    """Backward could not draw cuDNN's masks again."""
    with pytest.raises(lastuse.CaptureError, match="cuDNN's dropout"):
        lastuse.train_step(nn.GRU(8, 16, 2, dropout=0.5).cuda(), sequences()(), loss=loss, whole=True)


def test_the_weights_stay_where_cudnn_reads_them():
    """Otherwise each call would copy them, and warn."""
    model, (x,) = nn.LSTM(8, 16, **DEEP).cuda(), sequences()()
    step = lastuse.train_step(model, x, loss=loss)
    with warnings.catch_warnings(action="error"):
        step(x)


@pytest.mark.runs_as_python
@pytest.mark.filterwarnings("ignore:lastuse cannot capture")
def test_a_layer_trains_under_autocast():
    with torch.autocast("cuda"):
        check_training(nn.LSTM(8, 16).cuda(), sequences(), loss, 1e-2, calls=1)


def test_a_differentiable_call_serves_many_batches():
    model = nn.GRU(8, 16, **DEEP).cuda()
    reference, fast = copy.deepcopy(model), lastuse.compile(model, train=True, dynamic=True, whole=True)
    for batch in (6, 3):
        (x,) = sequences(batch, 4)()
        loss(reference, x).backward(), loss(fast, x).backward()
        assert_same_gradients(model, reference, 1e-4)
