"""CUDA's own operators: they tile, their masks are proved causal, and the results are eager's."""

import copy
import warnings

import pytest
import simulated_gpu
import torch
from checks import assert_same, assert_same_gradients, check, check_training, operators
from cuda_support import needs_gpu, simulated, workspace_bytes
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import lastuse
from lastuse.devices.cuda import draws
from lastuse.devices.cuda.attention import attention, draws_by_head
from lastuse.ir.attention import FUSED, FUSED_BACKWARD, PLACES, described
from lastuse.measuring.memory import working_bytes

pytestmark = needs_gpu
LENGTH, WIDTH = 37, 16  # no multiple of what the kernels align their rows to
KERNELS = {
    "flash": (SDPBackend.FLASH_ATTENTION, torch.half),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.half),
}
TOLERANCES = {torch.half: 1e-2, torch.float32: 1e-3}


def causal(length):
    return torch.ones(length, length, dtype=torch.bool, device="cuda").tril()


def banded(length):
    return causal(length).triu(-5)


class Spread(nn.Module):
    """A layer that widens its input without a matrix product."""

    def __init__(self, width, wider):
        super().__init__()
        self.scales = nn.Parameter(torch.rand(wider // width, width))

    def forward(self, x):
        return (x.unsqueeze(-2) * self.scales).flatten(-2)


class Attention(nn.Module):
    def __init__(self, mask=None, shared=8, layer=nn.Linear, **options):
        super().__init__()
        self.query, self.key = layer(WIDTH, 8 * WIDTH), layer(WIDTH, 2 * shared * WIDTH)
        self.mask, self.repeats, self.options = mask, 8 // shared, options

    def forward(self, x):
        query = self.query(x).unflatten(-1, (8, WIDTH)).transpose(1, 2)
        pair = self.key(x).unflatten(-1, (2, -1, WIDTH)).permute(2, 0, 3, 1, 4).unbind()
        if self.repeats > 1:
            pair = [item.repeat_interleave(self.repeats, 1) for item in pair]
        mask = self.mask(x.size(1)) if callable(self.mask) else self.mask
        return functional.scaled_dot_product_attention(query, *pair, mask, **self.options).float().sin().sum()


def sequences(batch, dtype=torch.float32, length=LENGTH):
    return lambda: (torch.randn(batch, length, WIDTH, dtype=dtype, device="cuda"),)


def calls(step):
    return [op for op in step.plan.function.body.walk() if op.name in PLACES]


def train_in_tiles(model, make_args, tolerance, share=0.6):
    """Under a share of what the step takes without a loop, beside the workspace if it multiplies."""
    args = make_args()
    whole_bytes = lastuse.train_step(model, args, budget="8GiB").plan.peak_bytes
    constant = workspace_bytes() * any(isinstance(item, nn.Linear) for item in model.modules())
    budget = constant + int(share * (whole_bytes - constant))
    step = check_training(model, make_args, tolerance=tolerance, calls=1, budget=budget)
    model.zero_grad()
    assert working_bytes(lambda: step(*args), warm_ups=0, cuda=True) <= budget
    return step


def in_loops(step):
    loops = [op for op in step.plan.function.body.walk() if op.name == "for"]
    return {inner.name for op in loops for inner in op.blocks[0].walk()}


@pytest.fixture(params=KERNELS)
def kernel(request):
    backend, dtype = KERNELS[request.param]
    with sdpa_kernel(backend):
        try:
            Attention().to("cuda", dtype)(*sequences(1, dtype)())
        except RuntimeError:
            pytest.skip("this GPU lacks the kernel")
        yield request.param


@pytest.mark.parametrize("batch", [1, 12], ids=["by heads", "by batch"])
def test_training_attention_runs_in_tiles(kernel, batch):
    dtype = KERNELS[kernel][1]
    options = {"is_causal": True} if kernel == "flash" else {"mask": banded}
    if batch == 1 and workspace_bytes():  # the peak would be at the keys' product, which no head cuts
        options["layer"] = Spread
    model = Attention(**options).to("cuda", dtype)
    step = train_in_tiles(model, sequences(batch, dtype, 5 * LENGTH // (1 + batch // 4)), TOLERANCES[dtype])
    assert FUSED_BACKWARD in in_loops(step)


def test_the_gradient_of_a_bias_is_summed_over_tiles():
    model = Attention(nn.Parameter(torch.randn(8, LENGTH, LENGTH))).cuda()
    assert FUSED_BACKWARD in in_loops(train_in_tiles(model, sequences(12), 1e-3, 0.5))


def test_dropout_in_attention_gives_eager_masks(kernel):
    dtype = KERNELS[kernel][1]
    model = Attention(dropout_p=0.3, is_causal=True).to("cuda", dtype)
    step = check_training(model, sequences(4, dtype), tolerance=TOLERANCES[dtype], budget="min")
    if kernel != "flash":  # cuDNN's masks, and those of an odd number of scores, cannot be drawn in parts
        assert operators(step.plan).count(FUSED) == 1


@pytest.mark.parametrize("batch", [1, 12], ids=["by heads", "by batch"])
@pytest.mark.parametrize("kernel", ["flash", "efficient"], indirect=True)
def test_attention_with_dropout_runs_in_tiles_with_eager_masks(kernel, batch):
    class Twice(nn.Sequential):
        def forward(self, x):
            return self[0](x) + self[0](functional.dropout(x, 0.2))

    dtype, options = KERNELS[kernel][1], {"is_causal": True} if kernel == "flash" else {"mask": banded}
    model = Twice(Attention(layer=Spread, dropout_p=0.3, **options)).to("cuda", dtype)
    step = train_in_tiles(model, sequences(batch, dtype, 96 // (1 + batch // 6)), TOLERANCES[dtype], 0.4)
    assert FUSED_BACKWARD in in_loops(step) and (batch == 1 or FUSED in in_loops(step))


def test_some_heads_of_several_sequences_have_their_masks_while_another_thread_draws(monkeypatch):
    query = torch.randn(3, 4, 8, 8, device="cuda")
    options = torch.randn(4, 1, 8, device="cuda"), 0.5, False, None, "efficient"
    torch.manual_seed((1 << 64) - 5)
    expected = attention(query, query, query, *options)[0][:, 2:]
    torch.manual_seed((1 << 64) - 5)
    starts = draws.draw_states(3, 4, 64, "cuda:0")[:, 2:]
    torch.manual_seed(1)
    turns, set_state = iter([True, False, True]), draws.set_state

    def set_and_be_disturbed(device, state):
        set_state(device, state)
        if state.seed != 1 and next(turns, False):
            torch.rand(4, device="cuda")

    monkeypatch.setattr(draws, "set_state", set_and_be_disturbed)
    part = query[:, 2:]
    assert_same(attention(part, part, part, options[0][2:], *options[1:], starts, 4)[0], expected, 1e-5)
    assert draws.state_of(query.device) == (1, 0)


@simulated
def test_a_kernel_that_draws_in_another_order_is_left_whole(monkeypatch):
    monkeypatch.setattr(
        "simulated_gpu.kernels._Draws.uniform", lambda self, shape: self._from(self.offset, shape)
    )
    draws_by_head.cache_clear()
    try:
        model = Attention(dropout_p=0.3).cuda()
        step = check_training(model, sequences(4, length=32), tolerance=1e-3, calls=1, budget="min")
    finally:
        draws_by_head.cache_clear()
    assert FUSED not in in_loops(step)


@pytest.mark.parametrize("backend", ["efficient", "cudnn"])
@pytest.mark.parametrize(("mask", "is_causal"), [(causal, True), (banded, False)])
def test_only_a_causal_mask_becomes_the_flag(backend, mask, is_causal):
    backend, dtype = KERNELS[backend]
    with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
        model = Attention(mask).to("cuda", dtype)
        step = check_training(model, sequences(2, dtype), tolerance=TOLERANCES[dtype])
    assert {(call.is_causal, call.is_masked) for call in map(described, calls(step))} == {
        (is_causal, not is_causal)
    }


def efficient_kernel_shares_heads():
    query, key = (torch.ones(1, heads, 8, 8, device="cuda") for heads in (4, 2))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), warnings.catch_warnings(action="ignore"):
        try:
            functional.scaled_dot_product_attention(query, key, key, enable_gqa=True)
        except RuntimeError:
            return False
    return True


@pytest.mark.parametrize("cast", [None, torch.half])
def test_heads_are_shared_only_where_a_fused_kernel_can(cast):
    is_shared = cast is not None or efficient_kernel_shares_heads()
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU lacks flash attention")
    with sdpa_kernel(backends), torch.autocast("cuda", cast, enabled=cast is not None):
        step = check_training(Attention(causal, shared=2).cuda(), sequences(2), tolerance=1e-2)
    assert [described(op).shares_heads for op in calls(step)] == [is_shared] * 2


def test_one_plan_trains_on_many_lengths():
    lengths = iter([70, 70, 33, 33, 64, 64])
    model = Attention(banded).cuda()
    check_training(model, lambda: sequences(2, length=next(lengths))(), tolerance=1e-3, calls=3, dynamic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
@pytest.mark.parametrize("shared", [1, 4])
def test_long_causal_attention_is_not_quadratic(dtype, shared):
    def attend(query, key):
        return functional.scaled_dot_product_attention(
            query.sin(), key, key, is_causal=True, enable_gqa=True
        ).sum(-1)

    def arguments():
        return [torch.randn(1, heads, 1000, 32, dtype=dtype, device="cuda") for heads in (4, shared)]

    budget = 150_000 * dtype.itemsize
    fast, args = check(attend, arguments, TOLERANCES[dtype], calls=1, budget=budget), arguments()
    assert working_bytes(lambda: fast(*args), cuda=True) <= budget


@pytest.mark.parametrize(
    ("layer", "tiled"),
    [
        (lambda: nn.RMSNorm(24), "norm_backward"),
        (lambda: nn.BatchNorm2d(32), "batch_norm_backward"),
        (lambda: nn.BatchNorm2d(32).eval(), "batch_norm_backward"),
        (lambda: nn.Dropout(0.2), "native_dropout_backward"),
    ],
    ids=["rms norm", "batch norm", "fixed batch norm", "dropout"],
)
def test_fused_layers_train_in_tiles(layer, tiled):
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x).sin().cos().mean()

    model = Model(nn.Conv2d(2, 32, 1), nn.Tanh(), layer()).cuda()
    step = train_in_tiles(model, lambda: (torch.randn(6, 2, 24, 24, device="cuda"),), 2e-3, 0.7)
    assert any(tiled in name for name in in_loops(step))


def total(model, x):
    return model(x).float().square().sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("has_cudnn", [True, False])
@pytest.mark.parametrize(
    ("is_frozen", "layout"), [(True, torch.contiguous_format), (False, torch.channels_last)]
)
def test_backward_goes_through_fixed_statistics(is_frozen, layout, has_cudnn, dtype):
    def make_args():
        return (torch.randn(4, 3, 8, 8, dtype=dtype, device="cuda").to(memory_format=layout),)

    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8).eval().requires_grad_(not is_frozen))
    model[1].running_mean.normal_(), model[1].running_var.uniform_(0.5, 2)
    with torch.backends.cudnn.flags(enabled=has_cudnn, allow_tf32=False):
        model.to("cuda", dtype, memory_format=layout)
        check_training(model, make_args, total, 2e-2 if dtype == torch.bfloat16 else 1e-4, calls=1)


@simulated
@pytest.mark.parametrize("is_training", [True, False])
def test_miopens_batch_norm_trains_in_tiles(is_training):
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x).sin().cos().mean()

    model = Model(nn.Conv2d(2, 32, 1), nn.Tanh(), nn.BatchNorm2d(32).train(is_training)).cuda()
    with simulated_gpu.with_miopen():
        assert "Miopen" in model[2](torch.randn(2, 32, 2, 2, device="cuda")).grad_fn.name()
        step = train_in_tiles(model, lambda: (torch.randn(6, 2, 24, 24, device="cuda"),), 2e-3, 0.7)
    assert any("batch_norm_backward" in name for name in in_loops(step))
    assert not any("miopen" in name for name in operators(step.plan))


def test_a_checkpoint_draws_attentions_masks_again():
    model = Attention(dropout_p=0.3).cuda()

    def loss(model, x):
        return checkpoint(model, x, use_reentrant=False) + model(x)

    check_training(model, sequences(4, length=32), loss, 1e-3)


def test_attention_with_dropout_is_differentiable_at_many_lengths():
    model = Attention(layer=Spread, dropout_p=0.3, is_causal=True).to("cuda", torch.half)
    reference, fast = copy.deepcopy(model), lastuse.compile(model, train=True, dynamic=True, budget="min")
    for length in (64, 33, 50):
        (x,) = sequences(6, torch.half, length)()
        for side in (reference, fast):
            torch.manual_seed(length)
            side(x).backward()
        assert_same_gradients(model, reference, 1e-2)
