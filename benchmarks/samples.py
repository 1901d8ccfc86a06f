"""Torch's own sample calls of its operators and modules, as functions of tensors. Needs `expecttest`."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

_SLOW_SECONDS = 0.1
_WIDER, _MOST_GROWTH = 4, 16


@dataclass(frozen=True)
class Sample:
    """One call: `function(*tensors)`. A module's weights are its own."""

    function: torch.nn.Module
    tensors: tuple[torch.Tensor, ...]
    label: str

    def __str__(self) -> str:
        return f"{self.label} on {[tuple(tensor.shape) for tensor in self.tensors]}"

    def copy(self) -> Sample:
        return replace(self, function=copy.deepcopy(self.function), tensors=copy.deepcopy(self.tensors))

    def run(self) -> Any:
        torch.manual_seed(0)
        return self.function(*self.tensors)


class _Bound(torch.nn.Module):
    """A function or a module with all its arguments but the tensors."""

    def __init__(self, target: Callable[..., Any], arguments: tuple[Any, Any]) -> None:
        super().__init__()
        leaves, spec = tree_flatten(arguments)
        others = [... if torch.is_tensor(leaf) else (leaf,) for leaf in leaves]
        self.target = target
        self.fill = lambda supply: tree_unflatten(
            [next(supply) if item is ... else item[0] for item in others], spec
        )

    def forward(self, *tensors: torch.Tensor) -> Any:
        args, kwargs = self.fill(iter(tensors))
        return self.target(*args, **kwargs)


def _sample(target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], label: str) -> Sample:
    leaves = tree_leaves((args, kwargs))
    options = [leaf for leaf in leaves if not torch.is_tensor(leaf)]
    tensors = tuple(leaf.detach() for leaf in leaves if torch.is_tensor(leaf))
    return Sample(_Bound(target, (args, kwargs)), tensors, f"{label}{options}")


def _unseeded(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


# Torch's entries for random operators save, seed and restore the generator around each call.
common_methods_invocations.wrapper_set_seed = _unseeded


def _of_operator(info: Any, wanted: torch.dtype) -> Iterator[Sample]:
    supported = info.supported_dtypes("cpu")
    dtype = next((item for item in (wanted, torch.int64, torch.complex64) if item in supported), None)
    for item in info.sample_inputs_func(info, "cpu", dtype, False) if dtype else ():
        yield _sample(
            lambda *args, **kwargs: info.op(*args, **kwargs), (item.input, *item.args), item.kwargs, ""
        )


def _of_module(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    for training in (False, True):
        options = {"device": "cpu", "dtype": dtype, "requires_grad": False, "training": training}
        for item in info.module_inputs_func(info, **options):
            if item.forward_input is not None:
                made = info.module_cls(*item.constructor_input.args, **item.constructor_input.kwargs)
                given = item.forward_input
                yield _sample(
                    made.to(dtype).train(training), given.args, given.kwargs, f"{item.desc} {training=}"
                )


@cache
def sources() -> dict[str, Callable[[torch.dtype], Iterator[Sample]]]:
    """For each operator and module, what makes samples of a dtype. `empty` and its kin are left out."""
    operators = {
        info.full_name: partial(_of_operator, info)
        for info in common_methods_invocations.op_db
        if "empty" not in info.name
    }
    return operators | {info.name: partial(_of_module, info) for info in module_db}


def spread(samples: Iterator[Sample], count: int | None) -> list[Sample]:
    """`count` of the samples, evenly spaced; all of them for None."""
    found = list(samples)
    step = -(-len(found) // count) if count and found else 1
    return list(islice(reversed(found), 0, None, step))


def can_grow(sample: Sample) -> bool:
    plain = all(item.layout == torch.strided and item.numel() for item in sample.tensors)
    return plain and any(item.dim() for item in sample.tensors)


def enlarged(sample: Sample, least_bytes: int) -> Iterator[Sample]:
    """The sample grown until it touches `least_bytes`, in each way that its operator accepts."""
    places = [(at, dim) for at, tensor in enumerate(sample.tensors) for dim in range(tensor.dim())]
    ways: dict[tuple[tuple[int, int], ...], None] = {}
    for at, dim in places:
        size = sample.tensors[at].size(dim)
        alike = [(other, there) for other, there in places if sample.tensors[other].size(there) == size]
        ways[tuple(place for place in alike if place[1] == dim)] = ways[tuple(alike)] = None
    # Some kernels change their method once rows are wide.
    starts = [sample]
    if all(item.nbytes * _WIDER ** item.dim() <= _MOST_GROWTH * least_bytes for item in sample.tensors):
        wide = tuple(_repeated(item, [_WIDER] * item.dim()) for item in sample.tensors)
        starts.insert(0, replace(sample, tensors=wide))
    for way in ways:
        if found := next(filter(None, (_grown(start, way, least_bytes) for start in starts)), None):
            yield found


def _grown(sample: Sample, places: tuple[tuple[int, int], ...], least_bytes: int) -> Sample | None:
    factor, dims = 3, max(sum(at == other for other, _ in places) for at, _ in places)
    while factor < least_bytes:
        try:  # a sample of many dimensions can outgrow the memory at once
            tensors = [
                _repeated(tensor, [factor if (at, dim) in places else 1 for dim in range(tensor.dim())])
                for at, tensor in enumerate(sample.tensors)
            ]
            larger, start = replace(sample, tensors=tuple(tensors)), time.process_time()
            with torch.no_grad():
                results = tree_leaves(larger.copy().run())
        except Exception:
            return None
        touched = max(item.numel() * item.itemsize for item in (*tensors, *results) if torch.is_tensor(item))
        seconds = time.process_time() - start
        if touched >= least_bytes:
            return larger if seconds < 5 * _SLOW_SECONDS else None
        if not touched or seconds > _SLOW_SECONDS:
            return None
        factor = int(factor * min(_MOST_GROWTH, 1.1 * least_bytes / touched) ** (1 / dims)) + 1
    return None


def _repeated(tensor: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """Noise keeps floating-point values distinct, and matrices regular."""
    larger = tensor.repeat(counts)
    return larger.mul_(1 - torch.rand_like(larger) / 100) if larger.is_floating_point() else larger
