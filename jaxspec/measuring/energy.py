"""Energy counters: RAPL for processor packages and NVML for NVIDIA GPUs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

POWERCAP = Path("/sys/class/powercap")


@dataclass(frozen=True)
class Counter:
    name: str
    read: Callable[[], int]
    joules_per_unit: float
    wraps_at: int


class EnergyMeter:
    """Adds up all readable counters. They cover whole devices, other programs included."""

    def __init__(self, counters: list[Counter]) -> None:
        self.counters = counters

    @classmethod
    def of_this_machine(cls) -> "EnergyMeter":
        return cls(rapl_counters(POWERCAP) + nvml_counters())

    def read(self) -> list[int]:
        return [counter.read() for counter in self.counters]

    def joules_since(self, start: list[int]) -> float | None:
        if not self.counters:
            return None
        return sum(
            (counter.read() - before) % counter.wraps_at * counter.joules_per_unit
            for counter, before in zip(self.counters, start, strict=True)
        )


def rapl_counters(powercap: Path) -> list[Counter]:
    counters = []
    for zone in sorted(powercap.glob("intel-rapl:*")):
        name = (zone / "name").read_text().strip()
        # Packages only: the core and platform zones overlap them.
        if name.startswith("package") and os.access(zone / "energy_uj", os.R_OK):
            read = partial(read_integer, zone / "energy_uj")
            counters.append(Counter(f"RAPL {name}", read, 1e-6, read_integer(zone / "max_energy_range_uj")))
    return counters


def read_integer(path: Path) -> int:
    return int(path.read_text())


def nvml_counters() -> list[Counter]:
    try:
        import pynvml
    except ImportError:
        return []
    counters = []
    try:
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            read = partial(pynvml.nvmlDeviceGetTotalEnergyConsumption, pynvml.nvmlDeviceGetHandleByIndex(index))
            read()  # GPUs before Volta have no such counter
            counters.append(Counter(f"NVML GPU {index}", read, 1e-3, 2**64))
    except pynvml.NVMLError:
        return []
    return counters
