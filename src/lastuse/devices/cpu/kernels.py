"""The library of native kernels in `cpp/`, built for the widest vectors that torch uses on this CPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lastuse.devices.cpu.extensions import Extension
from lastuse.devices.cpu.linking import Interface, against_torch
from lastuse.support.build import BuildError, CppSource

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw")
VECTOR_FLAGS = {"AVX2": _AVX2, "AVX512": _AVX512, "AVX512_BF16": (*_AVX512, "-mavx512bf16")}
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
    f"attend_totalling(Tensor(a!)? totals, {_ATTENTION}) -> Tensor",
    "max_pool(Tensor input, int[] kernel, int[] stride, int[] padding, int[] dilation) -> Tensor",
    "add_to_total_(Tensor(a!) total, Tensor input, Tensor weight) -> ()",
    "decode_(Tensor(a!) made, Tensor blocks, str encoding) -> ()",
    "stored_product_(Tensor(a!) made, Tensor input, Tensor? bias, int[] part, str encoding, Tensor? blocks, "
    "int file, int start) -> bool",
    "pinned_product(Tensor input, Tensor? bias, int[] parts) -> Tensor?",
    "set_pin(Tensor bytes, int record, str encoding) -> ()",
)


class Kernels(NamedTuple):
    """One build of the kernels. Its operators last as long as its `definitions`."""

    operators: Any
    panel_width: int
    has_pairs: bool  # it multiplies bfloat16 as it is: see `cpp/vectors.h`
    definitions: torch.library.Library


@Extension
def kernel_library() -> Kernels:
    """Load this CPU's kernels as `torch.ops.lastuse_native`. Other CPUs than x86 get the portable form."""
    return load_kernels("lastuse_native", VECTOR_FLAGS.get(vector_form(), ()))


def vector_form() -> str:
    """What torch uses of this CPU, and whether that also has instructions for bfloat16."""
    form = torch.backends.cpu.get_cpu_capability()
    return "AVX512_BF16" if form == "AVX512" and torch.cpu.get_capabilities().get("avx512_bf16") else form


def kernel_source(vector_flags: Sequence[str]) -> CppSource:
    """The kernels for one vector width. With no flags they are in the portable form."""
    file = Path(__file__).parent / "cpp" / "kernels.cpp"
    return against_torch(
        file, Interface.STABLE, [*vector_flags, "-DNDEBUG", *_FLAGS], compiler_bytes=300 << 20
    )


def load_kernels(namespace: str, vector_flags: Sequence[str]) -> Kernels:
    """Build the kernels for one vector width, and register them as operators in `namespace`."""
    library = kernel_source(vector_flags).load()
    definitions = torch.library.Library(namespace, "DEF")
    for schema in _SCHEMAS:
        definitions.impl(definitions.define(schema), torch.library.fallthrough_kernel, "Autograd")
    if library.lastuse_implement(namespace.encode()):
        raise BuildError("torch did not accept the native kernels")
    operators, has_pairs = getattr(torch.ops, namespace), bool(library.lastuse_has_pairs())
    return Kernels(operators, library.lastuse_panel_width(), has_pairs, definitions)
