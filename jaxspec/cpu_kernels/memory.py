"""The memory that this process may use, and that of its weights."""

import contextlib
import ctypes
import mmap
import platform
import sys
import threading
from typing import Any

import numpy as np
import psutil

from jaxspec.cpu_kernels.cgroups import limits
from jaxspec.cpu_kernels.cores import numa_nodes

_REGION_BYTES = 64 << 20
_ALIGNMENT = 64  # JAX adopts a NumPy buffer without a copy only at this alignment.
_MBIND_CALLS, _MPOL_INTERLEAVE = {"x86_64": 237, "aarch64": 235}, 3  # The C library has no function for it.
_free = np.empty(0, np.uint8)
_free_lock = threading.Lock()


def available_memory() -> int:
    """Bytes that can be had without swapping, within the container's limit."""
    ceilings = limits("", "memory.max") + limits("memory", "memory.limit_in_bytes")
    held = psutil.Process().memory_info().rss
    memory: Any = psutil.virtual_memory()
    # On a Mac, `available` leaves out all that the system would compress or drop from its file cache.
    free = memory.total - memory.wired - held if sys.platform == "darwin" else memory.available
    return min([free, *(ceiling - held for [ceiling] in ceilings)])


def interleave(region: np.ndarray, nodes: list[int]) -> None:
    """Spreads pages that are yet to be written over these NUMA nodes. Where that is forbidden, nothing changes."""
    if call := _MBIND_CALLS.get(platform.machine()):
        words = max(nodes) // 64 + 1
        mask = sum(1 << node for node in nodes).to_bytes(8 * words, "little")
        numbers = map(ctypes.c_ulong, (call, region.ctypes.data, region.nbytes, _MPOL_INTERLEAVE))
        ctypes.CDLL(None).syscall(*numbers, mask, ctypes.c_ulong(64 * words + 1), 0)


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes for weights. Small tensors share a region, so that they too lie on huge pages."""
    global _free
    with _free_lock:
        if size > len(_free):
            region = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have them.
                region.madvise(mmap.MADV_HUGEPAGE)
            _free = np.frombuffer(region, np.uint8)
            if len(nodes := numa_nodes()) > 1:  # Or all threads would wait for the memory of the one that loaded.
                interleave(_free, nodes)
        taken, rest = _free[:size], _free[size + -size % _ALIGNMENT :]
        _free = rest if len(rest) else np.empty(0, np.uint8)  # Even an empty view would keep its region alive.
    return taken
