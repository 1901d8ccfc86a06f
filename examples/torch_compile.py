"""Plan a model whose path depends on its data, by way of torch.compile."""

import argparse

import torch
from torch import nn

from lastuse.integrations.backend import plans  # only for the report: the backend needs no import


class EarlyExit(nn.Module):
    """Stops at the first layer that is sure enough."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Linear(width, 16 * width), nn.GELU(), nn.Linear(16 * width, width))
            for _ in range(2)
        )

    def forward(self, x):
        x = self.first(x)
        if x.softmax(-1).amax(-1).min() > 0.9:
            return x
        return self.second(x)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tiny", action="store_true", help="a narrower model")
width = 16 if parser.parse_args().tiny else 128

model, x = EarlyExit(width).eval(), torch.randn(8192, width)
fast = torch.compile(model, backend="lastuse", options={"budget": 3 * x.nbytes})

with torch.no_grad():
    print(f"Largest difference from eager: {(fast(x) - model(x)).abs().max():.1e}")
for number, plan in enumerate(plans(), 1):
    print(f"Stretch {number}: {plan.peak_bytes / 2**20:.1f} MiB; eager, about {plan.eager_bytes / 2**20:.1f}")
