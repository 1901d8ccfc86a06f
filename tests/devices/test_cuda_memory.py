"""`memory=` on a GPU: weights and optimizer state wait on the host, and the model stays a model."""

import copy
import gc
import io

import pytest
import simulated_gpu
import torch
from checks import assert_same
from safetensors.torch import load_file, save_file
from torch import nn

import lastuse
from lastuse.memory import offloading, spilling
from lastuse.memory.tensor import StoredTensor

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("ignore:.*in training mode is called"),
]
MIB = 1 << 20


class Model(nn.Module):
    """4 MiB a layer."""

    def __init__(self, layers):
        super().__init__()
        self.table, self.layers = (
            nn.Embedding(256, 1024),
            nn.ModuleList(nn.Linear(1024, 1024) for _ in range(layers)),
        )

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = x + layer(x).tanh() / 4
        return (x @ self.table.weight.T).square().mean()


def tokens(device="cuda"):
    return torch.arange(0, 256, 64, device=device)


def held_bytes():
    """After first products, for which cuBLAS takes lasting workspaces, in autograd's thread too."""
    matrix = torch.ones(8, 8, device="cuda", requires_grad=True)
    torch.addmm(matrix[0], matrix, matrix @ matrix).sum().backward()
    del matrix
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def within(limit, call):
    torch.cuda.reset_peak_memory_stats()
    result = call()
    assert torch.cuda.max_memory_allocated() <= limit
    return result


def test_weights_that_do_not_fit_wait_on_the_host():
    reference, limit = Model(24), held_bytes() * 8 // 7 + 96 * MIB
    model = copy.deepcopy(reference).cuda()
    fast = lastuse.compile(model, tokens(), memory=limit)
    plan = fast.plan
    for _ in range(2):
        assert_same(within(limit, lambda: fast(tokens())).cpu(), reference(tokens("cpu")).detach(), 1e-4)
    assert fast.plan is plan and plan.memory_bytes <= limit
    assert 0 < plan.fetched_bytes < 96 * MIB  # some are pinned
    if simulated_gpu.is_installed():
        assert simulated_gpu.counters().reserved_peak <= limit
        assert simulated_gpu.counters().pinned <= limit // 16


def test_weights_that_fit_stay_as_they_are():
    model = Model(1).cuda()
    assert lastuse.compile(model, tokens(), memory="auto").plan.fetched_bytes == 0
    assert {type(item) for item in model.parameters()} == {nn.Parameter}


def test_the_smallest_limit_works():
    model = Model(4).cuda()
    with pytest.raises(lastuse.BudgetError) as caught:
        lastuse.compile(model, tokens(), memory="1MiB")
    fast = lastuse.compile(model, tokens(), memory=caught.value.smallest)
    within(caught.value.smallest, lambda: fast(tokens()))


def by_step(model, optimizer, limit):
    return lastuse.train_step(model, optimizer=optimizer, memory=limit)


def by_clipped_step(model, optimizer, limit):
    return lastuse.train_step(model, optimizer=optimizer, memory=limit, clip_grad_norm=1e9)


def by_own_loop(model, optimizer, limit):
    if limit:
        lastuse.apply(model, train=True, memory=limit)

    def step(ids):
        (loss := model(ids)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@pytest.mark.parametrize("make_step", [by_step, by_clipped_step, by_own_loop])
def test_gradients_and_optimizer_state_wait_on_the_host(make_step):
    reference, limit = Model(6), held_bytes() * 8 // 7 + 64 * MIB
    model = copy.deepcopy(reference).cuda()
    optimizers = [torch.optim.AdamW(item.parameters(), 1e-4, eps=1e-3) for item in (reference, model)]
    expected, step = by_own_loop(reference, optimizers[0], None), make_step(model, optimizers[1], limit)
    for _ in range(2):
        assert_same(within(limit, lambda: step(tokens())).cpu(), expected(tokens("cpu")), 1e-3)
    assert isinstance(optimizers[1].state[model.layers[0].weight]["exp_avg"], StoredTensor)
    for found, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(found.detach().cpu() + 0, wanted.detach(), 1e-4)


def test_a_checkpoint_is_read_straight_to_the_gpu(tmp_path):
    reference, before = Model(4).bfloat16(), held_bytes()
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    model = lastuse.map_weights(Model(4), tmp_path / "weights.safetensors").cuda()
    assert torch.cuda.memory_allocated() == before
    for options in ({"memory": before * 8 // 7 + 48 * MIB}, {}):
        fast = lastuse.compile(model, **options)
        assert_same(fast(tokens()).cpu(), reference.float()(tokens("cpu")).detach(), 1e-4)
        assert (fast.plan.fetched_bytes > 0) == bool(options)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_model_on_the_host_is_still_a_model(is_pinned, tmp_path):
    reference = Model(1).cuda()
    model = copy.deepcopy(reference)
    weight = model.layers[0].weight
    spilling.spill(spilling.movable(model.parameters()))
    if is_pinned:
        offloading.source_of(weight).pin()
    twin, first = copy.deepcopy(model), reference.layers[0].weight.detach().clone()
    for item in (model, reference):
        item(tokens()).backward()
        torch.optim.SGD(item.parameters(), 1e-3).step()
        item.layers[0].weight.data.T[5:700:3].mul_(2)
    assert weight is model.layers[0].weight and weight.is_cuda and isinstance(weight, nn.Parameter)
    assert_same(model(tokens()), reference(tokens()), 1e-5)
    assert_same(twin.layers[0].weight.detach() + 0, first)
    save_file(model.state_dict(), tmp_path / "saved")
    torch.save(model.state_dict(), pickled := io.BytesIO())
    lastuse.compile(model, tokens()).save(tmp_path / "compiled")
    assert offloading.is_on_host(weight)
    expected = reference.layers[0].weight.detach().cpu()
    for saved in (load_file(tmp_path / "saved"), torch.load(io.BytesIO(pickled.getvalue()))):
        assert_same(saved["layers.0.weight"], expected, 1e-6)
    assert_same(lastuse.load(tmp_path / "compiled")(tokens()), reference(tokens()).detach(), 1e-5)


def test_activations_wait_on_the_host():
    """Sorting is a choice, which is never made twice, and the mean couples the rows."""

    class Layer(nn.Linear):
        def forward(self, x):
            return (super().forward(x) - x.mean(0)).sort(0).values.tanh()

    def loss(model, x):
        return model(x).square().mean()

    eager, x = nn.Sequential(*(Layer(32, 32) for _ in range(8))).cuda(), torch.randn(2048, 32, device="cuda")
    step = lastuse.train_step(model := copy.deepcopy(eager), loss=loss, budget="4500KiB", memory="auto")
    step(x)
    loss(eager, x).backward()
    assert step.plan.spilled_bytes > 4 * x.nbytes
    assert_same(*([item.grad for item in each.parameters()] for each in (model, eager)), 1e-3)
