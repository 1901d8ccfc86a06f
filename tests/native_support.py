"""What the tests of the native kernels share."""

from functools import cache

import pytest
import torch

import lastuse
from lastuse.devices.cpu.kernels import kernel_library, load_kernels

needs_native = pytest.mark.skipif(not kernel_library(), reason="the native kernels cannot be built here")

# Arm's width, and AVX-512's with pairs, in the portable form that runs anywhere. Built quickly, and so slow.
FORMS = {"portable": ["-O0", "-DLASTUSE_LANES=4"], "wide": ["-O0", "-DLASTUSE_LANES=16", "-DLASTUSE_PAIRS"]}


@cache
def kernels_in(form):
    return load_kernels(f"lastuse_{form}", FORMS[form]) if form in FORMS else kernel_library()


def kernels_of(fast):
    return [op.name for op in fast.plan.function.body.walk() if op.is_kernel]


def count(fast, prefix):
    return sum(name.startswith(prefix) for name in kernels_of(fast))


def assert_like_eager(model, args, tolerance=2e-5, **options):
    """Compiles `model`, and holds several calls to eager's values and to the plan."""
    with torch.no_grad():
        expected = model(*args)
    fast = lastuse.compile(model, args, **options)
    for _ in range(3):
        torch.testing.assert_close(fast(*args), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert fast.stats.misses == 0
    return fast
