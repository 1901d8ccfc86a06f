"""Time several ways to do one thing, in turns, so that a busy machine slows all alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import torch

from lastuse.devices.table import gpus

_SHORTEST_SECONDS = 0.02  # a quicker call is repeated to fill this


@dataclass(frozen=True)
class Timing:
    """The time of one side.

    `ratio` is the median over the rounds of the time over the first side's; `spread` its extremes.
    """

    seconds: float
    ratio: float
    spread: tuple[float, float]


def interleaved(
    sides: Mapping[str, Callable[[], Any]], rounds: int, on_round: Callable[[], Any] = lambda: None
) -> dict[str, Timing]:
    """Time the sides in turns. Each side is warmed up by one call, and by a second if it is quick."""
    repeats = {}
    for name, call in sides.items():
        first = seconds(call)
        repeats[name] = max(1, int(_SHORTEST_SECONDS / (seconds(call) if first < 1 else first)))
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, call in sides.items():
            samples[name].append(seconds(call, repeats[name]))
        on_round()
    baseline = next(iter(samples.values()))
    timings = {}
    for name, times in samples.items():
        ratios = [own / other for own, other in zip(times, baseline, strict=True)]
        timings[name] = Timing(median(times), median(ratios), (min(ratios), max(ratios)))
    return timings


def seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    """Measure the mean time of `repeats` calls."""
    start = perf_counter()
    for _ in range(repeats):
        call()
    for device in filter(torch.cuda.memory_reserved, gpus()):  # a wait on any other would set it up
        torch.cuda.synchronize(device)
    return (perf_counter() - start) / repeats
