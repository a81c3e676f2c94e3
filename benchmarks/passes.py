"""Single passes, against the last release, llama.cpp and ik_llama.cpp."""

import argparse
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import jaxspec
from benchmarks.cases import RELEASE
from benchmarks.common import (
    IK,
    LLAMA_CPP,
    OURS,
    Row,
    Rows,
    chosen_files,
    engine_settings,
    let_threads_idle,
    markdown_table,
    paired_cell,
)
from benchmarks.files import GRANITE_FILE, SMALL_FILE, SMOLLM3_FILE
from benchmarks.ik_peer import bench_ms, ik_version
from benchmarks.mixture_files import MIXTURES
from benchmarks.release_passes import ReleasePasses
from jaxspec.measuring.comparison import alternating_order
from jaxspec.measuring.passes import PassTimer
from jaxspec.measuring.tables import MISSING

if TYPE_CHECKING:
    from benchmarks.llama_cpp_peer import LlamaCppModel

FILES = (
    SMALL_FILE,
    "SmolLM2-135M-Q4_K_M.gguf",
    "SmolLM2-1.7B-Q8_0.gguf",
    "SmolLM2-1.7B-Q4_K_M.gguf",
    "3B-Q4_0.gguf",
    "3B-Q4_K_M.gguf",
    "3B-Q8_0.gguf",
    "3B-IQ2_S.gguf",
    "3B-IQ3_S.gguf",
    SMOLLM3_FILE,
    GRANITE_FILE,
    *MIXTURES,
)
REPEATS = 3
SAMPLE_MS = 500
CONTEXT = 4608

# Takes a number of passes and gives the time of one, in ms.
Sampler = Callable[[int], float]


class Figure(NamedTuple):
    rows: int
    depth: int  # 0 for a prefill.


FIGURES = {
    "1 row": Figure(rows=1, depth=64),
    "4 rows": Figure(rows=4, depth=64),
    "prefill of 256": Figure(rows=256, depth=0),
    "1 row at 4,096": Figure(rows=1, depth=4096),
}


def measure(arguments: argparse.Namespace, stored: Rows) -> Iterator[tuple[str, Row]]:
    for path in chosen_files(arguments, FILES):
        yield from measure_file(arguments, path)


def measure_file(arguments: argparse.Namespace, path: Path) -> Iterator[tuple[str, Row]]:
    from benchmarks.llama_cpp_peer import LlamaCppModel

    engine = jaxspec.load(str(path), draft="none", context=CONTEXT, threads=arguments.threads)
    settings, model, release = engine_settings(engine), None, None
    with ExitStack() as stack:
        if not os.environ.get("JAXSPEC_ISA"):  # llama.cpp is built for the whole processor.
            model = stack.enter_context(LlamaCppModel(path))
            settings["llama-cpp-python"] = model.version
        if arguments.release:
            release = stack.enter_context(ReleasePasses(arguments.release, path, settings["threads"]))
        if arguments.ik_server:
            settings[IK] = ik_version(arguments.ik_server)
        for label in filter(arguments.selects, FIGURES):
            sides = measure_figure(arguments, path, engine, model, release, FIGURES[label])
            row = {"file": path.stem, "figure": label, "sides": sides, "settings": settings}
            yield f"{path.stem}, {settings['kernels']}, {label}", row


def measure_figure(
    arguments: argparse.Namespace,
    path: Path,
    engine: Any,
    model: "LlamaCppModel | None",
    release: ReleasePasses | None,
    figure: Figure,
) -> dict[str, Row]:
    from benchmarks.llama_cpp_peer import LlamaCppContext

    threads, is_prefill, is_deep = engine.settings["threads"], figure.depth == 0, figure.depth > 64
    timer = PassTimer(engine, depth=figure.depth or 64)
    our_pass = partial(timer.prefill_ms, figure.rows) if is_prefill else timer.of_width(figure.rows)
    # Warms our side up, and says how many passes fill a sample.
    warm_ms = 4 * timer.prefill_ms(figure.rows // 4) if is_prefill else min(our_pass(), our_pass())
    sides: dict[str, dict[str, Sampler]] = {OURS: {"default": partial(median_of, our_pass)}}
    if release and not is_deep:
        release.pass_ms(figure.rows)
        sides[RELEASE] = {"default": partial(median_of, partial(release.pass_ms, figure.rows))}
    with ExitStack() as contexts:
        for setting, flash_attention in {"flash attention": True, "no flash attention": False}.items() if model else ():
            context = contexts.enter_context(LlamaCppContext(model, threads, flash_attention, figure.depth))
            their_pass = partial(context.pass_ms, figure.rows, all_logits=not is_prefill)
            sides.setdefault(LLAMA_CPP, {})[setting] = partial(median_of, their_pass)
        if arguments.ik_bench and (arguments.ik_deep or not is_deep):
            depth = figure.depth if is_deep else 0
            sides[IK] = {
                setting: partial(bench_ms, arguments.ik_bench, path, threads, repack, figure.rows, depth)
                for setting, repack in {"-rtr": True, "no -rtr": False}.items()
            }
        passes = max(math.ceil(SAMPLE_MS / warm_ms), 1 if is_prefill else 5)
        return alternate(sides, passes, arguments.repeats or REPEATS)


def median_of(one_pass: Callable[[], float], passes: int) -> float:
    return median(one_pass() for _ in range(passes))


def alternate(sides: dict[str, dict[str, Sampler]], passes: int, repeats: int) -> dict[str, Row]:
    """The first round tries every setting of each side. Only its fastest runs in the later ones."""
    timed: dict[str, Row] = {}
    for _, _, order in alternating_order(sides, 1, repeats):
        for side in order:
            times = {}
            for setting in [timed[side]["setting"]] if side in timed else sides[side]:
                let_threads_idle()
                times[setting] = sides[side][setting](passes)
            best = min(times, key=times.__getitem__)
            timed.setdefault(side, {"setting": best, "screened_ms": times, "ms": []})["ms"].append(times[best])
    return timed


def tables(rows: Rows) -> str:
    header = ["File", "Kernels", "Pass", "jaxspec, ms"]
    header += [each for peer in (LLAMA_CPP, IK, "The release") for each in (f"{peer}, ms", "Our speed-up")]
    return markdown_table(header, map(cells, rows.values()))


def cells(row: Row) -> list[str]:
    times = {side: timed["ms"] for side, timed in row["sides"].items()}
    line = [row["file"], row["settings"]["kernels"], row["figure"], f"{median(times[OURS]):,.1f}"]
    for theirs in map(times.get, (LLAMA_CPP, IK, RELEASE)):
        line += [f"{median(theirs):,.1f}", paired_cell(theirs, times[OURS])] if theirs else [MISSING, MISSING]
    return line
