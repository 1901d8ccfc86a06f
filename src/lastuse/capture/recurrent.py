"""Record a recurrent layer as one call each way in training, where the CPU would unroll it or cuDNN runs it.

Unrolled, each step of each layer is some forty operations, and the product over all steps at once hides the
batch in its rows. Whole, the layer tiles by batch, and its backward runs its forward again. On its way to
cuDNN torch looks at the weights' memory, which a capture does not have.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lastuse.capture.recorder import Recorder
from lastuse.devices.settings import is_autocasting
from lastuse.errors import CaptureError
from lastuse.internals import DisableTorchFunction, below_autograd, is_transforming
from lastuse.ir.nodes import Op, Var
from lastuse.ir.recurrent import RECURRENT_BACKWARD
from lastuse.ops.recurrent import Layer

CELLS = (torch.gru, torch.lstm, torch.rnn_relu, torch.rnn_tanh)


def record_layers(recorder: Recorder, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Record a call of `torch.lstm`, `torch.gru` or a plain RNN.

    Packed sequences have their batch sizes as the second argument, and are left as they are.
    """
    if kwargs or not isinstance(args[3], bool) or is_autocasting() or is_transforming():
        return function(*args, **kwargs)
    data, hx, weights, has_biases, count, dropout, train, bidirectional, batch_first = args
    states = list(hx) if function is torch.lstm else [hx]
    trains = torch.is_grad_enabled() and any(item.requires_grad for item in (data, *states, *weights))
    on_cudnn = data.device.type == "cuda" and torch.backends.cudnn.enabled
    if on_cudnn and not trains:
        with below_autograd():
            return function(*args)
    if not (trains and (on_cudnn or _is_unrolled(function, data, states))):
        return function(*args)
    layer, dropout = Layer(function.__name__, has_biases, bidirectional), dropout if train else 0.0
    data = data.transpose(0, 1) if batch_first else data
    if not on_cudnn:
        data, *ends = _layer_by_layer(recorder, layer, data, states, weights, dropout)
    elif dropout and count > 1:
        raise CaptureError("cuDNN's dropout between recurrent layers cannot be drawn again for backward")
    else:  # it finds the weights in place only for the whole stack
        data, *ends = _Whole.apply(recorder, layer, data, *states, *weights)
    return data.transpose(0, 1) if batch_first else data, *ends


def _layer_by_layer(
    recorder: Recorder,
    layer: Layer,
    data: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    dropout: float,
) -> tuple[Tensor, ...]:
    directions, last = 1 + layer.bidirectional, []
    count = int(states[0].size(0)) // directions
    each = len(weights) // count
    for at in range(count):
        if at and dropout:
            data = torch.dropout(data, dropout, True)
        own = [state.narrow(0, at * directions, directions) for state in states]
        data, *ends = _Whole.apply(recorder, layer, data, *own, *weights[at * each : (at + 1) * each])
        last.append(ends)
    return data, *map(torch.cat, zip(*last, strict=True))


def _is_unrolled(function: Callable[..., Any], data: Tensor, states: Sequence[Tensor]) -> bool:
    """Whether it is on the CPU, and oneDNN has no kernel for it."""
    has_kernel = (
        data.dtype == torch.float32 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    )
    is_fused = function is torch.lstm and has_kernel and states[0].size(2) == states[1].size(2)
    return data.device.type == "cpu" and not is_fused


class _Whole(torch.autograd.Function):
    """One `Layer`. Its tensors are the input, the states and the weights."""

    @staticmethod
    def forward(context: Any, recorder: Recorder, layer: Layer, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.recorder, context.layer = recorder, layer
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        with below_autograd():
            return layer.run(tensors)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        recorder, layer, tensors = context.recorder, context.layer, context.saved_tensors
        wanted = [at for at, is_needed in enumerate(context.needs_input_grad[2:]) if is_needed]
        if torch.is_grad_enabled():  # the gradients are to be differentiated in turn
            with DisableTorchFunction():
                found = layer.differentiate([item.view_as(item) for item in tensors], wanted, gradients, True)
        else:
            with recorder.recording():
                tensors, given = recorder.swapped([tensors, gradients], [])
                forms = [recorder.dense_form(tensors[at]) for at in wanted]
                results = tuple(Var("gradient", form.type) for form in forms)
                args = recorder.argument((tensors, given, wanted, *layer))
                recorder.ops.append(Op(RECURRENT_BACKWARD, args, {}, results, recorder.source, unpack=True))
                found = list(map(recorder.stand_in, forms, results))
        by_position = dict(zip(wanted, found, strict=True))
        return None, None, *map(by_position.get, range(len(tensors)))
