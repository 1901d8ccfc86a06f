import gc
import os
from contextlib import nullcontext

import pytest
import torch

os.environ["LASTUSE_PLAN_CACHE"] = "0"  # tests neither read the user's plans nor add to them
torch.manual_seed(0)  # for the tensors that test modules make as they are imported


def pytest_addoption(parser):
    parser.addoption("--simulated-gpu", action="store_true", help="give this process a simulated CUDA device")
    parser.addoption("--simulated-release", default="2.13", help="the release of torch whose CUDA it has")
    parser.addoption(
        "--on-gpu", action="store_true", help="make tensors on the GPU, in tests written for any device"
    )


def pytest_configure(config):
    if config.getoption("simulated_gpu"):
        import simulated_gpu

        simulated_gpu.install(config.getoption("simulated_release"))

    import fallbacks  # imports lastuse, which must find the simulated device

    fallbacks.watch()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail a test in which, or in whose fixtures, a call fell back to Python unasked."""
    import fallbacks

    try:
        result = yield
    finally:
        parts = fallbacks.take()
    if parts and not item.get_closest_marker("runs_as_python"):
        lines = ["fell back to Python, but the test is not marked runs_as_python:", *parts]
        pytest.fail("\n  ".join(lines), pytrace=False)
    return result


@pytest.fixture(autouse=True)
def no_fallback_in_subprocesses(request):
    """In a process that the test starts, the warning of a fallback is an error."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("runs_as_python"):
            patch.setenv("PYTHONWARNINGS", "error:lastuse cannot capture", prepend=",")
        yield


@pytest.fixture(autouse=True)
def default_device(request):
    """The tests in `devices/` name their devices."""
    on_gpu = request.config.getoption("on_gpu") and request.path.parent.name != "devices"
    with torch.device("cuda") if on_gpu else nullcontext():
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_limit_left_behind():
    """A limit holds for the whole process, for as long as its model lives."""
    yield
    from lastuse.memory import limits

    if limits.IN_FORCE:
        gc.collect()
        for key, _ in list(limits.IN_FORCE):  # pytest keeps a failed test's frames, and its fixtures
            limits.lift(key)
