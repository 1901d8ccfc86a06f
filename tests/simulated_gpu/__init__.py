"""A simulated CUDA device, for torch's CPU build. After `install()`, `device="cuda"` works in this process.

It follows a real device in what a memory planner can get wrong: torch's dispatch to CUDA's own operators
and their demands on layout, the caching allocator's blocks, workspaces, syncs, and the order of streams.
It knows nothing of time, and its arithmetic and random numbers are the CPU's.
"""

import ctypes
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

from lastuse.support.build import CppSource

TOTAL_BYTES = 16 << 30
_KINDS = {
    **dict.fromkeys("_local_scalar_dense equal nonzero masked_select _unique2 bincount".split(), "waiting"),
    **dict.fromkeys("view as_strided _reshape_alias unfold view_as_real view_as_complex".split(), "view"),
    **dict.fromkeys(
        "set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor".split(), "view"
    ),
    **dict.fromkeys("empty.memory_format empty_strided".split(), "empty"),
    "is_set_to": "view",
    "copy_": "copy",
    "record_stream": "record_stream",
    "convolution": "workspace",
    "convolution_backward": "workspace",
}
_PRODUCTS = "mm addmm addmm_ _addmm_activation bmm baddbmm baddbmm_ addbmm addmv addmv_ dot".split()
_card = SimpleNamespace(name="simulated", major=8, minor=0, total_memory=TOTAL_BYTES, fraction=1.0)
_current = [0]  # the index of the current device


class Build(ctypes.Structure):
    """What differs between builds of torch."""

    _fields_ = (
        ("workspace_bytes", ctypes.c_int64),  # cuBLAS's
        ("keeps_workspace", ctypes.c_bool),  # for each thread; otherwise each product takes one
        ("efficient_shares_heads", ctypes.c_bool),
        ("has_miopen", ctypes.c_bool),  # AMD's library, in the place of cuDNN
    )


BUILDS = {"2.13": Build(8320 << 10, True, False), "2.15": Build(32 << 20, False, True)}  # Ampere, Hopper
build = Build()


class Counters(NamedTuple):
    """What the device has counted. Peaks are since `torch.cuda.reset_peak_memory_stats()`."""

    allocated: int
    allocated_peak: int
    reserved: int
    reserved_peak: int
    large_blocks: int
    large_blocks_peak: int
    pinned: int
    pinned_peak: int
    kernels: int
    syncs: int


@cache
def _library():
    here, home = Path(__file__).parent, Path(torch.__file__).parent
    flags = ["-O0", f"-I{here}", f"-I{home / 'include'}", f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}"]
    key = torch.__version__ + "".join(path.read_text() for path in sorted(here.glob("*.h")))
    source = (here / "device.cpp").read_text()
    return CppSource("simulated_gpu", source, [*flags, "-lc10", "-ltorch_cpu"], key).load()


class Generator:
    """The device's seed and offset. Attention draws by these. Other kernels move the offset on, but take
    their numbers from the CPU's generator."""

    seed = 0

    @property
    def _offset(self):
        return ctypes.c_int64.in_dll(_library(), "simulated_offset")

    def initial_seed(self):
        return self.seed

    def manual_seed(self, seed):
        self.seed, self._offset.value = seed % (1 << 64), 0

    def get_offset(self):
        return self._offset.value

    def set_offset(self, offset):
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._offset.value = offset

    def take(self, count):
        """The signed seed, and the offset from which a kernel may use `count` numbers."""
        self.set_offset((offset := self.get_offset()) + count + -count % 4)
        return ctypes.c_int64(self.seed).value, offset

    def get_state(self):
        own = torch.tensor(self.take(0), device="cpu").view(torch.uint8)
        return torch.cat([own, torch.get_rng_state()])

    def set_state(self, state):
        seed, offset = state[:16].clone().view(torch.int64).tolist()
        self.manual_seed(seed), self.set_offset(offset), torch.set_rng_state(state[16:].clone())


generator = Generator()


def counters():
    numbers = (ctypes.c_int64 * len(Counters._fields))()
    _library().simulated_read(numbers)
    return Counters(*numbers)


def is_installed():
    return bool(install.cache_info().currsize)


def _set_build(chosen):
    ctypes.pointer(build)[0] = chosen
    _library().simulated_set_build(ctypes.byref(build))


@contextmanager
def with_miopen():
    """For a while, batch norm goes to AMD's library."""
    before = Build.from_buffer_copy(build)
    _set_build(Build(build.workspace_bytes, build.keeps_workspace, build.efficient_shares_heads, True))
    try:
        yield
    finally:
        _set_build(before)


@contextmanager
def on_idle_card():
    """For a while, the current device is a second card. It holds nothing, and tensors stay on the first."""
    _current[0] = 1
    try:
        yield
    finally:
        _current[0] = 0


@cache
def install(release="2.13"):
    """Give this process the CUDA of one of `BUILDS`. It cannot be undone."""
    from simulated_gpu import kernels, recurrent

    if torch.version.cuda or torch.version.hip:
        raise RuntimeError("the simulated device needs torch's CPU build")
    library = _library()
    library.simulated_install()
    _set_build(BUILDS[release])
    _set_fraction(1.0)
    _replace_module(library)
    torch.nn.RNNBase.flatten_parameters = recurrent.flatten_parameters
    own = kernels.register()
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        is_cpus_own = "_for_cpu" in name or "mkldnn" in name
        if namespace == "aten" and name not in own and (name in _KINDS or (has_kernel and not is_cpus_own)):
            kind = "product" if name.partition(".")[0] in _PRODUCTS else _KINDS.get(name, "plain")
            library.simulated_register(full_name.encode(), kind.encode())


def _is_idle(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return (_current[0] if index is None else index) != 0


def _set_fraction(fraction, device=None):
    _card.fraction = fraction
    _library().simulated_set_capacity(ctypes.c_int64(int(fraction * TOTAL_BYTES)))


def _memory_stats(device=None):
    if _is_idle(device):
        return {}
    now = counters()
    figures = {
        "allocated_bytes.all": (now.allocated, now.allocated_peak),
        "reserved_bytes.all": (now.reserved, now.reserved_peak),
        "allocation.large_pool": (now.large_blocks, now.large_blocks_peak),
    }
    return {
        f"{name}.{which}": value
        for name, pair in figures.items()
        for which, value in zip(("current", "peak"), pair, strict=True)
    }


def _new_storage(cls, *args, device=None, **options):
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, device=device, **options)
    return torch.empty(*args or (0,), dtype=torch.uint8, device=device).untyped_storage()


def _replace_module(library):
    """The parts of `torch.cuda` whose C++ the CPU build lacks."""
    replacements = {
        "_lazy_init": lambda: None,
        "_initialized": True,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1 + _current[0],
        "current_device": lambda: _current[0],
        "set_device": lambda device: None,
        "_exchange_device": lambda index: 0,
        "_maybe_exchange_device": lambda index: 0,
        "get_device_properties": lambda device=None: _card,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: torch.accelerator.synchronize(),
        "current_stream": lambda device=None: torch.accelerator.current_stream(),
        "default_generators": (generator,),
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda device="cuda": generator.get_state(),
        "set_rng_state": lambda state, device="cuda": generator.set_state(state),
        "memory_stats": _memory_stats,
        "reset_peak_memory_stats": lambda device=None: _is_idle(device) or library.simulated_reset_peaks(),
        "get_allocator_backend": lambda: "native",
        "set_per_process_memory_fraction": _set_fraction,
        "get_per_process_memory_fraction": lambda device=None: _card.fraction,
        "empty_cache": lambda: library.simulated_empty_cache(),
        "mem_get_info": lambda device=None: (TOTAL_BYTES - counters().reserved, TOTAL_BYTES),
    }
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        vars(module).update({name: item for name, item in replacements.items() if hasattr(module, name)})
    torch.UntypedStorage.__new__ = _new_storage
