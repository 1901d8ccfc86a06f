"""The two C++ libraries that are built against torch: the kernels, and the driver that calls them.

Neither depends on a program, so each is built once for a version of torch and a kind of CPU.
"""

from __future__ import annotations

import ctypes
import os
import sysconfig
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from lastuse.native.build import BuildError, load_library, notice

_SOURCES = Path(__file__).with_name("cpp")
_VECTOR_FLAGS = {
    "AVX2": "-mavx2 -mfma -mf16c",
    "AVX512": "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mf16c",
}
_loading = threading.RLock()


def kernels() -> ctypes.CDLL | None:
    """Loading it registers `torch.ops.lastuse_native`. None if it cannot be built, or would be slow."""
    with _loading:
        return _kernels()


def driver() -> ctypes.PyDLL | None:
    with _loading:
        return _driver()


@cache
def _kernels() -> ctypes.CDLL | None:
    vectors = torch.backends.cpu.get_cpu_capability()
    if vectors not in _VECTOR_FLAGS or not torch.backends.mkldnn.is_available():
        return None
    flags = [f"-DCPU_CAPABILITY={vectors}", f"-DCPU_CAPABILITY_{vectors}", *_VECTOR_FLAGS[vectors].split()]
    return _load("kernels", ("common", "functions", "fused", "product"), [*flags, "-ffp-contract=off"])


@cache
def _driver() -> ctypes.PyDLL | None:
    flags = ["-O1", f"-I{sysconfig.get_path('include')}", "-ltorch_python"]
    library = _load("driver", ("values", "program", "shortcut"), flags)
    return library and ctypes.PyDLL(library._name)


def _load(name: str, headers: Sequence[str], flags: Sequence[str]) -> ctypes.CDLL | None:
    if _has_failed.is_set() or os.environ.get("LASTUSE_NATIVE") == "0":
        return None
    home = Path(torch.__file__).parent
    paths = [f"-I{_SOURCES}", f"-I{home / 'include'}", f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}"]
    source = (_SOURCES / f"{name}.cpp").read_text(encoding="utf-8")
    included = [(_SOURCES / f"{header}.h").read_text(encoding="utf-8") for header in headers]
    key = "\0".join([torch.__version__, sysconfig.get_config_var("SOABI") or "", *included])
    try:
        return load_library(name, source, [*paths, *flags, "-DNDEBUG", "-ltorch_cpu", "-lc10"], key)
    except BuildError as error:
        _has_failed.set()
        notice(f"running without native code: {error}")
        return None


_has_failed = threading.Event()
