"""Make an LSTM's backward recompute its layer's workspace, so that forward need not save it.

oneDNN's workspace takes fifteen times the layer's output or more, and its layout is private, so it can be
neither cut nor stood in for. As scratch inside one call it needs neither, and both directions tile by batch.

For example,

    def @main(%x: Tensor[(9, 2, 4), float32], %w: Tensor[(16, 4), float32], %b: Tensor[(16,), float32],
        %h: Tensor[(2, 4), float32]) {
      let (%y: Tensor[(9, 2, 4), float32], %hy: Tensor[(2, 4), float32], %cy: Tensor[(2, 4), float32],
          %workspace: Tensor[(0,), uint8]) =
              aten.mkldnn_rnn_layer.default(%x, %w, %w, %b, %b, %h, %h, false, [], 2, 4, 1, true, false,
                  false, true);
      let (%dx: Tensor[(9, 2, 4), float32],) =
          aten.mkldnn_rnn_layer_backward.default(%x, %w, %w, %b, %b, %h, %h, %y, %hy, %cy, %y, none, none,
              false, 2, 4, 1, true, true, false, [], false, %workspace);
      %dx
    }

becomes

      let (%y: ..., %hy: ..., %cy: ...) = lastuse.lstm_layer(%x, [%w, %w, %b, %b], %h, %h, false, true);
      let (%dx: ...,) =
          lastuse.lstm_layer_backward(%x, [%w, %w, %b, %b], %h, %h, false, true, [%y, none, none]);
      %dx
"""

from __future__ import annotations

from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.recurrent import LSTM_LAYER, LSTM_LAYER_BACKWARD, ONEDNN_LAYER, ONEDNN_LAYER_BACKWARD


def drop_workspaces(block: Block) -> Block:
    """Replace oneDNN's LSTM forward and backward by calls that pass no workspace between them."""
    workspaces = {op.args[-1] for op in block.ops if op.name == ONEDNN_LAYER_BACKWARD}
    return block.with_ops(_without_workspace(op, workspaces) for op in block.ops) if workspaces else block


def _without_workspace(op: Op, workspaces: set[Var]) -> Op:
    if op.name == ONEDNN_LAYER and op.results[3] in workspaces:
        reverse, has_biases = op.args[7], op.args[12]
        args = (op.args[0], op.args[1:5], *op.args[5:7], reverse, has_biases)
        return Op(LSTM_LAYER, args, {}, op.results[:3], op.source, unpack=True)
    if op.name == ONEDNN_LAYER_BACKWARD:
        gradients, reverse, has_biases = op.args[10:13], op.args[13], op.args[17]
        args = (op.args[0], op.args[1:5], *op.args[5:7], reverse, has_biases, gradients)
        return Op(LSTM_LAYER_BACKWARD, args, {}, op.results, op.source, unpack=True)
    return op
