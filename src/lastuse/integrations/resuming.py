"""Reading a trainer's checkpoint inside a limit on memory. transformers would hold each file whole."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn, optim
from torch.utils.serialization import config
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from lastuse.checkpoints.reading import read_checkpoint
from lastuse.memory import spilling
from lastuse.memory.ledger import HOST_LEDGER
from lastuse.memory.limits import ModelLimit
from lastuse.memory.room import settle_in
from lastuse.updates.updater import Updater


def weights_file(folder: str) -> Path | None:
    """Find the weights of a trainer's checkpoint. It is None for one of adapters, which are small."""
    paths = (Path(folder, name) for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
    return next(filter(Path.is_file, paths), None)


def load_weights(model: nn.Module, path: Path, limit: ModelLimit) -> Any:
    """Copy a checkpoint's weights into the model, without holding the file in memory."""
    settle_in(limit, [model])
    return model.load_state_dict(read_checkpoint(path), strict=False)


def load_state(
    model: nn.Module, optimizer: optim.Optimizer, load: Callable[[], None], limit: ModelLimit
) -> None:
    """Load the optimizer's state inside the limit.

    `load` is transformers' own. The state leaves its mapped file for a scratch file, or for memory.
    """
    settle_in(limit, [model])
    with config.patch({"load.mmap": True}):  # type: ignore[attr-defined]
        load()
    Updater(optimizer, None).move_state()
    states = optimizer.state.values()
    places = [(state, key) for state in states for key, item in state.items() if isinstance(item, Tensor)]
    mapped = [(state, key) for state, key in places if spilling.is_in_host_memory(state[key])]
    if HOST_LEDGER.is_short_of(sum(state[key].nbytes for state, key in mapped) // 2):  # its margin is ample
        spilling.spill(spilling.movable(state[key] for state, key in mapped))
    for state, key in mapped:
        if spilling.is_in_host_memory(state[key]):
            state[key] = state[key].clone()
