"""`memory=` on a GPU: weights and optimizer state wait on the host, and the model stays a model."""

import copy
import io
import threading

import pytest
import simulated_gpu
import torch
from checks import assert_same
from cuda_support import MIB, held_bytes, limit_with, needs_gpu, within, workspace_bytes
from safetensors.torch import load_file, save_file
from torch import nn

import lastuse
from lastuse.memory import link, offloading, spilling
from lastuse.memory.files import File
from lastuse.memory.link import Link
from lastuse.memory.tensor import StoredTensor

pytestmark = [
    needs_gpu,
    pytest.mark.filterwarnings("ignore:.*in training mode is called"),
]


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


def test_weights_that_do_not_fit_wait_on_the_host():
    reference, limit = Model(24), limit_with(96 * MIB)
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
    reference, limit = Model(6), limit_with(64 * MIB)
    model = copy.deepcopy(reference).cuda()
    optimizers = [torch.optim.AdamW(item.parameters(), 1e-4, eps=1e-3) for item in (reference, model)]
    expected, step = by_own_loop(reference, optimizers[0], None), make_step(model, optimizers[1], limit)
    for _ in range(2):
        assert_same(within(limit, lambda: step(tokens())).cpu(), expected(tokens("cpu")), 1e-3)
    assert isinstance(optimizers[1].state[model.layers[0].weight]["exp_avg"], StoredTensor)
    for found, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(found.detach().cpu() + 0, wanted.detach(), 1e-4)


@pytest.mark.parametrize(("make_step", "is_capturable"), [(by_step, True), (by_own_loop, False)])
def test_an_optimizers_state_is_loaded_inside_the_limit(make_step, is_capturable):
    """The weights alone would fit."""
    reference, limit = Model(8), limit_with(80 * MIB)
    eager = torch.optim.AdamW(reference.parameters(), 1e-4, eps=1e-3)
    (expected := by_own_loop(reference, eager, None))(tokens("cpu"))
    model, saved = copy.deepcopy(reference).cuda(), copy.deepcopy(eager.state_dict())
    saved["param_groups"][0]["capturable"] = is_capturable
    step = make_step(model, optimizer := torch.optim.AdamW(model.parameters()), limit)
    within(limit, lambda: optimizer.load_state_dict(saved))
    for state in saved["state"].values():
        state["exp_avg"].fill_(torch.nan)  # the optimizer has a copy
    for _ in range(2):
        assert_same(within(limit, lambda: step(tokens())).cpu(), expected(tokens("cpu")), 1e-3)
    for found, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(found.detach().cpu() + 0, wanted.detach(), 1e-4)
        assert_same(optimizer.state[found]["exp_avg"].cpu() + 0, eager.state[wanted]["exp_avg"], 1e-3)


def test_a_state_that_has_room_is_loaded_onto_the_gpu():
    model = nn.Linear(1024, 1024).cuda()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    saved = optimizer.state_dict() | {"state": {0: {"momentum_buffer": torch.ones(1024, 1024)}}}
    with lastuse.limit("64GiB"):
        optimizer.load_state_dict(saved)
    loaded = optimizer.state[model.weight]["momentum_buffer"]
    assert type(loaded) is torch.Tensor and loaded.is_cuda


class Mixture(nn.Module):
    """Each of 8 layers has 64 experts of 128 KiB."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ParameterList(torch.randn(64, 256, 256).bfloat16() / 16 for _ in range(8))

    def forward(self, x, ends):
        for weight in self.experts:
            x = torch._grouped_mm(x, weight.transpose(1, 2), ends)
        return x


def test_only_the_experts_that_have_tokens_are_uploaded(monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU lacks grouped products")
    reference, limit = Mixture().eval(), limit_with(80 * MIB)
    fast, x = lastuse.compile(copy.deepcopy(reference).cuda(), memory=limit), torch.randn(3, 256).bfloat16()
    crossed, upload = [], Link.upload
    monkeypatch.setattr(Link, "upload", lambda *args: crossed.append(args[1].nbytes) or upload(*args))
    for experts in ([0, 0, 1], [5, 63, 63]):
        crossed.clear()
        ends = torch.tensor(experts).bincount(minlength=64).cumsum(0).int()
        found = within(limit, lambda ends=ends: fast(x.cuda(), ends.cuda()))
        assert_same(found.cpu(), reference(x, ends).detach(), 3e-2)
    assert 2 * (128 << 10) <= sum(crossed) < 8 * 2 * (128 << 10)  # some layers are pinned


def test_experts_train_on_the_host():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU lacks grouped products")
    reference, limit = Mixture(), limit_with(80 * MIB)
    x, ends = torch.randn(16, 256).bfloat16(), torch.arange(64).ge(9).int() * 8 + 8
    model = copy.deepcopy(reference).cuda()
    step = lastuse.train_step(model, loss=lambda model, *args: model(*args).float().sum(), memory=limit)
    within(limit, lambda: step(x.cuda(), ends.int().cuda()))
    reference(x, ends.int()).float().sum().backward()
    assert offloading.is_on_host(model.experts[0].grad)
    assert_same(
        [item.grad.cpu() + 0 for item in model.experts], [item.grad for item in reference.experts], 3e-2
    )


def test_a_checkpoint_is_read_straight_to_the_gpu(tmp_path):
    reference, before = Model(4).bfloat16(), held_bytes()
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    model = lastuse.map_weights(Model(4), tmp_path / "weights.safetensors").cuda()
    assert torch.cuda.memory_allocated() == before
    for options in ({"memory": limit_with(48 * MIB)}, {}):
        fast = lastuse.compile(model, **options)
        assert_same(fast(tokens()).cpu(), reference.float()(tokens("cpu")).detach(), 1e-4)
        assert (fast.plan.fetched_bytes > 0) == bool(options)


def test_several_threads_read_a_checkpoint_into_the_ring(tmp_path, monkeypatch):
    reference, readers, read_into = nn.Linear(1023, 1025), set(), File.read_into
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    model = lastuse.map_weights(nn.Linear(1023, 1025), tmp_path / "weights.safetensors").cuda()
    link.suit(model.weight.device, 1024 * MIB)
    monkeypatch.setattr(link, "fillers", lambda: 3)
    monkeypatch.setattr(
        File, "read_into", lambda *args: readers.add(threading.get_ident()) or read_into(*args)
    )
    assert_same((model.weight.detach() + 0).cpu(), reference.weight.detach())
    assert len(readers) > 1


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
    budget = (4500 << 10) + workspace_bytes()
    step = lastuse.train_step(model := copy.deepcopy(eager), loss=loss, budget=budget, memory="auto")
    step(x)
    loss(eager, x).backward()
    assert step.plan.spilled_bytes > 4 * x.nbytes
    assert_same(*([item.grad for item in each.parameters()] for each in (model, eager)), 1e-3)
