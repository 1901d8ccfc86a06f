"""Whole processes under a limit, measured by their parent. `benchmarks/endurance.py` has the long forms."""

import pytest
from memory_support import on_linux
from watching_support import MIB, pauses_of

pytestmark = on_linux

SERVICE = """
    from concurrent.futures import ThreadPoolExecutor
    def layers(*widths):
        return nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in zip(widths, widths[1:]))).eval()
    half, wide = layers(576, 192, 576, 1536, 576).bfloat16(), layers(8, 32768, 8)
    torch.set_grad_enabled(False)
    if sys.argv[1] == "used before":
        half(torch.ones(64, 576).bfloat16())
    lastuse.compile(nn.Linear(2, 2).eval(), torch.ones(2, 2))  # imports
    limit = held() + 130 * MIB
    planned = [lastuse.apply(model, memory=limit, dynamic=True) for model in (half, wide)]
    def serve(rows):
        with torch.no_grad():
            assert half(torch.ones(rows, 576).bfloat16()).isfinite().all()
            assert wide(torch.ones(rows, 8)).isfinite().all()
    with ThreadPoolExecutor(4) as pool:
        for part in range(3):
            list(pool.map(serve, range(400 - part, 8, -9)))
            planned[0].release()
            pause(limit)
"""

TRAINING = """
    import copy
    class Halving(torch.optim.AdamW):
        def step(self):
            super().step()
            self.param_groups[0]["lr"] /= 2
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12)))
    lastuse.compile(nn.Linear(2, 2), train=True)(torch.ones(2, 2)).sum().backward()  # imports
    average = copy.deepcopy(model)
    optimizer = (Halving if sys.argv[1] == "own step" else torch.optim.AdamW)(model.parameters())
    optimizer.register_step_post_hook(lambda *_: None)
    limit = held() + 40 * MIB
    loss = lambda model, x: model(x).mean()
    step = lastuse.train_step(model, loss=loss, optimizer=optimizer, memory=limit, dynamic=True)
    for part in range(3):
        for rows in range(8, 2, -2):
            step(torch.ones(rows, 1024))
        pause(limit)
"""


@pytest.mark.parametrize("case", ["new", "used before"])
def test_threads_serve_two_models_at_many_lengths(case):
    first, second, last = pauses_of(SERVICE, case)
    assert last.peak <= last.note
    if case == "new":  # otherwise the kernels' cache is emptied now and then, and does not stay level
        assert last.anonymous <= max(first.anonymous, second.anonymous) + 12 * MIB


@pytest.mark.parametrize("case", ["hooked", "own step"])
def test_any_optimizer_trains_beside_a_second_model(case):
    """An unknown step is not planned, so only its anonymous memory is bounded."""
    _, second, last = pauses_of(TRAINING, case)
    assert (last.peak if case == "hooked" else last.anonymous + 48 * MIB) <= last.note
    assert last.anonymous <= second.anonymous + 12 * MIB


def test_a_plan_without_an_arena_takes_what_it_says():
    script = """
        from lastuse.measuring.memory import settle
        def widening(x):
            for _ in range(24):
                x = torch.cat([x, x[:, :16].cos()], 1).sin()
            return x
        x = torch.ones(16384, 64)
        fast = lastuse.compile(widening, x, arena=False, exact=True)
        fast(x), widening(x)  # which teaches malloc to keep blocks of these sizes
        pause(settle())
        fast(x)
        pause(fast.plan.peak_bytes)
    """
    before, after = pauses_of(script)
    assert after.peak - before.note <= after.note + 3 * MIB
