"""Counting cores and placing memory, on imagined machines."""

import mmap
import os
from pathlib import Path

import numpy as np
import psutil
import pytest

from jaxspec.cpu_kernels import cgroups, cores, memory

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="These are Linux's files")

SIBLINGS = "system/cpu/cpu{}/topology/thread_siblings_list"
SMT = {SIBLINGS.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
SINGLE = {SIBLINGS.format(cpu): str(cpu) for cpu in range(16)}
# Six cores with two threads each, and four efficiency cores.
INTEL = SINGLE | {SIBLINGS.format(cpu): f"{cpu & ~1}-{cpu | 1}" for cpu in range(12)} | {"cpu_core/cpus": "0-11"}
ARM = SINGLE | {f"system/cpu/cpu{cpu}/cpu_capacity": str([1024, 870, 380, 380][cpu // 4]) for cpu in range(16)}
NESTED = {"groups": "0::/user/app", "user/app/cpu.max": "max 100000", "user/cpu.max": "765000 100000"}
VERSION_1 = {"groups": "4:cpu,cpuacct:/a", "cpu/a/cpu.cfs_quota_us": "50000", "cpu/a/cpu.cfs_period_us": "100000"}


@pytest.fixture
def imagine(tmp_path, monkeypatch):
    def with_files(files, allowed=range(16)):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(cores, "_DEVICES", tmp_path)
        monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
        monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "groups")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        monkeypatch.setattr(psutil, "cpu_count", lambda logical: 9)

    return with_files


@pytest.mark.parametrize(
    ("files", "allowed", "fast", "total"),
    [
        (SMT, range(16), 8, 8),
        (SMT, [0, 1, 8, 9], 2, 2),
        (INTEL, range(16), 6, 10),
        (INTEL, [12, 13], 2, 2),
        (ARM, range(16), 8, 16),
        (SINGLE | NESTED, range(16), 7, 7),
        (SINGLE | VERSION_1, range(16), 1, 1),
        ({}, range(16), 9, 9),
    ],
)
def test_cores(imagine, files, allowed, fast, total):
    imagine(files, allowed)
    assert cores.count_cores() == (fast, total)


def test_memory_limit_of_an_outer_group(imagine):
    imagine({"groups": "0::/user/app", "user/app/memory.max": "max", "user/memory.max": "1000"})
    assert memory.available_memory() < 1000


def test_only_nodes_with_our_cores_get_weights(imagine):
    imagine({f"system/node/node{n}/cpulist": cpus for n, cpus in enumerate(["0-3,8", "4-7", "", "9"])}, [8, 9])
    assert sorted(cores.numa_nodes()) == [0, 3]


def test_linux_takes_the_policy():
    region = np.frombuffer(mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE), np.uint8)
    if not (maps := Path("/proc/self/numa_maps")).exists() or "Seccomp:\t2" in Path("/proc/self/status").read_text():
        pytest.skip("This kernel has no NUMA, or may forbid the call")
    memory.interleave(region, [0])
    assert f"{region.ctypes.data:x} interleave:0" in maps.read_text()
