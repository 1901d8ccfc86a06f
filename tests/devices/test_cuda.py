"""On a GPU the plans hold on torch's caching allocator, beside the host's memory, and with no added sync."""

import copy
import gc

import pytest
import simulated_gpu
import tiny_models
import torch
from checks import assert_same, check, check_training, operators
from cuda_support import MIB, needs_gpu, simulated, workspace_bytes
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import lastuse
from lastuse.ir.attention import PLACES, mask_of
from lastuse.jit import planning
from lastuse.measuring.memory import working_bytes

pytestmark = needs_gpu


def tokens():
    return (torch.randint(tiny_models.WORDS, (8, 256), device="cuda"),)


def loss(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def added(counter, call):
    before = getattr(simulated_gpu.counters(), counter)
    call()
    return getattr(simulated_gpu.counters(), counter) - before


def test_inference_keeps_its_budget():
    model, args = tiny_models.llama().cuda().eval(), tokens()
    budget = 6 * MIB + workspace_bytes()
    fast = check(lambda ids: loss(model, ids), tokens, 1e-4, calls=1, budget=budget)
    assert working_bytes(lambda: fast(*args), warm_ups=0, cuda=True) <= fast.plan.peak_bytes <= budget


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_keeps_its_budget(dtype):
    model, args = tiny_models.gpt2().to("cuda", dtype), tokens()
    budget, tolerance = 8 * MIB + workspace_bytes(), 1e-4 if dtype == torch.float32 else 2e-2
    step = check_training(model, tokens, loss, tolerance, calls=1, budget=budget)
    model.zero_grad()
    assert working_bytes(lambda: step(*args), warm_ups=0, cuda=True) <= step.plan.peak_bytes <= budget


def test_a_sum_over_tiles_is_multiplied_in_half_precision():
    """Unless cuBLAS may also add in half precision: it then refuses to give float32."""

    def make_args():
        return (torch.randn(2, 3, 64, device="cuda").half(),)

    model = nn.Sequential(nn.Linear(64, 8192), nn.ReLU(), nn.Linear(8192, 64, bias=False)).to(
        "cuda", torch.half
    )
    fast = check(model, make_args, 1e-2, calls=1, budget=(40 << 10) + workspace_bytes())
    assert ("aten.mm.dtype" in operators(fast.plan)) == (torch.cuda.get_device_capability() >= (8, 0))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        with torch.no_grad():
            assert_same(fast(*(args := make_args())), model(*args), 2e-2)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert "for" in operators(fast.plan) and "aten.mm.dtype" not in operators(fast.plan)


def test_the_bound_allows_for_blocks_that_are_not_split():
    x = torch.randn(3 * MIB // 8, device="cuda")
    fast = lastuse.compile(lambda x: x.sin(), x)
    torch.cuda.empty_cache()
    hole, _fence = (torch.empty(size, dtype=torch.uint8, device="cuda") for size in (x.nbytes + MIB, 2 * MIB))
    del hole
    assert x.nbytes <= working_bytes(lambda: fast(x), cuda=True) <= fast.plan.peak_bytes


def test_the_host_has_a_peak_of_its_own():
    def make_args():
        return (torch.randn(1024, 8, device="cuda"),)

    budget = 3 * MIB + workspace_bytes()
    fast, args = check(lambda x: (x @ x.T).cpu(), make_args, 1e-3, calls=1, budget=budget), make_args()
    assert fast.plan.layout.peaks["cpu"] >= 4 * MIB
    assert working_bytes(lambda: fast(*args), cuda=True) <= fast.plan.peak_bytes <= budget


def test_a_download_has_arrived_when_it_is_read():
    def function(x):
        on_host = x.sin().to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        return on_host + 1

    check(function, lambda: (torch.randn(64, 64, device="cuda"),))


@simulated
def test_transfers_are_not_tiled_without_need():
    x = torch.randn(2048, 512, device="cuda")
    fast = lastuse.compile(lambda x: x.sin().cos().cpu(), x)
    assert added("syncs", lambda: fast(x)) == 1


@simulated
def test_an_upload_stays_asynchronous():
    x = torch.randn(64, 64).pin_memory()
    fast = lastuse.compile(lambda x: x.to("cuda", non_blocking=True).sin(), x)
    assert added("syncs", lambda: fast(x)) == 0


@simulated
def test_backward_waits_once_to_compare_all_weights():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(6))).cuda()
    fast, x = lastuse.compile(model, train=True), torch.randn(4, 16, device="cuda")
    fast(x).sum().backward()
    assert added("syncs", lambda: fast(x).sum().backward()) == 1
    total = fast(x).sum()
    model[3].weight.data.mul_(2)
    with pytest.raises(lastuse.UsageError, match=r"3\.weight has been overwritten"):
        total.backward()


@simulated
def test_a_mask_is_looked_at_only_where_eager_looks():
    def attend(x, mask):
        allowed = mask.bool()[:, None, None] & torch.ones(16, 16, dtype=torch.bool, device="cuda").tril()
        return functional.scaled_dot_product_attention(x, x, x, allowed)

    mask, model = torch.ones(2, 16, dtype=torch.long, device="cuda"), tiny_models.gpt2().cuda().eval()
    x, inputs = torch.randn(2, 2, 16, 8, device="cuda"), {"input_ids": mask + 1, "attention_mask": mask}
    fast = lastuse.compile(attend, (x, mask))
    assert added("syncs", lambda: fast(x, mask)) == 0
    fast = lastuse.compile(model, (), inputs)
    assert added("syncs", lambda: fast(**inputs)) <= added("syncs", lambda: model(**inputs))
    assert {mask_of(op) for op in fast.plan.function.body.walk() if op.name in PLACES} == {None}


def test_a_plan_from_another_kind_of_gpu_is_not_taken(tmp_path, monkeypatch):
    """Its kernels have other workspaces."""
    lastuse.compile(torch.sin, torch.randn(8, device="cuda")).save(tmp_path / "saved")
    requests, make = [], planning._made
    monkeypatch.setattr(planning, "_made", lambda request: requests.append(request) or make(request))
    lastuse.load(tmp_path / "saved")
    assert not requests
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "another")
    lastuse.load(tmp_path / "saved")
    assert requests


@pytest.mark.parametrize(
    "changed",
    [
        lambda: sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]),
        lambda: torch.backends.cudnn.flags(enabled=False),
        lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ],
)
def test_a_change_of_torchs_switches_brings_a_new_plan(changed):
    x = torch.randn(8, device="cuda")
    fast = lastuse.compile(torch.sin, x)
    before = fast.plan
    with changed():
        fast(x)
    assert fast.plan is not before


def stack_of_layers():
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(12))).cuda()


def total(model, x):
    return model(x).square().sum()


@pytest.mark.parametrize("foreach", [None, True])
def test_an_optimizer_that_must_step_as_a_whole_keeps_the_budget(foreach):
    model, x = stack_of_layers(), torch.randn(8, 128, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    optimizer.register_step_post_hook(lambda *_: None)
    budget = (5 * MIB if foreach else 1400 << 10) + workspace_bytes()
    step = lastuse.train_step(model, x, loss=total, optimizer=optimizer, budget=budget)
    assert working_bytes(lambda: step(x), cuda=True) <= step.plan.peak_bytes
    assert optimizer.param_groups[0]["foreach"] is foreach


def test_small_parameters_are_updated_together(monkeypatch):
    model, x = stack_of_layers(), torch.randn(8, 128, device="cuda")
    reference, sizes, original = copy.deepcopy(model), [], torch._foreach_sqrt
    total(reference, x).backward()
    torch.optim.AdamW(reference.parameters(), eps=1e-3).step()
    monkeypatch.setattr(torch, "_foreach_sqrt", lambda items: sizes.append(len(items)) or original(items))
    lastuse.train_step(model, loss=total, optimizer=torch.optim.AdamW(model.parameters(), eps=1e-3))(x)
    assert sizes == [24]
    assert_same(list(model.parameters()), list(reference.parameters()), 1e-4)


CAPTURABLE = "Adam AdamW Adamax NAdam RAdam RMSprop Adadelta ASGD Rprop".split()


@pytest.mark.parametrize("name", CAPTURABLE)
def test_an_optimizer_keeps_its_counters_on_the_gpu(name):
    """The weight is updated by slices, and the bias whole."""
    model, x = nn.Linear(256, 512).cuda(), torch.randn(8, 256, device="cuda")
    reference, rate = copy.deepcopy(model), torch.tensor(1e-3, device="cuda") if name == "Adam" else 1e-3
    eager, own = (
        getattr(torch.optim, name)(x.parameters(), rate, capturable=True) for x in (reference, model)
    )
    step = lastuse.train_step(model, loss=total, optimizer=own, budget="min")
    for _ in range(2):
        total(reference, x).backward()
        eager.step(), eager.zero_grad(), step(x)
    assert_same(list(model.parameters()), list(reference.parameters()), 1e-3)
    assert_same(*(item.state_dict()["state"][0]["step"] for item in (own, eager)))


def test_a_scaler_unscales_and_skips_before_the_update():
    """The first scale overflows half precision. The syncs of a steady step are the scaler's own."""
    model, x, outcomes = stack_of_layers(), torch.randn(8, 128, device="cuda"), []
    for side in (copy.deepcopy(model), lastuse.apply(model, train=True, budget="min")):
        optimizer = torch.optim.SGD(side.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cuda", 2.0**24, backoff_factor=2.0**-16)

        def step(side=side, optimizer=optimizer, scaler=scaler):
            with torch.autocast("cuda"):
                scaler.scale(total(side, x)).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

        step(), step()
        syncs = added("syncs", step) if simulated_gpu.is_installed() else 0
        outcomes.append((scaler.get_scale(), syncs, list(side.parameters())))
    assert outcomes[0][0] == 2.0**8
    assert_same(*outcomes, 1e-2)


@simulated
@pytest.mark.runs_as_python
@pytest.mark.filterwarnings("ignore:lastuse cannot capture")
def test_memory_is_read_on_the_card_that_is_used_and_not_on_the_current_one():
    class Branching(nn.Sequential):
        def forward(self, x):
            kept = x.repeat(16, 1)
            return self[0](x) + kept[0] if x.sum().isfinite() else x

    model, x = Branching(nn.Tanh()).eval(), torch.randn(64, 64, device="cuda")
    gc.collect()  # or other tests' tensors may die during the call
    with simulated_gpu.on_idle_card():
        assert working_bytes(lambda: x + 1, cuda=True) == x.nbytes
        fast = lastuse.compile(model, budget="1MiB")
        fast(x)
    assert fast.plan.context.held_bytes >= 16 * x.nbytes
