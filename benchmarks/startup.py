"""Time from a command to its first token: with an empty and a filled home, and beside llama.cpp and a bare import."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import Row, Rows, chosen_files, markdown_table, paired_cell
from benchmarks.files import SMALL_FILE, SMOLLM3_FILE
from jaxspec import cpu_kernels
from jaxspec.checkpoints import open_checkpoint
from jaxspec.engine.loading.draft_choice import GENERAL_DRAFTER
from jaxspec.measuring.comparison import alternating_order

PAIRS = 7
PROMPT = "Hi"
PEER_SETTINGS = list(itertools.product(("--repack", "--no-repack"), ("--flash-attention", "--no-flash-attention")))


def measure(arguments: argparse.Namespace, stored: Rows) -> Iterator[tuple[str, Row]]:
    open_checkpoint(GENERAL_DRAFTER)  # A local file has this drafter by default only once it has been fetched.
    for path in chosen_files(arguments, [SMALL_FILE, SMOLLM3_FILE]):
        with tempfile.TemporaryDirectory() as home:
            yield path.stem, measure_file(path, home, arguments.threads, arguments.repeats or PAIRS)


def measure_file(path: Path, home: str, threads: int | None, pairs: int) -> Row:
    """Both engines put the prompt in the file's chat template, and print one token with the prompt's length."""
    job = [PROMPT, "--model", str(path), "--threads", str(threads or cpu_kernels.usable_cores())]
    ours = ["-m", "jaxspec.generate", *job, "--max-tokens", "1", "--disk-cache", "off", "--json", "--no-stats"]
    peer = ["-m", "benchmarks.llama_cpp_peer", *job]
    cold, printed = first_byte(ours, home)
    tokens = json.loads(printed)["stats"]["prompt_tokens"]
    screened = {setting: first_byte([*peer, *setting], home) for setting in PEER_SETTINGS}
    best = min(screened, key=lambda setting: screened[setting][0])
    if (theirs := json.loads(screened[best][1])["usage"]["prompt_tokens"]) != tokens:
        raise RuntimeError(f"llama.cpp read {theirs} tokens, and jaxspec {tokens}")

    commands = {
        "warm_s": ours,
        "llama_cpp_s": [*peer, *best],
        "llama_cpp_default_s": peer,
        "import_s": ["-c", "import jax, flax.nnx; print(flush=True)"],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _, _, order in alternating_order(commands, 1, pairs):
        for name in order:
            times[name].append(first_byte(commands[name], home)[0])
    screening = {" ".join(setting): seconds for setting, (seconds, _) in screened.items()}
    return {"file": path.stem, "prompt_tokens": tokens, "cold_s": cold, **times, "screening": screening}


def first_byte(arguments: list[str], home: str) -> tuple[float, bytes]:
    """The seconds until a new Python prints anything, and all that it prints."""
    command, environment = [sys.executable, *arguments], os.environ | {"JAXSPEC_HOME": home}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.read(1)
        elapsed = time.perf_counter() - start
        printed += process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return elapsed, printed


def tables(rows: Rows) -> str:
    def line(name: str, row: Row) -> list[str]:
        warm, cells = row["warm_s"], [name, f"{row['cold_s']:.1f}", f"{median(row['warm_s']):.1f}"]
        for peer in (row["llama_cpp_default_s"], row["llama_cpp_s"]):
            cells += [f"{median(peer):.1f}", paired_cell(warm, peer)]
        return [*cells, paired_cell(warm, row["import_s"])]

    header = ["File", "Cold, s", "Warm, s", "llama.cpp, s", "Warm, over that", "At its best, s", "Warm, over that"]
    header.append("Warm, over `import jax, flax.nnx`")
    return markdown_table(header, (line(name, row) for name, row in rows.items()))
