"""Hold the audit and the leak finder to their targets: python benchmarks/diagnose.py PART [WORKLOAD...]

audit   what the audit finds, and the memory that dropping those tensors really gives back
leaks   a correct training loop has no finding
time    each tool costs at most 1.5 times the plain step

A workload may end in `:frozen`, which freezes its convolutions. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from workloads import WORKLOADS

import lastuse

MIB = 2**20
DEFAULTS = {
    "audit": ["gpt2-train", "gpt2-dropout", "smol-lora", "resnet50-train", "resnet50-train:frozen"],
    "leaks": ["gpt2-train", "resnet50-train"],
    "time": ["gpt2-train"],
}


def load(name):
    workload = WORKLOADS[name.removesuffix(":frozen")]()
    for module in workload.model.modules():
        if name.endswith(":frozen") and isinstance(module, torch.nn.Conv2d):
            module.requires_grad_(False)
    return workload


def loss_of(workload):
    torch.manual_seed(0)
    workload.model.zero_grad()
    result = workload.model(*workload.args, **workload.kwargs)
    return getattr(result, "loss", result)


def gradients(workload):
    return [weight.grad for weight in workload.model.parameters() if weight.grad is not None]


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def nodes_behind(loss):
    nodes, seen = [loss.grad_fn], {None, loss.grad_fn}
    for node in nodes:
        following = {each for each, _ in node.next_functions} - seen
        seen |= following
        nodes += following
    return nodes


def drop(nodes, finding):
    """Make the nodes forget the tensor's data; backward gets NaN in its place."""
    kind, _, name = finding.name.partition(".")
    for node in nodes:
        slot = getattr(node, f"_raw_saved_{name}") if type(node).__name__ == kind else None
        if slot is not None and slot.unpack_hook is None:
            slot.register_hooks(
                lambda tensor: torch.empty_like(tensor, device="meta"),
                lambda shape: torch.full_like(shape, torch.nan, device="cpu"),
            )


def audit(workload, rounds):
    with lastuse.audit() as report:
        loss_of(workload).backward()
    expected, loss = gradients(workload), loss_of(workload)
    nodes, met = nodes_behind(loss), True
    for finding in report.findings:
        before = resident_bytes()
        drop(nodes, finding)
        saved = before - resident_bytes()
        met &= abs(saved - finding.bytes) <= MIB + finding.bytes / 50
        print(
            f"  {finding.kind} {finding.name} x{finding.count}: "
            f"reported {finding.bytes / MIB:.1f} MiB, measured {saved / MIB:.1f} MiB"
        )
    loss.backward()
    same = all(map(torch.equal, gradients(workload), expected))
    print(f"  {len(report.findings)} findings; gradients identical without them and the audit: {same}")
    return met and same


def leaks(workload, rounds):
    optimizer = torch.optim.AdamW(workload.model.parameters(), lr=1e-5)
    with lastuse.leaks() as report:
        for _ in range(rounds):
            loss = loss_of(workload)
            loss.backward()
            optimizer.step()
            report.step()
    print(f"  {rounds} steps: {report}")
    return not report.findings


def timed(workload, rounds):
    tools = {"plain": nullcontext, "audit": lastuse.audit, "leaks": lastuse.leaks}
    seconds = {name: [] for name in tools}
    loss_of(workload).backward()
    for _ in range(rounds):
        for name, tool in tools.items():
            start = time.perf_counter()
            with tool():
                loss_of(workload).backward()
            seconds[name].append(time.perf_counter() - start)
    print(f"  plain: {statistics.median(seconds['plain']):.1f} s")
    met = True
    for name in ("audit", "leaks"):
        ratios = [own / plain for own, plain in zip(seconds[name], seconds["plain"], strict=True)]
        print(f"  {name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
        met &= statistics.median(ratios) <= 1.5
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=DEFAULTS)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    part, met = {"audit": audit, "leaks": leaks, "time": timed}[options.part], True
    for name in options.workloads or DEFAULTS[options.part]:
        print(name, flush=True)
        met &= part(load(name), options.rounds)
    print("met" if met else "MISSED")
    sys.exit(not met)


if __name__ == "__main__":
    main()
