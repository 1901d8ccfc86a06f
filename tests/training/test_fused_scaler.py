"""A gradient scaler with a fused optimizer whose weights are in a scratch file, and so go by slices."""

import pytest
import torch
from checks import assert_same
from torch import nn, optim

from lastuse.memory import spilling
from lastuse.memory.access import is_in_scratch
from lastuse.updates.hooks import slice_steps
from lastuse.updates.updater import Updater

OPTIONS = {optim.AdamW: {}, optim.Adam: {"amsgrad": True}, optim.SGD: {"momentum": 0.9}, optim.Adagrad: {}}


@pytest.mark.parametrize("cls", OPTIONS)
@pytest.mark.parametrize("clips", [False, True])
def test_steps_are_taken_and_skipped_as_in_eager(cls, clips):
    outcomes = []
    for is_stored in (False, True):
        torch.manual_seed(0)
        model, scaler = nn.Linear(160, 160), torch.amp.GradScaler("cpu")
        optimizer = cls(model.parameters(), 0.01, fused=True, **OPTIONS[cls])
        if is_stored:
            spilling.spill(spilling.movable([model.weight]))
            assert is_in_scratch(model.weight)
            slice_steps(Updater(optimizer, 1 << 20))
        # Torch's own fused SGD leaves its momentum unset if the first step is skipped.
        for factor in (1.0 if cls is optim.SGD else torch.inf, 1.0, torch.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(4, 160)).square().mean() * factor).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        state = [optimizer.state[item] for item in model.parameters()]
        outcomes.append((list(model.parameters()), model.weight.grad, state, scaler.get_scale()))
    assert_same(outcomes[1], outcomes[0], 1e-6)
