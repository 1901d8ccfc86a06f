"""The operators for recurrent layers, and the memory that eager keeps from their forward to their backward.

oneDNN has kernels for an LSTM, which a plan replaces by its own. Any other layer goes forward as ATen has it.
"""

from __future__ import annotations

from collections.abc import Iterator

from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.sizes import Sizes

ONEDNN_LAYER = "aten.mkldnn_rnn_layer.default"
ONEDNN_LAYER_BACKWARD = "aten.mkldnn_rnn_layer_backward.default"
LSTM_LAYER, LSTM_LAYER_BACKWARD = "lastuse.lstm_layer", "lastuse.lstm_layer_backward"
RECURRENT_BACKWARD = "lastuse.recurrent_backward"
# The tensors as large as the state that autograd saves of each step of a cell.
_SAVED_STATES = {"gru": 7, "lstm": 7, "rnn_relu": 1, "rnn_tanh": 1}
_FORWARDS = {ONEDNN_LAYER, *(f"aten.{cell}.input" for cell in _SAVED_STATES)}


def saved_bytes(layer: Op, sizes: Sizes) -> int:
    """Return the bytes that eager saves for a layer's backward.

    `layer` is oneDNN's forward, or the backward call of any layer.
    """
    steps, batch, width = layer.operands[0].tensor.sizes_at(sizes)
    if layer.name == RECURRENT_BACKWARD:
        cell, state = layer.args[3], layer.args[0][2 if layer.args[3] == "lstm" else 1].tensor
        return _SAVED_STATES[cell] * steps * int(state.bytes_at(sizes))
    # oneDNN's workspace has each step's gates and states, and room for their gradients. Its type is empty.
    hidden = layer.operands[2].tensor.sizes_at(sizes)[1]
    return (steps + 1) * batch * (37 * hidden + 24 * max(width, hidden))


def forward_and_backward(block: Block) -> Iterator[tuple[int, int]]:
    """Yield the positions of each layer's forward and backward calls, paired by their operands."""
    forwards: dict[tuple[Var, ...], int] = {}
    for position, op in enumerate(block.ops):
        if op.name in _FORWARDS:
            forwards[op.operands[:3]] = position
        elif op.name in (ONEDNN_LAYER_BACKWARD, RECURRENT_BACKWARD) and op.operands[:3] in forwards:
            yield forwards[op.operands[:3]], position
