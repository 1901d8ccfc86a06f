"""The library of native kernels in `cpp/`, built for the widest vectors that torch uses on this CPU."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lastuse.devices.cpu.extensions import Extension, load_against_torch
from lastuse.support.build import BuildError

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
VECTOR_FLAGS = {"AVX2": _AVX2, "AVX512": (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw")}
_FLAGS = ("-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden")

_PRODUCT = "Tensor input, Tensor weight, Tensor? bias, Tensor? addend, str activation"
_OVERWRITING = {
    "fused": "Tensor[] operands, int[] shape, int[] order, str formula",
    "product": _PRODUCT,
    "convolve": f"{_PRODUCT}, int[] kernel, int[] stride, int[] padding, int[] dilation",
}
_ATTENTION = "Tensor query, Tensor key, Tensor value, Tensor? mask, int? offset, float? scale, int[] order"
_SCHEMAS = (
    *(f"{name}({arguments}) -> Tensor" for name, arguments in _OVERWRITING.items()),
    *(f"{name}_(Tensor(a!) into, {arguments}) -> Tensor(a!)" for name, arguments in _OVERWRITING.items()),
    f"attend({_ATTENTION}) -> Tensor",
    "product_from_file_(Tensor(a!) made, Tensor input, Tensor? bias, int file, int start, str dtype) -> bool",
    "decode_(Tensor(a!) made, Tensor blocks, str encoding) -> ()",
    "encoded_product_(Tensor(a!) made, Tensor x, Tensor blocks, str encoding, int at, Tensor? order) -> ()",
)


class Kernels(NamedTuple):
    """One build of the kernels. Its operators last as long as its `definitions`."""

    operators: Any
    panel_width: int
    definitions: torch.library.Library


@Extension
def kernel_library() -> Kernels:
    """Loading it registers `torch.ops.lastuse_native`. Other CPUs than x86 get the portable form."""
    return load_kernels("lastuse_native", VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ()))


def build_kernels(vector_flags: Sequence[str]) -> ctypes.CDLL:
    source = Path(__file__).parent / "cpp" / "kernels.cpp"
    return load_against_torch(source, [*vector_flags, *_FLAGS], compiler_bytes=300 << 20)


def load_kernels(namespace: str, vector_flags: Sequence[str]) -> Kernels:
    library = build_kernels(vector_flags)
    definitions = torch.library.Library(namespace, "DEF")
    for schema in _SCHEMAS:
        definitions.impl(definitions.define(schema), torch.library.fallthrough_kernel, "Autograd")
    if library.lastuse_implement(namespace.encode()):
        raise BuildError("torch did not accept the native kernels")
    return Kernels(getattr(torch.ops, namespace), library.lastuse_panel_width(), definitions)
