"""Heads from `jaxspec train`, on questions that they have not seen."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import jaxspec
from benchmarks.common import (
    Row,
    Rows,
    all_workloads,
    engine_settings,
    evenly_spaced,
    let_threads_idle,
    markdown_table,
    ratio_cell,
)
from benchmarks.passes import median_of
from jaxspec.measuring.comparison import BASELINE, run_trials, summarise, time_request, warm_up
from jaxspec.measuring.energy import EnergyMeter
from jaxspec.measuring.tables import ranged

DRAFTS, PAIRS = 3, 10
AUTOMATIC = ("lookup", "head", "both")


def measure(arguments: argparse.Namespace, stored: Rows) -> Iterator[tuple[str, Row]]:
    for folder in arguments.head or ():
        run = json.loads((folder / "run.json").read_text())
        capture = json.loads((folder / "capture/capture.json").read_text())
        path, kind = arguments.models / Path(capture["target"]["name"]).name, run["settings"]["kind"]
        row = {"file": path.stem, "kind": kind, "minutes": run["settings"]["minutes"], "metrics": run["metrics"]}
        yield f"{path.stem}, {kind}", row | measure_head(arguments, path, folder)


def measure_head(arguments: argparse.Namespace, path: Path, head: Path) -> Row:
    from benchmarks.llama_cpp_peer import LlamaCppContext, LlamaCppModel

    workloads, meter = all_workloads(arguments), EnergyMeter([])
    requests = workloads.get("chat", workloads["conversation"])
    sampling = {"max_tokens": arguments.tokens, "temperature": 0.0, "seed": 0}
    plain = jaxspec.load(path, BASELINE, threads=arguments.threads)
    fixed = plain.with_draft(head, DRAFTS)
    stats = [time_request(fixed, request, sampling, meter)["stats"] for request in requests]
    rounds, accepted = (sum(each[field] for each in stats) for field in ("rounds", "accepted"))

    engines = {BASELINE: plain} | dict(
        zip(AUTOMATIC, map(plain.with_draft, ("ngram", head, ["ngram", head])), strict=True)
    )
    for engine in engines.values():
        warm_up(engine)
    timed, trials, over_llama_cpp = evenly_spaced(requests, arguments.prompts or PAIRS), [], []
    threads = plain.settings["threads"]
    with (
        LlamaCppModel(path) as model,
        LlamaCppContext(model, threads, True, 64) as flash,
        LlamaCppContext(model, threads, False, 64) as usual,
    ):
        for trial in run_trials(engines, timed, len(timed), sampling, meter):
            let_threads_idle()
            their_ms = min(median_of(lambda each=each: each.pass_ms(1), 15) for each in (flash, usual))
            let_threads_idle()
            trials.append(trial)
            over_llama_cpp.append(trial["runs"]["both"]["stats"]["decode_tok_s"] * their_ms / 1000)
    return {
        "prompts": len(requests),
        "tokens_per_round": 1 + accepted / rounds,
        "summary": {name: summarise(trials, name) for name in AUTOMATIC},
        "over_llama_cpp": over_llama_cpp,
        "settings": engine_settings(plain),
    }


def tables(rows: Rows) -> str:
    header = [
        "Target",
        "Head",
        "Minutes",
        f"Tokens a round at {DRAFTS} drafts",
        "Lookup",
        "Head",
        "Both",
        "Both, times llama.cpp",
    ]
    lines = (
        [
            row["file"],
            row["kind"],
            f"{row['minutes']:g}",
            f"{row['tokens_per_round']:.2f}",
            *(ranged(row["summary"][name]["decode_speedup"]) for name in AUTOMATIC),
            ratio_cell(row["over_llama_cpp"]),
        ]
        for row in rows.values()
    )
    return markdown_table(header, lines)
