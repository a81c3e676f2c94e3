"""The cores that this process may use, and the NUMA nodes that they lie on."""

import contextlib
import ctypes
import functools
import itertools
import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from jaxspec.cpu_kernels.cgroups import limits

_DEVICES = Path("/sys/devices")
_FAST_CAPACITY = 0.6  # Of the fastest Arm core's. Middle cores have more, and little ones less.


class Cores(NamedTuple):
    """Physical cores, within the affinity mask and the container's quota."""

    fast: int
    total: int  # With the efficiency cores.


def usable_cores() -> int:
    return count_cores().fast


def count_cores() -> Cores:
    total = fast = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "darwin":
        fast = int.from_bytes(_sysctl("hw.perflevel0.physicalcpu"), "little") or total
    elif hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        total = fast = min(total, len(allowed))
        with contextlib.suppress(OSError, ValueError):
            total, fast = _physical(allowed), _physical(_fast_among(allowed))
    quotas = limits("", "cpu.max") + limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    # Rounded down: a thread too many uses up the quota early, and then all are stopped.
    total = min([total, *(max(1, quota // period) for quota, period in quotas if quota > 0)])
    return Cores(min(fast, total), total)


@functools.cache
def processor_identity() -> list[str]:
    """Its model, and where the system lists them, its instructions."""
    if sys.platform == "darwin":
        return [platform.machine(), _sysctl("machdep.cpu.brand_string").decode()]
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        first = itertools.takewhile(str.strip, file)
        return [
            platform.machine(),
            *(line for line in first if line.startswith(("model", "flags", "Features", "CPU part"))),
        ]
    return [platform.machine(), platform.processor()]


def numa_nodes() -> list[int]:
    """Those with a core of ours."""
    nodes = _DEVICES.glob("system/node/node[0-9]*")
    return [int(node.name[4:]) for node in nodes if _cpu_list(node / "cpulist") & os.sched_getaffinity(0)]


def _physical(cpus: set[int]) -> int:
    return len({(_DEVICES / f"system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus})


def _fast_among(cpus: set[int]) -> set[int]:
    if (intel := _DEVICES / "cpu_core/cpus").exists():
        return cpus & _cpu_list(intel) or cpus
    files = {cpu: _DEVICES / f"system/cpu/cpu{cpu}/cpu_capacity" for cpu in cpus}
    capacities = {cpu: int(file.read_text()) if file.exists() else 1 for cpu, file in files.items()}
    return {cpu for cpu in cpus if capacities[cpu] >= _FAST_CAPACITY * max(capacities.values())}


def _cpu_list(file: Path) -> set[int]:
    """From a list such as 0-3,8."""
    ranges = (part.split("-") for part in file.read_text().replace(",", " ").split())
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _sysctl(name: str) -> bytes:
    """Empty if macOS has no such value."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t())
    return b"" if failed else value.raw[: size.value]
