"""The two kinds of memory that a ledger keeps: the process's resident set, and what torch holds of a GPU."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Protocol

import torch

from lastuse.devices.cpu import arena
from lastuse.memory import link, net, page_cache, scratch, scratch_files
from lastuse.memory.files import copied_pins
from lastuse.memory.mappings import drop_library_pages, libc
from lastuse.plan.process import MARGIN_BYTES
from lastuse.support import available, build, kernel_caches

_MMAP_THRESHOLD, _TRIM_THRESHOLD = -3, -1  # the numbers of `mallopt`'s options
_LARGE_BLOCK = 1 << 20
_STRAY_BYTES = 4 << 20  # of scratch files' pages, which are not worth a walk over all of them
_PAGES_SHARE = 16  # of a limit, the net leaves one part in this many for the pages of scratch files


class Space(Protocol):
    """One device's memory."""

    device: torch.device
    spare_share: float  # of a limit, which no plan gets

    def held_bytes(self, pinned_bytes: int) -> int:
        """Measure what is held, without the pins, which give way to any plan."""

    def spare_bytes(self, limit_bytes: int | None) -> int:
        """What is set aside for moving tensors in and out."""

    def automatic_limit(self) -> int:
        """Return the limit that "auto" stands for."""

    def prepare(self, limit_bytes: int) -> None:
        """Get ready for a new limit."""

    def enforce(self, limit_bytes: int | None, reserved_bytes: int, warns: bool) -> None:
        """Keep code that has no plan inside the limit, and out of what running calls have reserved."""

    def release_idle(self) -> None:
        """Give back what is kept for the next call. That is quick."""

    def shrink_libraries(self) -> None:
        """Give back what loading them has left. Compiling follows, and brings back what is needed."""

    def put_away(self, pinned_bytes: int) -> None:
        """Take out what earlier code has touched of the store. No call is running."""

    def tidy(self, pinned_bytes: int, thoroughly: bool) -> None:
        """Give back all that is held and not in use. `thoroughly` may take some tenths of a second."""


class HostSpace:
    """The resident set, with scratch files as its store."""

    device = torch.device("cpu")
    spare_share = 0.0

    def __init__(self) -> None:
        self._libraries_bytes = 0  # the pages of files that lastuse cannot drop, as far as they are known

    def held_bytes(self, pinned_bytes: int) -> int:
        """Measure the resident set without the pins.

        A pin's pages come in only as they are touched, so the libraries count as they were last seen.
        """
        now = _resident()
        in_files = max(now.in_files - pinned_bytes, min(self._libraries_bytes, now.in_files))
        return now.anonymous + in_files + net.promised_bytes()

    def spare_bytes(self, limit_bytes: int | None) -> int:
        return 0

    def automatic_limit(self) -> int:
        """Take nine tenths of what is free. The rest is for the page cache, which a container counts too."""
        held, free = available.resident().anonymous, available.free_bytes()
        return held + (free - free // 10) // available.local_ranks()

    def prepare(self, limit_bytes: int) -> None:
        available.resident()  # refuses a system that cannot say
        page_cache.is_used()  # and a setting that means nothing
        if hasattr(libc(), "mallopt"):  # otherwise glibc keeps freed blocks of up to 32 MiB
            libc().mallopt(_MMAP_THRESHOLD, _LARGE_BLOCK)
            libc().mallopt(_TRIM_THRESHOLD, 4 * _LARGE_BLOCK)
        kernel_caches.bound(limit_bytes)
        scratch_files.prepare_net()

    def enforce(self, limit_bytes: int | None, reserved_bytes: int, warns: bool) -> None:
        """Set the net's limit. Code with no plan is swept early, since the sweeper may be late."""
        build.share_limit(limit_bytes)
        if limit_bytes is None:
            scratch.cancel_reservations()
            return net.set_limit(None, 0, 0, 0, warns)
        kept_free = MARGIN_BYTES + limit_bytes // _PAGES_SHARE + reserved_bytes
        sweep_above = limit_bytes if reserved_bytes else (sum(available.resident()) + limit_bytes) // 2
        return net.set_limit(limit_bytes, self._libraries_bytes, kept_free, sweep_above, warns)

    def release_idle(self) -> None:
        arena.release()

    def shrink_libraries(self) -> None:
        """Subtract only what really goes. Beside pins that are not resident, the rest cannot be measured."""
        before = available.resident().in_files
        drop_library_pages()
        dropped = max(before - available.resident().in_files, 0)
        self._libraries_bytes = max(self._libraries_bytes - dropped, 0)

    def put_away(self, pinned_bytes: int) -> None:
        net.put_away()
        if _resident().in_files - pinned_bytes - self._libraries_bytes > _STRAY_BYTES:
            self._put_all_away(pinned_bytes)

    def tidy(self, pinned_bytes: int, thoroughly: bool) -> None:
        arena.release()
        if thoroughly:
            kernel_caches.empty(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
        gc.collect(2 if thoroughly else 1)  # the oldest generation has all that was imported
        if hasattr(libc(), "malloc_trim"):
            libc().malloc_trim(0)
        self._put_all_away(pinned_bytes)

    def _put_all_away(self, pinned_bytes: int) -> None:
        net.put_away()
        scratch.put_all_away()
        least = self._libraries_bytes if pinned_bytes else 0
        self._libraries_bytes = max(_resident().in_files - pinned_bytes, least)


def _resident() -> available.Resident:
    """With the pins that are copies among the pages of files, where all other pins are.

    Where the system does not say which pages are files', as gVisor does not, any may be a pin's.
    """
    now = available.resident()
    moved = (
        sum(pin.span.page_bytes for pin in copied_pins() if not pin.is_lost)
        if now.in_files
        else now.anonymous
    )
    return available.Resident(now.anonymous - moved, now.in_files + moved)


class GpuSpace:
    """What torch has allocated on one GPU, with the host's memory as its store."""

    spare_share = 2 / link.SHARE  # for the ring, and as much for gaps in torch's cache

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def held_bytes(self, pinned_bytes: int) -> int:
        return torch.cuda.memory_allocated(self.device) - pinned_bytes - link.held_bytes(self.device)

    def spare_bytes(self, limit_bytes: int | None) -> int:
        return (
            link.capacity_bytes(self.device) if limit_bytes is None else int(limit_bytes * self.spare_share)
        )

    def automatic_limit(self) -> int:
        """Take what is free, less a twentieth for the kernels and the libraries that CUDA loads later.

        The process may have been given only a share of the card.
        """
        free, total = torch.cuda.mem_get_info(self.device)
        share = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        return min(torch.cuda.memory_reserved(self.device) + free - free // 20, share)

    def prepare(self, limit_bytes: int) -> None:
        link.suit(self.device, limit_bytes)

    def enforce(self, limit_bytes: int | None, reserved_bytes: int, warns: bool) -> None:
        """Do nothing: there is no net under a GPU's allocator, so only planned calls are bounded."""

    def release_idle(self) -> None:
        """Do nothing, since torch's cache does not count as held."""

    def shrink_libraries(self) -> None:
        """Do nothing, since libraries do not count as held."""

    def put_away(self, pinned_bytes: int) -> None:
        """Do nothing, since what code uploads dies with its tensor."""

    def tidy(self, pinned_bytes: int, thoroughly: bool) -> None:
        gc.collect(2 if thoroughly else 1)
        torch.cuda.empty_cache()
