"""Comparing a planned call with eager PyTorch, and measuring what it allocates."""

import copy
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import lastuse
from lastuse.capture.trees import Flattened
from lastuse.measuring.memory import working_bytes

IS_OLD_TORCH = torch.__version__ < "2.13"
later_torch = pytest.mark.skipif(IS_OLD_TORCH, reason="this torch's fake kernel needs the data")


def generator_states():
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_available() else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


def tensors(value):
    return [leaf for leaf in Flattened(value).leaves if isinstance(leaf, torch.Tensor)]


def magnitude(tensor):
    """The largest that is finite."""
    return float(tensor.detach().abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


def assert_same(found, expected, tolerance=0.0, least_scale=0.0):
    """Within `tolerance` of each expected tensor's largest magnitude, or of `least_scale` if that is more."""
    assert Flattened(found).spec == Flattened(expected).spec
    for one, other in zip(tensors(found), tensors(expected), strict=True):
        scale = max(magnitude(other), least_scale) if other.is_floating_point() or other.is_complex() else 0
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance * scale, equal_nan=True)


def sharing(values):
    """For each tensor, the first that has the same storage."""
    storages = [
        tensor.untyped_storage().data_ptr() if tensor.numel() else -at for at, tensor in enumerate(values)
    ]
    return [storages.index(storage) for storage in storages]


def check(model, make_args, tolerance=0.0, calls=3, **options):
    """Call it with fresh data, and compare values, aliasing, inputs, state and the generator with eager's."""
    reference = copy.deepcopy(model)
    fast = lastuse.compile(model, **options)
    earlier = []
    for seed in range(calls):
        outcomes = []
        for function in (reference, fast):
            torch.manual_seed(seed)
            args = make_args()
            with torch.no_grad():
                result = function(*args)
            state = list(function.state_dict().values()) if isinstance(reference, torch.nn.Module) else []
            outcomes.append((result, args, state, generator_states()))
        expected, found = outcomes
        assert_same(found, expected, tolerance)
        assert sharing(tensors(found)) == sharing(tensors(expected))
        earlier.append((found[0], expected[0]))
    for found, expected in earlier:
        assert_same(found, expected, tolerance)
    return fast


def allocated_peak(call):
    """The most bytes that torch's profiler sees allocated at once, or the GPU's allocator."""
    if torch.get_default_device().type == "cuda":
        return working_bytes(call, warm_ups=0, cuda=True)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(
        accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), default=0
    )


def operators(plan):
    return [op.name for op in plan.function.body.walk()]


def soil(size=1 << 24):
    """Fill the idle arena with NaN, so that a read of memory that nothing wrote shows."""
    global _soiler
    _soiler = _soiler or lastuse.compile(lambda x: (x.expand(size // 4) * 1).sum(), exact=True)
    _soiler(torch.full((1,), torch.nan))


_soiler = None


def check_training(model, make_args, loss=None, tolerance=1e-5, calls=2, against_float64=False, **options):
    """Compare loss, gradients, buffers and the generator with `backward()`'s. Gradients add up over calls.

    `against_float64` takes the gradients from a model in float64, where eager's own rounding is too coarse.
    """
    reference = copy.deepcopy(model)
    precise = copy.deepcopy(model).double() if against_float64 else None
    step = lastuse.train_step(model, loss=loss, **options)
    for seed in range(calls):
        torch.manual_seed(seed)
        expected = eager_step(reference, loss, make_args())
        generator = generator_states()
        if against_float64:
            torch.manual_seed(seed)
            eager_step(precise, loss, [arg.double() for arg in make_args()])
        torch.manual_seed(seed)
        found = step(*make_args())
        assert torch.equal(generator_states(), generator)
        assert not any(tensor.requires_grad for tensor in tensors(found))
        assert_same(found, expected, tolerance)
        assert_same(list(model.buffers()), list(reference.buffers()), tolerance)
        assert_same_gradients(model, precise if against_float64 else reference, tolerance)
    return step


def eager_step(model, loss, args):
    value = model(*args) if loss is None else loss(model, *args)
    value = getattr(value, "loss", value)
    (value[0] if isinstance(value, tuple) else value).backward()
    return value


def norm(tensor):
    return float(tensor.detach().abs().double().norm())


def assert_same_gradients(model, reference, tolerance):
    """Each parameter's gradient is the reference's, within `tolerance` of that gradient's own norm."""
    pairs = list(zip(model.named_parameters(), reference.named_parameters(), strict=True))
    assert any(other.grad is not None for _, (_, other) in pairs), "the reference has no gradients"
    for (name, one), (other_name, other) in pairs:
        assert (one.grad is None) == (other.grad is None), name
        if one.grad is not None:
            layer = reference.get_submodule(other_name.rpartition(".")[0])
            error, scale = norm(one.grad - other.grad), gradient_scale(other.grad, layer)
            assert error <= tolerance * scale, f"{name}: off by {error:.1e} at a scale of {scale:.1e}"


def gradient_scale(gradient, layer):
    """The gradient's norm, or its layer's largest if it is only what rounding left of zero.

    That is so for a bias before a batch norm, or on attention's keys, where no two sums agree.
    """
    largest = max(norm(item.grad) for item in layer.parameters(recurse=False) if item.grad is not None)
    rounding = 16 * min(torch.finfo(gradient.dtype).eps, torch.finfo(torch.float32).eps)
    return largest if norm(gradient) <= rounding * largest else norm(gradient)


def smallest_budget(compile_with):
    try:
        compile_with(0)
    except lastuse.BudgetError as error:
        return error.smallest
    return 0
