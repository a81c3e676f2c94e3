"""Runs workloads on several engines and keeps the results whole after every trial."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from jaxspec.measuring.comparison import BASELINE, Trial, run_trials, summarise, warm_up
from jaxspec.measuring.energy import EnergyMeter
from jaxspec.measuring.machine import describe_machine
from jaxspec.measuring.results import RUN_FORMAT, new_results
from jaxspec.measuring.tables import NOTES
from jaxspec.measuring.workloads import Workloads

if TYPE_CHECKING:
    from jaxspec.engine.engine import Engine


class DrafterBenchmark:
    def __init__(self, model: str, engines: Mapping[str, "Engine"], sampling: Mapping[str, Any]) -> None:
        self.engines, self.sampling = engines, sampling
        self.meter = EnergyMeter.of_this_machine()
        for engine in engines.values():
            warm_up(engine)
        self.results = new_results(
            RUN_FORMAT,
            model=model,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            complete=False,
            baseline=BASELINE,
            contenders={name: {"settings": each.settings, "memory": each.memory} for name, each in engines.items()},
            sampling=sampling,
            machine=describe_machine(),
            energy_counters=[counter.name for counter in self.meter.counters],
            notes=NOTES,
            workloads={},
        )

    def measure(self, workloads: Workloads, repeats: int) -> Iterator[Trial]:
        """Yields each trial once `results` holds it."""
        for name, requests in workloads.items():
            prompts = [asdict(request) for request in requests]
            trials: list[Trial] = []
            for trial in run_trials(self.engines, requests, repeats * len(requests), self.sampling, self.meter):
                trials = [*trials, trial]
                # One assignment, so that Ctrl-C cannot leave a summary that disagrees with its trials.
                self.results["workloads"][name] = {
                    "summary": self.summary(trials),
                    "prompts": prompts,
                    "trials": trials,
                }
                yield trial
        self.results["complete"] = True

    def summary(self, trials: list[Trial]) -> dict[str, dict[str, Any]]:
        return {
            name: summarise(trials, name) | {"extra_memory_mb": engine.memory["drafter"] / 1e6}
            for name, engine in self.engines.items()
        }
