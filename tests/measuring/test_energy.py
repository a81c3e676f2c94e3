import pytest

from jaxspec.measuring.energy import EnergyMeter, rapl_counters


def write_zone(folder, name, microjoules):
    folder.mkdir(exist_ok=True)
    for file, value in {"name": name, "energy_uj": microjoules, "max_energy_range_uj": 10_000_000}.items():
        (folder / file).write_text(f"{value}\n")


def test_packages_are_summed_across_a_wrap_without_their_cores(tmp_path):
    zones = {"intel-rapl:0": "package-0", "intel-rapl:1": "package-1", "intel-rapl:0:0": "core"}
    for zone, name in zones.items():
        write_zone(tmp_path / zone, name, 8_000_000)
    meter = EnergyMeter(rapl_counters(tmp_path))
    start = meter.read()
    for (zone, name), microjoules in zip(zones.items(), (9_000_000, 1_000_000, 8_500_000), strict=True):
        write_zone(tmp_path / zone, name, microjoules)
    assert meter.joules_since(start) == pytest.approx(1 + 3)


def test_energy_is_unknown_without_counters(tmp_path):
    meter = EnergyMeter(rapl_counters(tmp_path / "absent"))
    assert meter.joules_since(meter.read()) is None
