"""The hardware and versions that every result carries."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

PACKAGES = ("jaxspec-llm", "jax", "jaxlib", "flax", "numpy")
CPU_INFO = Path("/proc/cpuinfo")


def describe_machine() -> dict[str, Any]:
    import jax

    return {
        "processor": processor_name(),
        "architecture": platform.machine(),
        "physical_cores": psutil.cpu_count(logical=False),
        "usable_threads": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
        "devices": [device.device_kind for device in jax.devices()],
        "system": f"{platform.system()} {platform.release()}",
        "versions": {"python": platform.python_version()} | installed_versions(),
    }


def processor_name() -> str:
    facts = dict(re.findall(r"^(.+?)\t+: (.+)", CPU_INFO.read_text(), re.MULTILINE)) if CPU_INFO.exists() else {}
    name = facts.get("model name") or platform.processor() or platform.machine()
    # Virtual machines give one name to several generations.
    return f"{name} (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else name


def installed_versions() -> dict[str, str]:
    return {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
