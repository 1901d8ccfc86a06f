"""`lastuse build`: compile the C++ ahead of its first use."""

from __future__ import annotations

from typing import Any

from lastuse.errors import UsageError


def build() -> None:
    """Build all of lastuse's C++ now, as a Dockerfile would, so that no job has to.

    The kernels are built for every vector width, since an image may run on another CPU.
    """
    import platform
    import warnings

    from lastuse.devices.cpu.arena import allocator
    from lastuse.devices.cpu.kernels import VECTOR_FLAGS, kernel_library, kernel_source
    from lastuse.devices.cpu.writes import writes_library
    from lastuse.engines.driver import driver_library
    from lastuse.memory.leases import leases_library
    from lastuse.placement import native as placement
    from lastuse.support.build import OptionalLibrary, cache_directory

    libraries: dict[str, OptionalLibrary[Any]] = {
        "kernels": kernel_library,
        "driver": driver_library,
        "allocator": allocator,
        "placement": placement.library,
        "writes": writes_library,
        "leases": leases_library,
    }
    with warnings.catch_warnings(action="ignore"):  # each failure is an error here
        built = [name for name, library in libraries.items() if library()]
    failures = {name: library.failure for name, library in libraries.items() if library.failure}
    if failures:
        reasons = dict.fromkeys(map(str, failures.values()))
        raise UsageError(f"cannot build the {', '.join(failures)}: {'; '.join(reasons)}")
    if platform.machine() == "x86_64":
        for flags in ((), *VECTOR_FLAGS.values()):
            kernel_source(flags).build()
    print(f"Ready: {', '.join(built)}. What did not come with the package is in {cache_directory()}")
