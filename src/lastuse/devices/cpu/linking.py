"""How C++ is built against torch, and with which other installations of torch such a build works."""

from __future__ import annotations

import enum
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import torch

from lastuse.support.build import CppSource, with_headers

# Read before any loader runs: while one thread fills `sysconfig`, the others find it empty.
_PYTHON_ABI, _PYTHON_HEADERS = sysconfig.get_config_var("SOABI"), sysconfig.get_path("include")


class Interface(enum.Enum):
    """The part of torch that a library uses. The flags link it."""

    STABLE = ("-ltorch_cpu", "-lc10")  # the same in each release from the source's `TORCH_TARGET_VERSION` on
    C10 = ("-lc10",)  # the same in the patches of one minor release
    PYTHON = ("-ltorch_python", "-ltorch_cpu", "-lc10")  # of one release, for one Python


def against_torch(file: Path, uses: Interface, flags: Sequence[str], compiler_bytes: int) -> CppSource:
    """The library made of `file`. It records no path to torch's libraries, which are loaded before it."""
    home = Path(torch.__file__).parent
    folders = [f"-I{home / 'include'}", f"-I{_PYTHON_HEADERS}", f"-L{home / 'lib'}"]
    return CppSource(
        file.stem, with_headers(file), [*flags, *uses.value], _fits(uses), folders, compiler_bytes
    )


def _fits(uses: Interface) -> str:
    """A release's builds for the CPU and for each CUDA have one interface. A nightly build has its own."""
    if uses is Interface.STABLE:
        return ""
    release = re.fullmatch(r"((\d+\.\d+)\.\d+)(\+.*)?", torch.__version__)
    patch, minor = (release[1], release[2]) if release else (torch.__version__, torch.__version__)
    return minor if uses is Interface.C10 else f"{patch} {_PYTHON_ABI}"
