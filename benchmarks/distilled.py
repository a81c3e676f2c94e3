"""A run of `jaxspec train --kind model` beside the untrained general drafter, on questions that it has not seen."""

import argparse
from collections.abc import Iterator
from typing import Any

import jaxspec
from benchmarks.common import Row, Rows, engine_settings, evenly_spaced, markdown_table, ratio_cell
from benchmarks.trained import DRAFTS, PAIRS, described_runs, greedy_chat, tokens_per_round
from jaxspec.engine.draft_choice import GENERAL_DRAFTER
from jaxspec.measuring.comparison import BASELINE, run_trials, summarise, time_request, warm_up
from jaxspec.measuring.energy import EnergyMeter
from jaxspec.measuring.tables import ranged
from jaxspec.measuring.workloads import WorkloadRequest

DRAFTERS = ("untrained", "distilled")


def measure(arguments: argparse.Namespace, stored: Rows) -> Iterator[tuple[str, Row]]:
    requests, sampling = greedy_chat(arguments)
    sampling |= {"reasoning": "off"}
    for folder, path, row in described_runs(arguments, "model"):
        plain = jaxspec.load(path, BASELINE, threads=arguments.threads)
        drafters = dict(zip(DRAFTERS, (GENERAL_DRAFTER, str(folder)), strict=True))
        row |= {"settings": engine_settings(plain)}
        row |= timed(plain, drafters, evenly_spaced(requests, PAIRS), sampling)
        row |= counted(plain, drafters, evenly_spaced(requests, arguments.prompts), sampling)
        yield f"{row['file']}, {row['minutes']:g} minutes", row


def counted(
    plain: jaxspec.Engine, drafters: dict[str, str], requests: list[WorkloadRequest], sampling: dict[str, Any]
) -> Row:
    per_round = {}
    for name, drafter in drafters.items():
        alone = plain.with_draft(drafter, DRAFTS)
        runs = (time_request(alone, each, sampling, EnergyMeter([])) for each in requests)
        per_round[name] = tokens_per_round(run["stats"] for run in runs)
    return {"prompts": len(requests), "tokens_per_round": per_round}


def timed(
    plain: jaxspec.Engine, drafters: dict[str, str], requests: list[WorkloadRequest], sampling: dict[str, Any]
) -> Row:
    engines = {BASELINE: plain} | {name: plain.with_draft(["ngram", each]) for name, each in drafters.items()}
    for engine in engines.values():
        warm_up(engine)
    trials = list(run_trials(engines, requests, len(requests), sampling, EnergyMeter([])))
    rates = ([trial["runs"][name]["stats"]["decode_tok_s"] for name in DRAFTERS] for trial in trials)
    return {
        "summary": {name: summarise(trials, name) for name in DRAFTERS},
        "gains": [distilled / untrained for untrained, distilled in rates if untrained and distilled],
    }


def tables(rows: Rows) -> str:
    header = ["Model", "Minutes", "Captured tokens", f"Tokens a round: {', '.join(DRAFTERS)}"]
    header += [*(f"Speed-up, {name}" for name in DRAFTERS), "Distilled over untrained"]
    lines = (
        [
            row["file"],
            f"{row['minutes']:g}",
            f"{row['captured_tokens']:,}",
            ", ".join(f"{row['tokens_per_round'][name]:.2f}" for name in DRAFTERS),
            *(ranged(row["summary"][name]["decode_speedup"]) for name in DRAFTERS),
            ratio_cell(row["gains"]),
        ]
        for row in rows.values()
    )
    return markdown_table(header, lines)
