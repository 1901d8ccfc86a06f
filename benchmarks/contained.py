"""For a container of 512 MiB: a model of 768 MiB answers, and one of 96 MiB trains with a moving average.

    python benchmarks/contained.py write FOLDER    # outside: the checkpoint, and eager's results
    python benchmarks/contained.py 512MiB FOLDER   # inside, with an empty cache; or with auto

It fails unless its results are eager's. The container's own counters say whether anything was killed.
"""

import copy
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

VALUES = (1.0, -1.0)


def network(layers, width):
    torch.manual_seed(0)
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())))


def answers(model):
    with torch.no_grad():
        return torch.stack([model(torch.full((2, 2048), value)) for value in VALUES])


def losses(model):
    average, optimizer, found = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), eps=1e-4), []
    for _ in range(3):
        found.append(model(torch.ones(4, 1024)).square().sum())
        found[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight, 0.5)
    return torch.stack([*found, average[0].weight.abs().sum()]).detach()


def write(folder):
    folder.mkdir(exist_ok=True)
    save_file((large := network(48, 2048)).state_dict(), folder / "model.safetensors")
    save_file({"answers": answers(large), "losses": losses(network(24, 1024))}, folder / "eager.safetensors")


def disk_bytes():
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


def run(memory, folder):
    import lastuse
    from lastuse.support.available import status_bytes

    expected, began = load_file(folder / "eager.safetensors"), time.monotonic()
    with torch.device("meta"):
        large = network(48, 2048).eval()
    fast = lastuse.apply(lastuse.map_weights(large, folder / "model.safetensors"), memory=memory)
    torch.testing.assert_close(answers(large), expected["answers"], rtol=1e-3, atol=1e-5)
    print(
        f"answered in {time.monotonic() - began:.0f} s, under {fast.plan.process.limit_bytes >> 20} MiB",
        flush=True,
    )
    before = disk_bytes()
    answers(large)
    each = (disk_bytes() - before) // len(VALUES)
    print(f"a call reads {each >> 20} MiB, of {fast.plan.fetched_bytes >> 20} planned")
    lastuse.apply(small := network(24, 1024), train=True, memory=memory)
    torch.testing.assert_close(losses(small), expected["losses"], rtol=1e-3, atol=1e-5)
    print(f"trained by {time.monotonic() - began:.0f} s, with a peak of {status_bytes('VmHWM') >> 20} MiB")


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write(Path(sys.argv[2]))
    else:
        run(sys.argv[1], Path(sys.argv[2]))
