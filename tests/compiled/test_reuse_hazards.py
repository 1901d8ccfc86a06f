"""Ways in which reusing memory goes wrong. Each program is called with fresh data and compared with eager."""

import copy
import functools
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import assert_same, check, operators, soil
from torch import nn

import lastuse
from lastuse.devices.cpu import arena
from lastuse.jit.cache import MOST_CAPTURES


def square():
    return (torch.randn(48, 48),)


def pair():
    return torch.randn(48, 48), torch.randn(48, 48)


def reshaped_temporary(x):
    first = (x * 2).reshape(-1)
    second = x + 1
    return first.sum() + second.sum() + first[3]


def early_slice(x):
    early = x.exp()
    later = (x.sin() @ x.cos()).tanh()
    return {"a": (early[8:], later.sum()), "b": [early[:40, 1]]}


def changed_through_a_view(x):
    y = x * 2
    same, flat, converted = y.contiguous(), y.reshape(-1), y.to(torch.float32)
    copied, widened, regrouped = y.t().contiguous(), y.to(torch.float64), y.t().reshape(-1)
    for tensor in (same, flat, converted, copied, widened, regrouped):
        tensor.add_(1)
    return y, copied, widened, regrouped


def shared_results(x):
    left, right = (x + 1).chunk(2)
    left.mul_(3)
    return left, right


def copied_into_input(x):
    fresh = x.sin()
    x.copy_(fresh)
    return fresh


def read_across(x):
    y, z, w = x * 2, x * 3, x * 4
    return y + y.t(), z + z.flip(0), w - w[0]


def overwritten_after_a_read(x):
    y = x.sin()
    before = y * 2
    y[0] = 5
    y.t_()
    return before + y


def strided_view(x):
    y = x.cos()
    return y.as_strided((4, 4), (7, 2), 3) + y.view(torch.int32).float().mean()


PROGRAMS = [
    reshaped_temporary,
    early_slice,
    lambda x: (x, x.t(), x[1]),
    lambda x: ((y := x + 1), y, y.view(-1)),
    changed_through_a_view,
    shared_results,
    copied_into_input,
    read_across,
    overwritten_after_a_read,
    strided_view,
    lambda x: torch.add(x, 1, out=torch.empty_like(x)).relu_(),
    lambda x: torch.einsum("ij->ji", x * 2).mul_(2) + x,
]


@pytest.mark.parametrize("options", [{"exact": True}, {"engine": "interp"}, {"arena": False}], ids=str)
@pytest.mark.parametrize("function", PROGRAMS)
def test_aliasing_is_eagers(function, options):
    soil()
    check(function, square, tolerance=0 if options.get("exact") else 1e-6, **options)


def test_a_weight_that_is_returned_is_the_weight():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.weight, self.weight.t()

    model = Model(48, 4)
    assert check(model, square, exact=True)(*square())[1] is model.weight


def test_arguments_that_overlap_a_changed_one_are_refused_before_any_change():
    def change(x, y):
        x.add_(1)
        return y * 2

    fast, base = lastuse.compile(change), torch.zeros(8)
    assert fast(base, base).tolist() == [2] * 8
    assert fast(base[:4], base[4:]).tolist() == [2] * 4
    before = base.clone()
    with pytest.raises(lastuse.Error, match="shares its memory"):
        fast(base[:4], base[2:6])
    assert torch.equal(base, before)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_of_any_layout(dynamic):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten(2), nn.Softmax(-1))
    fast = lastuse.compile(model, exact=True, dynamic=dynamic)
    x = torch.randn(3, 4, 9, 9)
    layouts = [x, torch.randn(5, 4, 9, 9)[2:], x.transpose(2, 3), x[:1].expand(3, -1, -1, -1)]
    for given in [
        *layouts,
        x.contiguous(memory_format=torch.channels_last),
        torch.randn(3, 4, 9, 18)[..., ::2],
    ]:
        with torch.no_grad():
            assert_same(fast(given), model(given))


@pytest.mark.parametrize("dynamic", [None, False, True])
def test_sizes_that_change_never_meet_a_stale_plan(dynamic):
    def function(x, y, count, flag):
        doubled = x.squeeze() * count if flag else x - count
        return doubled[: x.size(0) // 2 + 1] if doubled.dim() else doubled, y.sum() / len(y), x.size(0)

    fast = lastuse.compile(function, dynamic=dynamic, exact=True, whole=True)
    calls = [
        (32, 32, 2, True),
        (1, 32, 2, True),
        (64, 5, 2, True),
        (64, 5, 3, True),
        (7, 9, 4, False),
        (7, 9, -1, True),
    ]
    for length, other, count, flag in [*calls, (1, 1, 0, True), (0, 3, 5, False)]:
        for dtype in (torch.float32, torch.float64):
            args = (torch.randn(length, dtype=dtype), torch.randn(other), count, flag)
            assert_same(fast(*args), function(*args))


class Configurable(nn.Module):
    shift = 1.0

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(48, 48), nn.Dropout(0.5)])
        self.scale, self.options, self.unread = 2.0, {"negate": False}, 0

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        frozen = not self.layers[0].weight.requires_grad
        return (-x if self.options["negate"] else x) * self.scale + self.shift + frozen


CHANGES = [
    lambda model: model.train(),
    lambda model: setattr(model, "scale", 3.0),
    lambda model: setattr(model, "shift", 4.0),
    lambda model: model.options.update(negate=True),
    lambda model: model.layers.append(nn.Tanh()),
    lambda model: model.layers[0].weight.data.mul_(2),
    lambda model: model.layers[0].requires_grad_(False),
    lambda model: setattr(model.layers[0], "weight", nn.Parameter(torch.randn(48, 48))),
    lambda model: setattr(model.layers[0], "bias", None),
    lambda model: setattr(model.layers[0].weight, "data", torch.randn(48, 48).t()),
    lambda model: model.layers[0].register_forward_hook(lambda module, args, result: result + 1),
    lambda model: setattr(model.layers[0], "forward", lambda x: x * 7),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_seen(change):
    model, (x,) = Configurable().eval(), square()
    fast = lastuse.compile(model, x, exact=True)
    before = fast(x)
    change(model)
    results = []
    for function in (fast, model):
        torch.manual_seed(0)
        results.append(function(x).detach())
    assert_same(*results)
    assert not torch.equal(results[0], before)


def test_what_does_not_matter_keeps_the_plan():
    model, (x,) = Configurable().eval(), square()
    fast = lastuse.compile(model, x)
    plan = fast.plan
    model.unread, model.scale = 5, float("2")
    model.layers[0].weight = nn.Parameter(torch.randn(48, 48))
    assert_same(fast(x), model(x).detach(), 1e-6)
    assert fast.plan is plan


GAIN = 2


def test_globals_closures_and_class_attributes_are_seen(monkeypatch):
    offset, model = torch.zeros(48), Configurable().eval()

    def function(x):
        return model(x) * GAIN + offset

    fast, (x,) = lastuse.compile(function, exact=True), square()
    for step in range(4):
        assert_same(fast(x), function(x).detach())
        offset = offset + (step == 0)
        monkeypatch.setitem(globals(), "GAIN", 2 + (step >= 1))
        monkeypatch.setattr(Configurable, "shift", 1.0 + (step >= 2))


def test_autocast_is_seen():
    model, (x,) = nn.Sequential(nn.Linear(48, 48), nn.GELU(), nn.Linear(48, 8)), square()
    fast = lastuse.compile(model, x, exact=True)
    for enabled in (True, False, True):
        with torch.no_grad(), torch.autocast("cpu", enabled=enabled):
            assert_same(fast(x), model(x))


def test_autocast_inside_the_model():
    def function(x):
        with torch.autocast("cpu"):
            y = x @ x
        return y, y.float() @ x

    check(function, square, exact=True)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("total", torch.zeros(48))
        self.last = self.table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(48.0).sin()
        self.calls.add_(1)
        self.total = self.total + x.mean(0)
        self.last = x.tanh()
        return x * self.table + self.total * self.calls


def test_buffers_attributes_and_caches_are_updated_once_a_call():
    model = Remembering()
    lastuse.compile(model, square())
    assert (model.last, model.table, float(model.calls)) == (None, None, 0)
    fast = check(model, square, exact=True, calls=4)
    (x,) = square()
    fast(x)
    assert type(model.last) is torch.Tensor
    assert torch.equal(model.last, x.tanh())
    assert float(model.calls) == 5


def test_a_growing_list_or_a_counter_is_refused_and_left_as_it_was():
    seen, model = [], nn.Identity()
    model.count = 0

    def appends(x):
        seen.append(x * 2)
        return x

    def counts(x):
        model.count += 1
        return x * model.count

    for function, name in ((appends, "seen"), (counts, "count")):
        with pytest.raises(lastuse.CaptureError, match=name):
            lastuse.compile(function, square(), whole=True)
    assert (seen, model.count) == ([], 0)


def test_a_list_among_the_arguments_is_filled_as_in_eager():
    def function(x, found, named):
        found.append(x * 2)
        named["sum"] = named.pop("start") + x
        return found

    fast = check(function, lambda: (*square(), [], {"start": torch.ones(48)}), exact=True)
    found = []
    assert fast(*square(), found, {"start": torch.ones(48)}) is found


def test_a_cache_of_a_function_holds_no_fake_tensor():
    table = functools.lru_cache(lambda size: torch.arange(size))
    check(lambda x: x + table(48), square, exact=True)
    table.cache_clear()
    lastuse.compile(lambda x: x + table(48), square())
    assert type(table(48)) is torch.Tensor


def test_counts_that_depend_on_data():
    def function(x, threshold):
        chosen = x[x > threshold]
        return (chosen * 2).sum(), (x > threshold).nonzero(), chosen.exp(), x * x.max().item()

    fast = lastuse.compile(function, exact=True)
    for threshold in (0.0, 100.0, -100.0, 1.0):
        args = (*square(), torch.tensor(threshold))
        assert_same(fast(*args), function(*args))
        assert fast.stats.misses == 0
    assert any("depends on data" in text and str(48 * 48) in text for text in fast.plan.assumptions)


def test_empty_scalar_and_mixed_tensors():
    def function(empty, scalar, odd):
        mask = odd > 0
        wide = odd.double() * mask
        return (
            empty.sin() + 1,
            empty.sum(0),
            (scalar + 1) * 2,
            wide.sum() + (~mask).sum(),
            torch.cat([empty, empty]),
        )

    fast = check(function, lambda: (torch.randn(0, 3), torch.randn(()), torch.randn(7)), exact=True)
    assert all(slot.offset % 64 == 0 for slot in fast.plan.layout.placed if slot.offset >= 0)


def test_two_conditionals_in_a_row():
    def function(x, first, second):
        only_here = x.exp()
        y = torch.cond(first, lambda: only_here + x, lambda: x.sin())
        return torch.cond(second, lambda: y @ y, lambda: y.cos()).sum(0)

    fast = lastuse.compile(function, exact=True)
    for flags in ((True, True), (False, True), (True, False), (False, False)):
        args = (*square(), *map(torch.tensor, flags))
        y = args[0].exp() + args[0] if flags[0] else args[0].sin()
        assert_same(fast(*args), (y @ y if flags[1] else y.cos()).sum(0))
        assert fast.stats.misses == 0
    branch = next(op for op in fast.plan.function.body.ops if op.name == "if")
    assert branch.blocks[1].ops[0].name == "drop"


KEPT = []
ACTIONS = []


@torch.library.custom_op("reuse_hazards::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(x)
    return x + 1


@torch.library.custom_op("reuse_hazards::act", mutates_args=())
def act(x: torch.Tensor) -> torch.Tensor:
    return ACTIONS[-1](x).clone()


keep.register_fake(torch.empty_like)
act.register_fake(torch.empty_like)


def acting(x):
    early = x.exp()
    return (act((x @ x).sin()) * early.cos()).sum(0)


def test_what_a_custom_operator_keeps_stays_intact():
    fast = lastuse.compile(lambda x: (keep(x * 2).sin() @ x).sum(), square())
    assert KEPT == []
    inputs = [square()[0] for _ in range(3)]
    for x in inputs:
        fast(x)
    assert_same(KEPT, [x * 2 for x in inputs])
    assert "may keep it" in str(fast.plan)
    KEPT.clear()


def test_a_planned_call_inside_another():
    inner = lastuse.compile(lambda x: (x.cos() @ x.sin()).tanh() @ x, exact=True)
    ACTIONS.append(inner)
    assert check(acting, square, exact=True).stats.misses == 0
    assert inner.stats.arena_allocations > 0


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_mid_call_leaks_nothing(error):
    def fail(x):
        raise error

    ACTIONS.append(torch.neg)
    fast = check(acting, square, exact=True)
    mapped = arena.mapped_bytes()
    ACTIONS.append(fail)
    for _ in range(3):
        with pytest.raises(error):
            fast(*square())
    ACTIONS.pop()
    assert_same(fast(x := square()[0]), acting(x))
    assert fast.stats.misses == 0
    assert arena.mapped_bytes() <= mapped


def test_threads_each_get_an_arena():
    barrier = threading.Barrier(4, timeout=60)
    ACTIONS.append(lambda x: (barrier.wait(), x)[1])
    fast, inputs = lastuse.compile(acting, exact=True), [square()[0] for _ in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: (fast(x), fast.stats.misses), inputs))
    ACTIONS.append(lambda x: x)
    assert_same(results, [(acting(x), 0) for x in inputs])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_arena():
    fast = check(reshaped_temporary, square, exact=True)
    (x,) = square()
    expected = reshaped_temporary(x)
    child = os.fork()
    right = all(
        torch.equal(fast(x * bool(child)), expected if child else torch.tensor(48.0**2)) for _ in range(300)
    )
    if not child:
        os._exit(not right)
    assert right
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("example", [False, True])
def test_inputs_and_results_die_at_once(example):
    gc.collect()
    gc.disable()
    try:
        (x,) = square()
        fast = lastuse.compile(nn.Sequential(nn.Linear(48, 48), nn.Tanh()), x if example else None)
        result = fast(x)
        references = weakref.ref(x), weakref.ref(result)
        del x, result
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_memory_levels_off_and_can_be_given_back():
    fast = lastuse.compile(lambda x: (x.sin() * x.cos()).sum(), exact=True)
    fast.release()
    start = arena.mapped_bytes()
    fast(torch.randn(1 << 20))
    huge = arena.mapped_bytes() - start
    for size in range(2, 300):
        fast(torch.randn(size))
    assert 0 < arena.mapped_bytes() - start <= huge
    fast.release()
    assert arena.mapped_bytes() == start


def test_the_cache_of_plans_is_bounded():
    fast = lastuse.compile(lambda x: x.sin().sum(), dynamic=False)
    fast(torch.randn(1))
    first = weakref.ref(fast.plan)
    for size in range(2, MOST_CAPTURES + 3):
        fast(torch.randn(size))
    gc.collect()
    assert first() is None


def test_a_copy_has_its_own_weights():
    fast = lastuse.compile(nn.Linear(48, 4), square())
    twin, (x,) = copy.deepcopy(fast), square()
    twin.weight.data.zero_()
    assert torch.equal(twin(x), twin.bias.expand(48, 4))
    assert not torch.equal(fast(x), twin(x))


def test_results_are_written_in_place_where_that_is_safe():
    fast = lastuse.compile(lambda x: ((x * 2).sin() + 1).softmax(-1), square(), exact=True, engine="interp")
    assert fast.plan.peak_bytes <= 48 * 48 * 4 + 256
    assert "lastuse.softmax_" in operators(fast.plan)
