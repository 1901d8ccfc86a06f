"""Record the saving, restoring and seeding of torch's random generators as operations of a program.

These operators come from outside ATen, so they keep their places among the draws. Any other use of a
generator is heard by `listening`, and refused.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from lastuse.capture.overrides import overridden
from lastuse.capture.reads import Reads
from lastuse.capture.recorder import Recorder
from lastuse.errors import CaptureError
from lastuse.internals import no_modes
from lastuse.ir.checks import CHECK
from lastuse.ir.nodes import Op
from lastuse.ops.facts import facts

_GET, _SET = "lastuse_random.get_state.default", "lastuse_random.set_state.default"


@torch.library.custom_op("lastuse_random::get_state", mutates_args=())
def _get_state(device: str, size: int) -> torch.Tensor:
    return torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state(device)


@torch.library.custom_op("lastuse_random::set_state", mutates_args=())
def _set_state(state: torch.Tensor, device: str) -> None:
    if device == "cpu":
        torch.set_rng_state(state)
    else:
        torch.cuda.set_rng_state(state, device)


@torch.library.custom_op("lastuse_random::seed", mutates_args=())
def _seed(seed: int, scope: str) -> None:
    seeders = {
        "all": torch.manual_seed,
        "cuda": torch.cuda.manual_seed,
        "all cuda": torch.cuda.manual_seed_all,
    }
    seeders[scope](seed)


_get_state.register_fake(lambda device, size: torch.empty(size, dtype=torch.uint8, device="cpu"))
_set_state.register_fake(lambda state, device: None)
_seed.register_fake(lambda seed, scope: None)


@contextmanager
def recording_generators(recorder: Recorder) -> Iterator[None]:
    """Patch torch's functions that save, restore and seed its generators, inside the block."""

    def get_state(device: Any, original: Any, *args: Any) -> Any:
        if recorder.depth:
            return original(*args)
        with recorder.recording(), no_modes():
            size = len(original(*args))
        return _get_state(_text(device), size)

    def seed(scope: str, original: Any, seed: Any) -> Any:
        _seed(seed if isinstance(seed, torch.SymInt) else int(seed), scope)
        return torch.default_generator if scope == "all" else None

    cpu = {
        "get_rng_state": lambda original: get_state("cpu", original),
        "set_rng_state": lambda original, new_state: _set_state(new_state, "cpu"),
        "manual_seed": partial(seed, "all"),
    }
    cuda = {
        "get_rng_state": lambda original, device="cuda": get_state(device, original, device),
        "set_rng_state": lambda original, new_state, device="cuda": _set_state(new_state, _text(device)),
        "manual_seed": partial(seed, "cuda"),
        "manual_seed_all": partial(seed, "all cuda"),
    }
    with ExitStack() as stack:
        for owner, replacements in ((torch, cpu), (torch.random, cpu), (torch.cuda, cuda)):
            for name, replacement in replacements.items():
                stack.enter_context(overridden(owner, name, replacement))  # type: ignore[arg-type]
        yield


def _text(device: Any) -> str:
    return f"cuda:{device}" if isinstance(device, int) else str(device)


@contextmanager
def refusing_numpy_draws(reads: Reads) -> Iterator[None]:
    """Refuse the capture if the block draws from NumPy's global generator.

    Only its state shows that NumPy's generator was used, which another thread may have done.
    """
    before: Any = np.random.get_state(legacy=False)
    was_alone = threading.active_count() == 1
    try:
        yield
    finally:
        ways = (np.random, *(getattr(np.random, name) for name in np.random.__all__))
        could_draw = was_alone or any(map(reads.has_reached, ways))
        if could_draw and pickle.dumps(np.random.get_state(legacy=False)) != pickle.dumps(before):
            np.random.set_state(before)
            raise CaptureError("the model draws from NumPy's random numbers; draw from torch's instead")


def idle_operations(ops: Sequence[Op], results: Sequence[Any]) -> set[Op]:
    """Find the saves and restores of a generator from which nothing draws, as checkpointing makes them."""
    found = {op for op in ops if op.name in (_GET, _SET)}
    if not found:
        return found
    saved = {op.result for op in found if op.name == _GET}
    others = [op for op in ops if op not in found and op.name != CHECK]
    is_needed = (
        any(op.name == _SET and op.args[0] not in saved for op in found)
        or any(not op.is_kernel or facts(op).ordered or saved.intersection(op.uses) for op in others)
        or saved.intersection(results)
    )
    return set() if is_needed else found
