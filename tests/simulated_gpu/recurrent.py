"""cuDNN's recurrent layers. `device.cpp` has the way from torch's operators to these kernels."""

import warnings

import torch

from simulated_gpu.kernels import _kernel, _require, _twin, _uploaded

_CELLS = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)  # by cuDNN's numbers
_RESERVED_STATES = 5  # for each step, tensors as large as the state
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_own_generator = torch.Generator("cpu")  # cuDNN's dropout draws from no generator of torch's


def flatten_parameters(layer):
    """Put a layer's weights one after another into one storage."""
    weights = layer._flat_weights
    if all(isinstance(item, torch.Tensor) and item.is_cuda and item.data_ptr() for item in weights):
        with torch.no_grad():
            flat = torch.cat([item.flatten() for item in weights])
            for weight, part in zip(weights, flat.split([item.numel() for item in weights]), strict=True):
                weight.set_(part.view_as(weight))


def _run(mode, tensors, each, layers, batch_first, dropout, bidirectional, seed):
    """On the host. The tensors are the input, the two states, of which one may be None, and the weights."""
    input, hx, cx, *weights = tensors
    options = each >= 4, layers, dropout, True, bidirectional, batch_first
    with torch.random.fork_rng([]), torch.backends.mkldnn.flags(False, allow_tf32=None):
        torch.default_generator.manual_seed(seed)
        return _CELLS[mode](input, hx if cx is None else (hx, cx), weights, *options)


@_kernel
def _cudnn_rnn(
    input, weights, each, flat, hx, cx, mode, hidden, projected, layers, batch_first, dropout, train, both, *_
):
    _require(hx.is_contiguous() and (cx is None or cx.is_contiguous()), "the states must be contiguous")
    if flat is None:
        warnings.warn("RNN module weights are not part of single contiguous chunk of memory", stacklevel=1)
        flat = torch.cat([item.flatten() for item in weights])
    seed = torch.randint(1 << 62, (1,), generator=_own_generator, device="cpu")
    tensors = map(_twin, (input, hx, cx, *weights))
    output, *states = _run(mode, tensors, each, layers, batch_first, dropout * train, both, int(seed))
    reserve = input.new_empty(
        train * _RESERVED_STATES * input.size(int(batch_first)) * hx.nbytes, dtype=torch.uint8
    )
    if train:
        reserve[:8].copy_(seed.view(torch.uint8), non_blocking=True)
    hy, cy = _uploaded(states[0]), input.new_empty(0) if cx is None else _uploaded(states[1])
    return _uploaded(output, order=(1, 0, 2) if batch_first else None), hy, cy, reserve, flat.detach()


@_kernel
def _cudnn_rnn_backward(input, weights, each, flat, hx, cx, output, *rest):
    *gradients, mode, _, _, layers, batch_first, dropout, train, both, _, _, reserve, _ = rest
    _require(train, "backward needs a forward in training mode")
    seed = int(_twin(reserve)[:8].view(torch.int64))
    tensors, gradients = ([_twin(item) for item in items] for items in ((input, hx, cx, *weights), gradients))
    with torch._C._SetExcludeDispatchKeyGuard(_AUTOGRAD, False), torch.enable_grad():
        leaves = [item.requires_grad_() for item in tensors if item is not None]
        results = _run(mode, tensors, each, layers, batch_first, dropout, both, seed)
        pairs = zip(results, gradients, strict=False)
        total = sum((result * given).sum() for result, given in pairs if given is not None)
        found = torch.autograd.grad(total, leaves, materialize_grads=True)
    found = list(map(_uploaded, found))
    return *found[:2], None if cx is None else found[2], found[-len(weights) :]
