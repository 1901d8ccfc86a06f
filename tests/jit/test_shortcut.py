import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from native_support import needs_native
from torch import nn
from torch.autograd import forward_ad

import lastuse

pytestmark = needs_native
OFFSET = 1.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(4, 16), 2

    def forward(self, x, y):
        result = self.layer(x if x is y else x - y) * self.scale + OFFSET
        return {"result": result.neg() if self.training else result}


def warmed(**options):
    model, args = Model(), [torch.randn(3, 4), torch.randn(3, 4)]
    fast = lastuse.compile(model, **options)
    for _ in range(6):
        fast(*args)
    return model, fast, args


def test_like_calls_skip_the_ordinary_way(monkeypatch):
    model, fast, args = warmed()
    stats = fast.stats
    monkeypatch.setattr(fast.forward.dispatcher, "bind", None)
    args = [torch.randn(3, 4), torch.randn(5, 4)[2:]]
    result = fast(*args)
    torch.testing.assert_close(result, model(*args))
    assert not result["result"].requires_grad
    assert fast.stats == stats and stats.heap_allocations


CHANGES = {
    "size": lambda model, args: args.__setitem__(1, torch.randn(1, 4)),
    "strides": lambda model, args: args.__setitem__(1, torch.randn(4, 3).t()),
    "dtype": lambda model, args: args.__setitem__(1, torch.ones(3, 4).int()),
    "number": lambda model, args: args.__setitem__(1, 3),
    "one tensor twice": lambda model, args: args.__setitem__(1, args[0]),
    "attribute": lambda model, args: setattr(model, "scale", 3),
    "mode": lambda model, args: model.eval(),
    "global": lambda model, args: globals().update(OFFSET=OFFSET + 1),
    "hook": lambda model, args: model.layer.register_forward_hook(lambda *given: given[2] * 2),
    "new weight": lambda model, args: setattr(model.layer, "bias", nn.Parameter(torch.randn(16))),
    "written weight": lambda model, args: model.layer.weight.detach().mul_(2),
    "moved weight": lambda model, args: setattr(model.layer.weight, "data", torch.randn(16, 4)),
}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change, freeze):
    model, fast, args = warmed(freeze=freeze)
    CHANGES[change](model, args)
    torch.testing.assert_close(fast(*args), model(*args))


def test_autocast_and_gradients_are_seen():
    model, fast, args = warmed()
    with torch.autocast("cpu"):
        torch.testing.assert_close(fast(*args), model(*args))
    model, fast, args = warmed()
    with pytest.raises(lastuse.Error, match="train_step"):
        fast(args[0].requires_grad_(), args[1])


@pytest.mark.runs_as_python
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@torch.no_grad()
def test_a_dual_tensor_keeps_its_tangent():
    fast, x = lastuse.compile(torch.sin), torch.randn(4)
    for _ in range(8):
        fast(x)
    with forward_ad.dual_level():
        made = fast(forward_ad.make_dual(x, torch.ones(4)))
        torch.testing.assert_close(forward_ad.unpack_dual(made).tangent, x.cos())


def test_threads_share_one_shortcut():
    model, fast, _ = warmed()
    calls = [(torch.randn(3, 4), torch.randn(3, 4)) for _ in range(400)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda args: fast(*args), calls))
    torch.testing.assert_close(results, [model(*args) for args in calls])


def test_an_applied_model_can_still_be_collected():
    model = lastuse.apply(Model())._lastuse_model
    for _ in range(6):
        model(torch.randn(3, 4), torch.randn(3, 4))
    weight = weakref.ref(model.layer.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("first", [0, 1])
def test_a_padding_mask_is_read_at_each_call(first):
    def model(x, mask):
        seen = torch.ones(20, 20).tril().bool() & mask.bool()[:, None, None, :]
        return nn.functional.scaled_dot_product_attention(x, x, x, seen)

    fast, x, mask = lastuse.compile(model), torch.randn(1, 2, 20, 8), torch.ones(1, 20).long()
    for value in (first, 1 - first):
        mask[0, 3] = value
        for _ in range(6):
            torch.testing.assert_close(fast(x, mask), model(x, mask))
