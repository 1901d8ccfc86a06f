"""The kernels for recurrent layers. Each backward runs its forward again, so nothing is kept between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastuse.ir.recurrent import LSTM_LAYER, LSTM_LAYER_BACKWARD, RECURRENT_BACKWARD

_aten = torch.ops.aten
_LSTM = 2  # oneDNN's number for the kind of cell


def _forward(
    input: Tensor, weights: Sequence[Tensor], hx: Tensor, cx: Tensor, reverse: bool, has_biases: bool
) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    """Run oneDNN's layer with gradients on, which gives a workspace. Returns its operands and its results."""
    operands = [item.detach().contiguous() for item in (input, *weights, hx, cx)]
    with torch.enable_grad():
        return operands, _aten.mkldnn_rnn_layer.default(
            *operands, reverse, [], _LSTM, hx.size(1), 1, has_biases, False, False, True
        )


def lstm_layer(
    input: Tensor, weights: Sequence[Tensor], hx: Tensor, cx: Tensor, reverse: bool, has_biases: bool
) -> tuple[Tensor, ...]:
    """Run one direction of one LSTM layer in oneDNN, and drop its workspace."""
    return _forward(input, weights, hx, cx, reverse, has_biases)[1][:3]


def lstm_layer_backward(
    input: Tensor,
    weights: Sequence[Tensor],
    hx: Tensor,
    cx: Tensor,
    reverse: bool,
    has_biases: bool,
    gradients: Sequence[Tensor | None],
) -> tuple[Tensor, ...]:
    """Return the gradients of an LSTM layer's operands, given the `gradients` of its results."""
    operands, (*results, workspace) = _forward(input, weights, hx, cx, reverse, has_biases)
    options = (reverse, _LSTM, hx.size(1), 1, has_biases, True, False, (), False)
    return tuple(
        _aten.mkldnn_rnn_layer_backward.default(*operands, *results, *gradients, *options, workspace)
    )


class Layer(NamedTuple):
    """A layer of any cell, with time as its first dimension. Its tensors are input, states and weights.

    For cuDNN it is a whole stack of layers, as many as the states are for.
    """

    cell: str
    has_biases: bool
    bidirectional: bool

    @property
    def states(self) -> int:
        """The number of state tensors."""
        return 2 if self.cell == "lstm" else 1

    def run(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Run the layer forward, on its input, states and weights."""
        hx, weights = tensors[1:3] if self.cell == "lstm" else tensors[1], tensors[1 + self.states :]
        count, has_backward = tensors[1].size(0) // (1 + self.bidirectional), torch.is_grad_enabled()
        options = (self.has_biases, int(count), 0.0, has_backward, self.bidirectional, False)
        return tuple(getattr(_aten, self.cell).input(tensors[0], hx, weights, *options))

    def differentiate(
        self,
        tensors: Sequence[Tensor],
        wanted: Sequence[int],
        gradients: Sequence[Tensor | None],
        again: bool,
    ) -> Sequence[Tensor]:
        """Return the gradients of the tensors at `wanted`, given the results'. With `again` they have a
        graph.
        """
        with torch.enable_grad():
            results = self.run(tensors)
        pairs = [(one, other) for one, other in zip(results, gradients, strict=True) if other is not None]
        outputs, given = zip(*pairs, strict=True)
        inputs = [tensors[at] for at in wanted]
        return torch.autograd.grad(outputs, inputs, given, create_graph=again, materialize_grads=True)


def recurrent_backward(
    tensors: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    wanted: Sequence[int],
    cell: str,
    has_biases: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Return the gradients of the `wanted` tensors, by running the layer again under autograd.

    Each is copied, since autograd may give one tensor for two. States are packed, since cuDNN takes no gaps.
    """
    layer = Layer(cell, has_biases, bidirectional)
    packed = (item.contiguous() if 1 <= at <= layer.states else item for at, item in enumerate(tensors))
    leaves = [item.detach().requires_grad_(at in wanted) for at, item in enumerate(packed)]
    found = layer.differentiate(leaves, wanted, gradients, again=False)
    return tuple(torch.empty_like(leaves[at]).copy_(item) for at, item in zip(wanted, found, strict=True))


KERNELS: dict[str, Callable[..., Any]] = {
    LSTM_LAYER: lstm_layer,
    LSTM_LAYER_BACKWARD: lstm_layer_backward,
    RECURRENT_BACKWARD: recurrent_backward,
}
