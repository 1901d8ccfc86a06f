"""A program gives its externs no gradients, and says so before an optimizer skips them."""

import pytest
import torch
from torch import nn

import lastuse

TEXT = "extern @layer(Tensor) -> Tensor  def @main(%x: Tensor) { aten.tanh(@layer(%x)) }"


@pytest.mark.parametrize("meant_to_train", [True, False])
def test_a_step_over_an_extern_raises_unless_gradients_were_off(meant_to_train):
    layer, head = nn.Linear(4, 4), nn.Linear(4, 1)
    program = lastuse.compile(lastuse.parse(TEXT, externs={"layer": layer}))
    optimizer, before = torch.optim.SGD([*layer.parameters(), *head.parameters()]), head.bias.item()
    with torch.set_grad_enabled(meant_to_train):
        hidden = program(torch.ones(4))
    head(hidden).sum().backward()
    if meant_to_train:
        with pytest.raises(lastuse.UsageError, match=r"externs\.0\.weight"):
            optimizer.step()
    else:
        optimizer.step()
    assert (head.bias.item() == before) == meant_to_train


def test_training_is_refused():
    with pytest.raises(lastuse.UsageError, match="without autograd"):
        lastuse.compile(lastuse.parse(TEXT, externs={"layer": nn.Linear(4, 4)}), train=True)
