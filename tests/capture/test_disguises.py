"""However a model's Python looks at its tensors or at the world, a planned call answers as eager does."""

import collections
import copy
import datetime
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import lastuse

X = torch.arange(1.0, 13.0).view(3, 4)


def captures(fast):
    return fast._lastuse_forward.dispatcher.captures.count


def tagged(x, **attributes):
    vars(x := x.clone()).update(attributes)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (2 if type(x) is torch.Tensor else 3),
        lambda x: x * (2 if (x + 1).__class__ is torch.Tensor else 3),
        lambda x: x * (2 if type(x.size(0)) is int else 3),
        lambda x: x * (2 if (x.size(0) > 4) is True else 3),
        lambda x: x * x.size(0).bit_length(),
        lambda x: x * math.ceil(x.size(0) / 7 * 7),
        lambda x: x * int(x.size(0) * 0.1 * 3 * 10),
        lambda x: x * isinstance(type(x), type),
    ],
)
def test_tensors_and_variable_sizes_are_what_they_stand_for(function):
    fast = lastuse.compile(function, whole=True)
    for rows in (2, 3, 5, 10, 29):
        assert_close(fast(x := torch.ones(rows, 2)), function(x))


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda x: x * (2 if x.is_contiguous() else 3), X.t().contiguous().t()),
        (lambda x: x * x.stride(0), X.t().contiguous().t()),
        (lambda x: x + x.storage_offset(), torch.arange(14.0)[2:].view(3, 4)),
        pytest.param(
            lambda x: x * getattr(x, "scale", 1.0), tagged(X, scale=5.0), marks=pytest.mark.runs_as_python
        ),
    ],
)
def test_what_a_model_asks_of_an_argument_is_checked(function, other):
    fast = lastuse.compile(function)
    for x in (X, X, X, other, X):
        assert_close(fast(x), function(x))


def inverse_or_zero(x):
    try:
        return torch.linalg.inv(x[:, :3])
    except RuntimeError:
        return x[:, :3] * 0


def tagging(x):
    (y := x + 1).is_scaled = True
    return y


def in_a_pool(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, x).result()


ARRAY = np.zeros(4, "f")


def into_an_array(x):
    torch.from_numpy(ARRAY).add_(1)
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (inverse_or_zero, "would catch an error"),
        (tagging, "sets the attribute is_scaled"),
        (in_a_pool, "another thread"),
        (into_an_array, "writes to a NumPy array"),
        (lambda x: x * x._version, "_version"),
        (lambda x: (x, f"the loss is {x.sum():.2f}"), "text"),
        (lambda x: x * (str(x.sum()) == "tensor(78.)"), "text"),
        (lambda x: x * datetime.datetime.now().second, "reads the clock"),
        (lambda x: x * os.path.exists("stop"), "asks the system"),
        (lambda x: x * os.urandom(1)[0], "asks the system"),
        (lambda x: partial(torch.add, x + 1), "returns or stores a"),
    ],
)
def test_what_a_planned_call_would_skip_is_refused(function, reason):
    with pytest.raises(lastuse.CaptureError, match=reason):
        lastuse.compile(function, X, whole=True)
    assert not ARRAY.any()


@pytest.mark.runs_as_python
def test_an_error_that_the_model_catches_is_still_caught():
    singular = torch.ones(3, 4)
    assert_close(lastuse.compile(inverse_or_zero)(singular), torch.zeros(3, 3))


class Recurrent(nn.Module):
    """Keeps its state in a tuple and its last result in an attribute, and sets a flag that it never reads."""

    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.LSTMCell(4, 2), (torch.zeros(3, 2), torch.zeros(3, 2))
        self.last, self.mode = torch.zeros(()), "idle"

    def forward(self, x):
        self.mode = "running"
        self.state = self.cell(x, self.state)
        self.last = self.state[0].sum()
        return self.state[0]


@torch.no_grad()
def test_state_that_each_call_replaces_needs_no_new_capture():
    model = Recurrent().eval()
    eager, fast = copy.deepcopy(model), lastuse.compile(model, whole=True)
    for turn in range(6):
        model.mode = f"turn {turn}"
        assert_close((fast(X), model.state, model.last), (eager(X), eager.state, eager.last))
        assert model.mode == "running"
    assert captures(fast) == 1


def test_an_argument_that_the_model_also_holds_is_one_object():
    settings = {"scale": 2.0}
    fast = lastuse.compile(lambda x, given: x * (given["scale"] if given is settings else -1), whole=True)
    assert_close([fast(X, settings), fast(X, dict(settings)), fast(X, settings)], [X * 2, -X, X * 2])


def test_a_defaultdict_keeps_its_factory():
    fast = lastuse.compile(lambda x, table: x + table["missing"], whole=True)
    assert_close(fast(X, collections.defaultdict(float)), X)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is torch.sin else result


def test_a_function_mode_around_a_call_counts_only_while_it_is_on():
    fast = lastuse.compile(lambda x: torch.sin(x))
    with Doubling():
        inside = fast(X)
    assert_close((inside, fast(X)), (X.sin() * 2, X.sin()))


class Noting(nn.Module):
    """Stops in the middle of its first call, until another thread has had its turn."""

    def __init__(self, pause):
        super().__init__()
        self.pause, self.last, self.served = pause, None, 0

    def forward(self, x):
        self.last = x * 2
        self.pause()
        return self.last + 1


def test_a_capture_and_another_thread_keep_their_assignments_apart():
    start, done, seen = threading.Event(), threading.Event(), []
    model = Noting(lambda: (start.set(), done.wait()))

    def serve():
        start.wait()
        seen.append(model.last)
        model.served = 1
        done.set()

    thread = threading.Thread(target=serve)
    thread.start()
    result = lastuse.compile(model.eval())(X)
    thread.join()
    assert seen == [None] and model.served == 1
    assert_close((result, model.last), (X * 2 + 1, X * 2))
