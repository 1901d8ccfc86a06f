"""A GPU's ledger: one limit for all models and threads there, set by `memory=` or by `lastuse.limit`."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import assert_same
from cuda_support import MIB, held_bytes, limit_with, needs_gpu, within, workspace_bytes
from torch import nn

import lastuse
from lastuse.memory import offloading
from lastuse.memory.ledger import HOST_LEDGER, ledger_of

pytestmark = needs_gpu
GIB = 1 << 30


@pytest.fixture
def ledger():
    return ledger_of(torch.device("cuda:0"))


def layers(count):
    """4 MiB each."""
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(count))).eval().requires_grad_(False)


def filling(room_bytes):
    """A limit that is ample on the host, and a tensor that leaves only this much of it on the GPU."""
    limit = (HOST_LEDGER.held_bytes() + held_bytes() + GIB) * 8 // 7
    taken = limit * 7 // 8 - held_bytes() - workspace_bytes() - room_bytes
    return limit, torch.empty(taken, dtype=torch.uint8, device="cuda")


def test_the_smallest_limit_holds_until_its_block_ends(ledger):
    x = torch.ones(8, device="cuda")
    fast = lastuse.compile(torch.sin, x)
    with lastuse.limit(90 * GIB):
        with lastuse.limit(80 * GIB):
            fast(x)
            assert fast.plan.process.limit_bytes == ledger.limit_bytes == 80 * GIB
        fast(x)
        assert fast.plan.process.limit_bytes == ledger.limit_bytes == 90 * GIB
    assert ledger.limit_bytes is None


def test_a_models_limit_is_its_devices_alone_and_goes_with_it(ledger):
    fast = lastuse.compile(layers(1).cuda(), torch.ones(1, 1024, device="cuda"), memory=8 * GIB)
    assert (ledger.limit_bytes, HOST_LEDGER.limit_bytes) == (8 * GIB, None)
    del fast
    gc.collect()
    assert ledger.limit_bytes is None


def test_a_function_of_tensors_on_the_gpu_leaves_the_host_without_a_limit():
    x = torch.ones(8, device="cuda")
    fast = lastuse.compile(torch.sin, memory=(limit := limit_with(64 * MIB)))
    assert HOST_LEDGER.limit_bytes is None
    fast(x)
    assert fast.plan.process.limit_bytes == limit and HOST_LEDGER.limit_bytes is None


def test_a_model_that_was_planned_before_plans_inside_a_later_limit():
    model = nn.Sequential(nn.Linear(8, 4096), nn.GELU(), nn.Linear(4096, 1)).cuda().eval()
    fast, x = lastuse.compile(model, budget="1GiB"), torch.randn(4096, 8, device="cuda")
    expected = [fast(x) for _ in range(6)][-1]  # enough for a shortcut
    limit, _taken = filling(64 * MIB)
    with lastuse.limit(limit):
        assert_same(within(limit, lambda: fast(x)), expected, 1e-3)
    fast(x)
    assert fast.plan.peak_bytes > 64 * MIB


def test_two_models_share_the_processs_limit():
    references, x = [layers(10), layers(10)], torch.randn(4, 1024)
    limit, _taken = filling(96 * MIB)
    with lastuse.limit(limit):
        models = [lastuse.apply(copy.deepcopy(item).cuda()) for item in references]
        for model, reference in 2 * list(zip(models, references, strict=True)):
            assert_same(within(limit, lambda model=model: model(x.cuda())).cpu(), reference(x), 1e-3)
    assert any(offloading.is_on_host(weight) for item in models for weight in item.parameters())


def test_a_loop_of_the_users_own_trains_inside_the_processs_limit():
    reference, x = layers(8).train().requires_grad_(), torch.randn(4, 1024)
    limit, _taken = filling(96 * MIB)
    with lastuse.limit(limit):
        model = copy.deepcopy(reference).cuda()
        lastuse.apply(model, train=True)
        for side, data in ((reference, x), (model, x.cuda())):
            optimizer = torch.optim.AdamW(side.parameters(), 1e-4, eps=1e-3)
            for _ in range(2):
                within(limit, lambda side=side, data=data: side(data).square().sum().backward())
                within(limit, optimizer.step), optimizer.zero_grad()
    assert_same([item.detach().cpu() + 0 for item in model.parameters()], list(reference.parameters()), 1e-3)


def test_pins_give_way_to_what_the_caller_has_made(ledger):
    reference, x, limit = layers(24), torch.randn(4, 1024), limit_with(96 * MIB)
    fast = lastuse.compile(copy.deepcopy(reference).cuda(), memory=limit)
    fast(x.cuda())
    pinned, _taken = ledger.pins.bytes, torch.empty(16 * MIB, dtype=torch.uint8, device="cuda")
    assert_same(within(limit, lambda: fast(x.cuda())).cpu(), reference(x), 1e-3)
    assert ledger.pins.bytes <= pinned - 12 * MIB


def test_threads_take_turns_at_the_room():
    """Each call takes over half of it."""
    model = nn.Sequential(nn.Linear(8, 4096), nn.ReLU(), nn.Linear(4096, 1)).cuda().eval()
    x = torch.randn(4096, 8, device="cuda")
    with ThreadPoolExecutor(3) as pool:
        expected, *_ = pool.map(lambda _: model(x).detach(), range(3))  # each thread has its workspace now
        limit = limit_with(144 * MIB)
        fast = lastuse.compile(model, x, memory=limit, budget=72 * MIB + workspace_bytes(), exact=True)
        assert fast.plan.peak_bytes > 64 * MIB
        for found in within(limit, lambda: list(pool.map(fast, [x] * 6))):
            assert_same(found, expected, 1e-4)


def test_an_automatic_limit_keeps_to_the_processs_share_of_the_card(ledger):
    share = (held_bytes() + 256 * MIB) / torch.cuda.mem_get_info()[1]
    reference, x = layers(1), torch.randn(4, 1024)
    torch.cuda.set_per_process_memory_fraction(share)
    try:
        fast = lastuse.compile(copy.deepcopy(reference).cuda(), memory="auto")
        assert_same(fast(x.cuda()).cpu(), reference(x), 1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 200 * MIB < ledger.limit_bytes <= share * torch.cuda.mem_get_info()[1]
