"""Other ways to run a model on a CPU, each at its best settings, and Static Runtime's own benchmark model."""

import tempfile
from pathlib import Path

import torch
from torch import nn

EXPORTS = Path(tempfile.gettempdir(), "lastuse-onnx")


class DeepAndWide(nn.Module):
    def __init__(self, features=50):
        super().__init__()
        self.mu, self.sigma = nn.Parameter(torch.randn(1, features)), nn.Parameter(torch.randn(1, features))
        self.weight, self.bias = nn.Parameter(torch.randn(1, features + 1) / 10), nn.Parameter(torch.randn(1))

    def forward(self, ad, user, wide):
        clamped = torch.clamp((wide + self.mu) * self.sigma, 0.0, 10.0)
        dot = torch.flatten(torch.bmm(ad, user.transpose(1, 2)), 1)
        return torch.sigmoid(torch.addmm(self.bias, torch.cat([dot, clamped], 1), self.weight.t()))


def deep_and_wide(batch):
    torch.manual_seed(0)
    return DeepAndWide().eval(), (
        torch.randn(batch, 1, 32),
        torch.randn(batch, 1, 32),
        torch.randn(batch, 50),
    )


def inductor(model, args, name):
    compiled = torch.compile(model, dynamic=False)
    with torch._inductor.config.patch(freezing=True):
        compiled(*args)
    return lambda: compiled(*args)


def static_runtime(model, args, name):
    module = torch._C._jit_to_static_module(torch.jit.script(model)._c)
    return lambda: module(*args)


def onnx_runtime(model, args, name, lean=False):
    """It is given arrays, so no conversion is timed. `lean` turns off its arena, which saves memory."""
    import onnxruntime

    path = EXPORTS / f"{name}.onnx"
    if not path.exists():
        EXPORTS.mkdir(exist_ok=True)
        torch.onnx.export(model, args, path, dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = not lean
    # Its threads spin during a call, but must not take the cores from the side that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {item.name: arg.numpy() for item, arg in zip(session.get_inputs(), args, strict=True)}
    return lambda: session.run(None, feed)[0]


def eager(model, args, name):
    return lambda: model(*args)
