"""Refusing what cannot fit in memory, before the system kills the run."""

import ctypes
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from uqmed.errors import UnscorableError

HUGE = 2**24  # voxels; from here on a spare copy of a map matters
_LIBRARIES = 0.6e9  # bytes
_CONTAINERS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def machine_gb() -> float:
    """With its swap, or any lower cap on this container or process."""
    sizes = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for path in _CONTAINERS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        sizes += [psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    return min(size for size in sizes if size > 0) / 1e9


def require_memory(needed_bytes: float, limit_gb: float | None, what: str, cure: str) -> None:
    """``needed_bytes`` is a lower bound, so nothing is refused that would have fitted."""
    needed, limit = (needed_bytes + _LIBRARIES) / 1e9, limit_gb or machine_gb()
    if needed > limit:
        raise UnscorableError(
            f"{what} needs at least {needed:,.1f} GB of memory, and there are {limit:,.1f} GB. {cure} "
            "If there is more, say so with --memory_gb."
        )


def return_free_memory() -> None:
    """glibc keeps what small blocks leave behind, and never builds a large one from it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has a type of error only for a GPU's."""
    import torch  # late, as reading files needs none

    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
