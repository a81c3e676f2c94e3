"""What a day with the server costs: several models, sleep, an editor's keystrokes, grammars and DRY."""

import argparse
import functools
import itertools
import json
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from benchmarks import common
from benchmarks.common import Row, Rows
from benchmarks.files import GRANITE_FILE, SMALL_FILE, SMOLLM3_FILE
from benchmarks.local_server import LocalServer

PAIRS = 10
SENTENCES = "root ::= sentence+\nsentence ::= [A-Z] [^.!?\\n]* [.!?] [ \\n]+"
Sides = Mapping[str, Callable[[int], dict[str, float]]]


def in_turns(sides: Sides, pairs: int) -> dict[str, list[dict[str, float]]]:
    """Each side is given the number of the turn. The first turn only warms up."""
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for turn in range(pairs + 1):
        for name in list(sides)[:: 1 if turn % 2 else -1]:
            common.let_threads_idle()
            samples[name].append(sides[name](turn))
    return {name: each[1:] for name, each in samples.items()}


def our_server(*flags: object) -> LocalServer:
    server = LocalServer([sys.executable, "-m", "jaxspec.serve", "--disk-cache", "off", *map(str, flags)])
    server.start()
    return server


def streamed(server: LocalServer, messages: Any, **fields: Any) -> dict[str, float]:
    body = {"messages": messages, "stream": True, "temperature": 0, "reasoning_effort": "none", "cache_prompt": False}
    start = time.perf_counter()
    with server.send("/v1/chat/completions", **body | fields) as reply:
        events = [(time.perf_counter(), json.loads(line[6:])) for line in reply if line.startswith(b"data: {")]
    timings, first = events[-1][1]["timings"], 1000 * (events[0][0] - start)
    per_token = 1000 * (events[-1][0] - events[0][0]) / max(timings["predicted_n"] - 1, 1)
    return {"ms": per_token, "first_ms": first, "beside_the_prompt_ms": first - timings["prompt_ms"]}


def questions(arguments: argparse.Namespace) -> list[Any]:
    requests = next(iter(common.all_workloads(arguments).values()))
    return [request.messages for request in itertools.islice(itertools.cycle(requests[::-1]), 64)]


def several(arguments: argparse.Namespace, pairs: int) -> Row:
    model, other = (common.model_file(arguments, name) for name in (GRANITE_FILE, SMALL_FILE))
    with our_server("-m", model, "-m", other) as router, our_server("-m", model) as single:
        asked = questions(arguments)
        sides = {"ours": router, "theirs": single}
        return in_turns(
            {name: lambda turn, each=each: streamed(each, asked[turn], max_tokens=64) for name, each in sides.items()},
            pairs,
        )


def waking(arguments: argparse.Namespace, pairs: int) -> Row:
    model = common.model_file(arguments, SMOLLM3_FILE)

    def woken(_: int) -> dict[str, float]:
        first = streamed(server, [{"role": "user", "content": "Hello"}], max_tokens=1)["first_ms"]
        while front.children():
            time.sleep(0.05)
        return {"ms": first, "asleep_mb": front.memory_info().rss / 1e6}

    def started(_: int) -> dict[str, float]:
        flags = ["Hello", "-m", str(model), "-n", "1", "--reasoning", "off", "--disk-cache", "off"]
        start, pipes = (
            time.perf_counter(),
            {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "stdout": subprocess.PIPE},
        )
        with subprocess.Popen([sys.executable, "-m", "jaxspec.generate", *flags], **pipes) as process:
            process.stdout.read(1)
            return {"ms": 1000 * (time.perf_counter() - start)}

    with our_server("-m", model, "--sleep-idle-seconds", 0.1) as server:
        front = psutil.Process(server.process.pid)
        return in_turns({"ours": woken, "theirs": started}, pairs)


def keystroke(arguments: argparse.Namespace, pairs: int) -> Row:
    """llama.vim's windows, of 256 lines before and 64 after. ik_llama.cpp's /infill reads no token of Granite, so it
    gets the same prompt in llama.cpp's order through /completion."""
    model, lines = common.model_file(arguments, GRANITE_FILE), Path(shlex.__file__).read_text().splitlines(True)[:300]
    at = next(at for at in range(200, 300) if len(lines[at].strip()) > 2 * PAIRS + 8)
    settings = {"n_predict": 16, "temperature": 0, "cache_prompt": True}

    def complete(server: LocalServer, turn: int) -> dict[str, float]:
        prefix = "".join(lines[:at]) + lines[at][: len(lines[at]) - len(lines[at].lstrip()) + 2 + turn]
        suffix, start = "\n" + "".join(lines[at + 1 : at + 65]), time.perf_counter()
        if server is ours:
            reply = server.post("/infill", input_prefix=prefix, input_suffix=suffix, **settings)
        else:
            reply = server.post(
                "/completion", prompt=f"<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>", **settings
            )
        return {"ms": 1000 * (time.perf_counter() - start), "read": reply["timings"]["prompt_n"]}

    flags = ["-m", str(model), "-c", "8192", "-rtr", "-t", str(psutil.cpu_count(logical=False))]
    with our_server("-m", model) as ours, LocalServer([str(arguments.ik_server), *flags]) as peer:
        peer.start()
        return in_turns({"ours": functools.partial(complete, ours), "theirs": functools.partial(complete, peer)}, pairs)


def with_options(options: dict[str, Any], arguments: argparse.Namespace, pairs: int) -> Row:
    """The texts differ, and so does what drafts would gain. So there are none."""
    engine, asked = (
        common.load(common.model_file(arguments, GRANITE_FILE), "none", arguments.threads),
        questions(arguments),
    )

    def answer(turn: int, **more: Any) -> dict[str, float]:
        return {"ms": 1000 / engine.generate(asked[turn], max_tokens=48, seed=turn, **more).stats.decode_tok_s}

    return in_turns({"ours": functools.partial(answer, **options), "theirs": answer}, pairs)


CASES = {
    "several models, against one": several,
    "waking, against generate": waking,
    "a keystroke, against ik_llama.cpp": keystroke,
    "GBNF, against none": functools.partial(with_options, {"grammar": SENTENCES}),
    "DRY, against none": functools.partial(with_options, {"dry_multiplier": 0.8}),
}


def measure(arguments: argparse.Namespace, stored: Rows) -> Iterator[tuple[str, Row]]:
    for name in filter(arguments.selects, CASES):
        if arguments.ik_server or CASES[name] is not keystroke:
            yield name, CASES[name](arguments, arguments.repeats or PAIRS)


def tables(rows: Rows) -> str:
    def cells(name: str, row: Row) -> list[object]:
        ours, theirs = ([each["ms"] for each in row[side]] for side in ("ours", "theirs"))
        others = [
            f"{side} {key} {statistics.median(each[key] for each in row[side]):,.1f}"
            for side in ("ours", "theirs")
            for key in row[side][0]
            if key != "ms"
        ]
        times = (f"{statistics.median(each):,.1f}" for each in (ours, theirs))
        return [name, len(ours), *times, common.paired_cell(theirs, ours), "; ".join(others)]

    header = ["Case", "Pairs", "Ours, ms", "The other, ms", "Our speed-up", "Other medians"]
    return common.markdown_table(header, itertools.starmap(cells, rows.items()))
