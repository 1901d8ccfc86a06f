"""Masks built from positions, as decoders build them to keep packed sequences apart."""

import pytest
import torch
from torch import nn

import lastuse


class Packed(nn.Module):
    def __init__(self, gap, restart):
        super().__init__()
        self.linear, self.gap, self.restart = nn.Linear(8, 8), gap, restart

    def forward(self, x):
        positions = (
            torch.arange(x.size(2))[None] % self.restart if self.restart else torch.arange(x.size(2))[None]
        )
        starts = torch.diff(positions, prepend=positions[:, :1] - self.gap) != 1
        sequence = starts.cumsum(-1)
        mask = (sequence.t() == sequence) & (positions.t() >= positions)
        x = self.linear(x)
        return nn.functional.scaled_dot_product_attention(x, x, x, mask).square().sum()


@pytest.mark.parametrize(("gap", "restart", "is_causal"), [(1, 0, True), (2, 0, False), (1, 5, False)])
@pytest.mark.parametrize("planner", [lastuse.compile, lastuse.train_step])
def test_a_mask_goes_only_where_the_positions_run_on(planner, gap, restart, is_causal):
    model, x = Packed(gap, restart), torch.randn(1, 2, 12, 8)
    planned = planner(model, x)
    torch.testing.assert_close(planned(x), model(x))
    assert any("cumsum" in op.name for op in planned.plan.function.body.walk()) != is_causal
