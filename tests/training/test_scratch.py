"""Training with weights, gradients and optimizer state in scratch files."""

import copy
import io

import pytest
import torch
from checks import assert_same_gradients, operators
from memory_support import network, on_linux, on_meta, published, tight, unread
from torch import nn

import lastuse
from lastuse.devices.cpu.device import Cpu
from lastuse.memory import gradients
from lastuse.memory.access import is_in_scratch

pytestmark = on_linux
IDS = torch.randint(300, (3, 40))


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(Cpu, "update_elements", 50_000)
    monkeypatch.setattr(gradients, "BLOCK_BYTES", 40_000)


def loss(model, ids):
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())


def adamw(model):
    return torch.optim.AdamW([item for item in model.parameters() if item.requires_grad], 1e-2, eps=1e-4)


def loop(model, optimizer, clip=None, batches=1):
    for _ in range(batches):
        loss(model, IDS).backward()
    norm = clip and nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def assert_alike(model, eager):
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("clip", "batches"), [(None, 1), (0.1, 1), (0.1, 2), (None, 2)])
@pytest.mark.parametrize("make", [adamw, lambda model: torch.optim.Adafactor(model.parameters())])
def test_steps_follow_eagers(make, clip, batches):
    eager = network()
    model = copy.deepcopy(eager)
    optimizers = make(model), make(eager)
    step = lastuse.train_step(model, loss=loss, optimizer=optimizers[0], clip_grad_norm=clip, memory=tight())
    for _ in range(3):
        for _ in range(batches - 1):
            step.accumulate(IDS)
            assert is_in_scratch(model[1].weight.grad)
        step(IDS)
        torch.testing.assert_close(
            step.grad_norm, loop(eager, optimizers[1], clip, batches), rtol=1e-3, atol=0
        )
    assert_alike(model, eager)
    assert is_in_scratch(model[1].weight) and step.plan.spilled_bytes > model[1].weight.nbytes
    assert ("lastuse.stored_gradient" in operators(step.plan)) == bool(clip)
    assert make is not adamw or is_in_scratch(optimizers[0].state[model[1].weight]["exp_avg"])


def test_a_run_resumes_from_a_checkpoint_that_plain_torch_reads(tmp_path):
    eager = published(network(), path := tmp_path / "model.safetensors")
    before, model, file = path.read_bytes(), lastuse.map_weights(on_meta(), path), io.BytesIO()
    optimizer, reference = adamw(model), adamw(eager)
    lastuse.train_step(model, loss=loss, optimizer=optimizer, memory=tight())(IDS)
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    (resumed := network()).load_state_dict(weights)
    (optimizer := adamw(resumed)).load_state_dict(state)
    del weights, state
    lastuse.train_step(resumed, loss=loss, optimizer=optimizer, memory=tight())(IDS)
    loop(eager, reference), loop(eager, reference)
    assert_alike(resumed, eager)
    assert is_in_scratch(optimizer.state[resumed[1].weight]["exp_avg"]) and path.read_bytes() == before


@pytest.mark.parametrize("own_loop", [False, True])
def test_frozen_weights_stay_in_their_file(tmp_path, own_loop):
    eager = published(network(), path := tmp_path / "model.safetensors")
    model = lastuse.map_weights(on_meta(), path)
    for side in (model, eager):
        side[1].requires_grad_(False), side[4].requires_grad_(False)
    if own_loop:
        lastuse.apply(model, train=True, memory=tight(), whole=True)
        loop(model, adamw(model))
    else:
        lastuse.train_step(model, loss=loss, optimizer=adamw(model), memory=tight())(IDS)
    loop(eager, adamw(eager))
    assert unread(model) == {"1.weight", "4.weight"}
    assert_alike(model, eager)


@pytest.mark.parametrize("with_closure", [False, True])
def test_in_ones_own_loop_gradients_and_state_follow_their_weights(with_closure):
    eager = network()
    model = copy.deepcopy(eager)
    optimizer, reference = adamw(model), adamw(eager)
    fast = lastuse.apply(model, train=True, memory=tight(), whole=True)
    for _ in range(2):
        loss(model, IDS).backward()
        assert is_in_scratch(model[1].weight.grad)
        if with_closure:
            optimizer.step(lambda: loss(model, IDS).backward())
            optimizer.zero_grad()
        else:
            loop(model, optimizer)
        loop(eager, reference, batches=2)
    assert_alike(model, eager)
    assert "lastuse.stored_gradient" in operators(fast.plan)
    assert is_in_scratch(optimizer.state[model[1].weight]["exp_avg"])


class Varied(nn.Module):
    """A tied table with a padding row, a convolution, and a weight that is used element by element."""

    def __init__(self):
        super().__init__()
        self.table, self.filter = (
            nn.Embedding(300, 128, padding_idx=int(IDS[0, 0])),
            nn.Conv1d(128, 128, 3, 1, 1),
        )
        self.scales = nn.Parameter(torch.randn(128, 40, 8).permute(2, 0, 1))

    def forward(self, ids):
        state = self.filter(self.table(ids).mT) * self.scales.mean(0)
        return state.mT @ self.table.weight.T


def test_each_kind_of_term_is_added_to_a_stored_gradient():
    eager = Varied()
    model = copy.deepcopy(eager)
    step = lastuse.train_step(model, loss=loss, memory=tight())
    for _ in range(2):
        step(IDS)
        loss(eager, IDS).backward()
    assert {"lastuse.add_rows", "lastuse.add_product", "lastuse.add_to"} <= set(operators(step.plan))
    for own, other in zip(model.parameters(), eager.parameters(), strict=True):
        assert is_in_scratch(own.grad) == (own.dim() > 1)
        torch.testing.assert_close(own.grad, other.grad, rtol=1e-4, atol=1e-5)
    assert_same_gradients(model, eager, 1e-5)


@pytest.mark.parametrize("own_loop", [False, True])
def test_activations_that_cannot_be_held_or_made_again_wait_in_a_file(own_loop):
    """Sorting is a choice, which is never made twice, and the mean couples the rows."""

    class Layer(nn.Linear):
        def forward(self, x):
            return (super().forward(x) - x.mean(0)).sort(0).values.tanh()

    eager, x = nn.Sequential(*(Layer(32, 32) for _ in range(8))), torch.randn(2048, 32)
    model, budget = copy.deepcopy(eager), "4500KiB"
    if own_loop:
        planned = lastuse.apply(model, train=True, budget=budget, memory="auto")
        model(x).square().mean().backward()
    else:
        planned = lastuse.train_step(
            model, loss=lambda model, x: model(x).square().mean(), budget=budget, memory="auto"
        )
        planned(x)
    eager(x).square().mean().backward()
    assert planned.plan.spilled_bytes == planned.plan.fetched_bytes > 4 * x.nbytes
    for own, other in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad, rtol=1e-3, atol=1e-5)
    assert_same_gradients(model, eager, 1e-3)
