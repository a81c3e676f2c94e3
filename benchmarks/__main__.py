"""Runs the comparisons, stores their times and prints their tables: python -m benchmarks --models FOLDER"""

import argparse
import fnmatch
import gc
import os
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import (
    agent_day,
    cache_types,
    daily_use,
    distilled,
    first_token,
    long_context,
    passes,
    plots,
    roofline,
    screenshots,
    serving,
    startup,
    threads,
    tool_loops,
    trained,
    whole_requests,
)
from benchmarks.records import ROOT, caption, open_record, product_commit, read_records
from jaxspec.errors import InputError
from jaxspec.measuring.machine import describe_machine
from jaxspec.measuring.results import results_json
from jaxspec.storage import write_atomically

SECTIONS = {
    "chat": whole_requests,
    "first-token": first_token,
    "startup": startup,
    "passes": passes,
    "roofline": roofline,
    "threads": threads,
    "loops": tool_loops,
    "long": long_context,
    "day": agent_day,
    "serving": serving,
    "daily": daily_use,
    "images": screenshots,
    "trained": trained,
    "distilled": distilled,
    "cache": cache_types,
}


class BenchmarkArguments(argparse.Namespace):
    def selects(self, case: str) -> bool:
        return any(fnmatch.fnmatch(case, pattern) for pattern in self.case or ["*"])


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def program(text: str) -> Path:
    if not (os.path.isfile(text) and os.access(text, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not a program; build or install it, and give its path")
    return Path(text).absolute()


def parse_arguments() -> BenchmarkArguments:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Compare jaxspec with its peers.")
    add = parser.add_argument
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--models", type=Path, metavar="FOLDER", help="filled by python -m benchmarks.files")
    task.add_argument(
        "--show", action="store_true", help="measure nothing: print the stored tables, and redraw the plot"
    )
    add("--ik-server", type=program, metavar="PATH", help="ik_llama.cpp's llama-server")
    add("--ik-bench", type=program, metavar="PATH", help="its llama-bench (default: beside the server)")
    add("--release", type=program, metavar="PATH", help="the jaxspec command of the last release")
    add("--chat-prompts", type=Path, metavar="FILE", help="questions for one more workload, named chat")
    add("--tool-prompts", type=Path, metavar="FILE", help="requests with tools, for the serving section")
    add(
        "--head",
        type=Path,
        action="append",
        metavar="DIR",
        help="a run of jaxspec train on one of the files (repeatable)",
    )
    add("--only", action="append", choices=SECTIONS, help="run only this section (repeatable)")
    add("--files", default="*", metavar="GLOB", help="run only the files whose names match")
    add("--case", action="append", metavar="GLOB", help="run only the passes, cases or workloads that match")
    add("--repeats", type=count, metavar="N", help="fewest alternating pairs (default: the section's own)")
    add("--prompts", type=count, metavar="N", help="most prompts of a workload (default: all; in chat, one a pair)")
    add("--tokens", type=count, default=128, metavar="N", help="longest answer (default: 128)")
    add("--threads", type=count, metavar="N", help="for every engine (default: jaxspec's choice)")
    add("--target", metavar="NAME", help="the one file for every case of chat and serving")
    add("--screen-tokens", type=count, default=48, metavar="N", help="longest answer when screening (default: 48)")
    add("--rescreen", action="store_true", help="screen the peer's settings again, instead of reusing the results")
    add("--ik-deep", action="store_true", help="also time ik_llama.cpp at depth 4,096, which it has to prefill")
    add("--results", type=Path, default=ROOT / "benchmarks/results", metavar="FOLDER", help="the raw times")
    arguments = parser.parse_args(namespace=BenchmarkArguments())
    if arguments.ik_server and not arguments.ik_bench and arguments.ik_server.with_name("llama-bench").exists():
        arguments.ik_bench = arguments.ik_server.with_name("llama-bench")
    if arguments.models and {"serving", "day"} & set(arguments.only or SECTIONS) and not arguments.ik_server:
        parser.error("serving and day need --ik-server; give it, or choose other sections with --only")
    if arguments.results.is_file():
        parser.error(f"{arguments.results} is a file; --results takes a folder, with a file for each processor")
    return arguments


def show(arguments: BenchmarkArguments) -> None:
    records = read_records(arguments.results)
    for name in arguments.only or SECTIONS:
        for record in records:
            if rows := record["sections"].get(name):
                print(f"{name}: {caption(record, rows)}\n\n{SECTIONS[name].tables(rows)}\n")
    plots.draw(records, ROOT / "docs")


def run(arguments: BenchmarkArguments) -> None:
    if arguments.show:
        return show(arguments)
    machine, start = describe_machine(), time.monotonic()
    path, record = open_record(arguments.results, machine["processor"], product_commit())
    for name in filter((arguments.only or SECTIONS).__contains__, SECTIONS):
        section, rows = SECTIONS[name], record["sections"].setdefault(name, {})
        for key, row in section.measure(arguments, rows):
            rows[key] = row | {"machine": machine, "measured": datetime.now(UTC).isoformat(timespec="seconds")}
            write_atomically(path, results_json(record, indent=1), shared=True)
            print(f"{time.monotonic() - start:5.0f} s  {name}: {key}", file=sys.stderr)
            gc.collect()  # or the weights of earlier files pile up
        print(section.tables(rows) + "\n", flush=True)


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
