"""The two C++ libraries that are built against torch: the kernels, and the driver that calls them.

Neither depends on a program, so they are built once, side by side, for a version of torch.
`LASTUSE_NATIVE=0` does without them.
"""

from __future__ import annotations

import ctypes
import os
import re
import sysconfig
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import ModuleType

import torch

from lastuse.native.build import BuildError, load_library, notice
from lastuse.runtime import arena

_SOURCES = Path(__file__).with_name("cpp")
# The loops are tested with AVX2 alone, so wider CPUs get the same. oneDNN's micro-kernel uses all they have.
_VECTOR_FLAGS = ("-DCPU_CAPABILITY=AVX2", "-DCPU_CAPABILITY_AVX2", "-mavx2", "-mfma", "-mf16c")
_loading = threading.Lock()


def kernels() -> ctypes.CDLL | None:
    """Loading it registers `torch.ops.lastuse_native`. None if it cannot be built, or would be slow."""
    with _loading:
        return _load_both()[0]


def driver() -> ModuleType | None:
    """The functions of `cpp/driver.cpp`."""
    with _loading:
        return _load_both()[1]


@cache
def _load_both() -> tuple[ctypes.CDLL | None, ModuleType | None]:
    if os.environ.get("LASTUSE_NATIVE") == "0" or not arena.is_available():  # which gives its own notice
        return None, None
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.submit(_load_kernels), pool.submit(_load_driver)
    error = first.exception() or second.exception()
    if isinstance(error, BuildError):
        notice(f"running generated Python instead of native code: {error}")
    elif error:
        raise error
    return None if first.exception() else first.result(), None if second.exception() else second.result()


def _load_kernels() -> ctypes.CDLL | None:
    vectors = torch.backends.cpu.get_cpu_capability()
    if vectors not in ("AVX2", "AVX512") or not torch.backends.mkldnn.is_available():
        return None
    return _load("kernels", [*_VECTOR_FLAGS, "-ffp-contract=off"])


def _load_driver() -> ModuleType:
    flags = ["-O1", f"-I{sysconfig.get_path('include')}", "-ltorch_python"]
    library = ctypes.PyDLL(_load("driver", flags)._name)
    module = ModuleType("driver")
    library.lastuse_add_functions(ctypes.py_object(module))
    return module


def _load(name: str, flags: Sequence[str]) -> ctypes.CDLL:
    home = Path(torch.__file__).parent
    paths = [f"-I{home / 'include'}", f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}"]
    source, key = _whole(f"{name}.cpp", set()), f"{torch.__version__} {sysconfig.get_config_var('SOABI')}"
    return load_library(name, source, [*paths, *flags, "-DNDEBUG", "-ltorch_cpu", "-lc10"], key)


def _whole(name: str, seen: set[str]) -> str:
    """A file with its own headers written out, so that a change in any of them makes a new build."""
    if name in seen:
        return ""
    seen.add(name)
    text = (_SOURCES / name).read_text(encoding="utf-8").replace("#pragma once", "")
    return re.sub(r'#include "(.+)"', lambda found: _whole(found[1], seen), text)
