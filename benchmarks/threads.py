"""How well a round would fill many threads, and decoding beside a busy program."""

import argparse
import heapq
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.common import Row, Rows
from benchmarks.files import SMOLLM3_FILE
from benchmarks.hardships import busy_machine
from jaxspec import cpu_kernels
from jaxspec.measuring.timing import take_turns

COUNTS, PAIRS = (8, 16, 32), 5
QUESTION, GREEDY = "Why is the sky blue?", {"temperature": 0, "reasoning": "off", "ignore_eos": True}


def finish_time(tasks: np.ndarray, threads: int) -> float:
    """Each task goes to the thread that is free first."""
    free = [0.0] * threads
    for seconds in tasks.tolist():
        heapq.heapreplace(free, free[0] + seconds)
    return max(free)


def simulate(path: Path, threads: int) -> Row:
    """One thread runs the tasks of a dozen rounds, as they are cut for many."""
    engine = common.load(path, "auto", threads, draft_tokens=3)
    chunks = engine.stream(QUESTION, max_tokens=100, **GREEDY)
    with cpu_kernels.task_times():
        for _ in range(4):
            next(chunks)
    with cpu_kernels.task_times() as jobs:
        start = time.perf_counter()
        for _ in range(12):
            next(chunks)
        seconds = time.perf_counter() - start
    serial = seconds - sum(map(np.sum, jobs))
    # A job's tasks differ in size by less than a half. Longer times are this machine's interruptions.
    jobs = [np.minimum(job, 1.5 * np.median(job)) for job in jobs]
    busy, span = sum(map(np.sum, jobs)), sum(finish_time(job, threads) for job in jobs)
    figures = {"busy_s": busy, "span_s": span, "serial_s": serial, "threads": threads}
    return figures | {"settings": common.engine_settings(engine)}


def beside_a_busy_program(path: Path, tokens: int, pairs: int) -> Row:
    counts = {"default": None, "one fewer": cpu_kernels.usable_cores() - 1}
    engines = {name: common.load(path, "none", count) for name, count in counts.items()}

    def decode_ms(name: str) -> float:
        return engines[name].generate(QUESTION, max_tokens=tokens, **GREEDY).stats.decode_ms

    sides = {name: partial(decode_ms, name) for name in engines}
    take_turns(sides, 1)
    with busy_machine(1):
        return {"ms": take_turns(sides, pairs), "settings": common.engine_settings(engines["default"])}


def measure(arguments: argparse.Namespace, stored: Rows) -> Iterator[tuple[str, Row]]:
    for path in common.chosen_files(arguments, [SMOLLM3_FILE]):
        for threads in COUNTS if arguments.selects("simulated") else ():
            yield f"simulated, {threads}", simulate(path, threads)
        if arguments.selects("busy") and cpu_kernels.usable_cores() > 1:
            yield "busy", beside_a_busy_program(path, arguments.tokens, arguments.repeats or PAIRS)


def tables(rows: Rows) -> str:
    def cells(row: Row) -> list[object]:
        spans = row["span_s"], row["span_s"] + row["serial_s"]
        return [row["threads"], *(f"{1 - row['busy_s'] / row['threads'] / span:.0%}" for span in spans)]

    header = ["Threads, simulated", "Idle within the ops", "Idle with the work between them"]
    table = common.markdown_table(header, (cells(row) for row in rows.values() if "span_s" in row))
    if busy := rows.get("busy"):
        ratio = common.paired_cell(busy["ms"]["one fewer"], busy["ms"]["default"])
        table += f"\n\nBeside a busy program, the default's speed over that with one thread fewer: {ratio}"
    return table
