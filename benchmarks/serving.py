"""`jaxspec serve` against ik_llama.cpp's server and the command line, and tool calls with and without drafts."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import jsonschema

from benchmarks.common import (
    Row,
    Rows,
    all_workloads,
    engine_settings,
    let_threads_idle,
    load,
    markdown_table,
    model_file,
    paired_cell,
)
from benchmarks.files import SMALL_FILE, TARGET_FILE
from benchmarks.ik_peer import CONTEXT, IK_ALONE, IK_WITH_MODEL, IkServer, ik_version, setting_flags
from benchmarks.local_server import LocalServer
from benchmarks.parcel_desk import FUNCTIONS, ROLE, TOOLS, errand
from jaxspec.measuring import replay
from jaxspec.measuring.comparison import alternating_order
from jaxspec.text.schemas import arguments_schema

CLIENTS, REPEATS, TURNS = 4, 3, 10
IK_SETTINGS = (IK_ALONE[0], IK_ALONE[1], IK_ALONE[3], IK_WITH_MODEL[1])

# Takes the number of the repeat, so that no prompt comes twice, and gives a rate.
Workload = Callable[[int], float]


def target_file(arguments: argparse.Namespace) -> Path:
    return model_file(arguments, arguments.target or TARGET_FILE)


def four_clients(ask: Callable[[list[int]], int], prompts: list[list[int]], repeat: int) -> float:
    """Tokens a second over two requests a client, prefill included."""
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        tokens = sum(pool.map(ask, prompts[repeat :: REPEATS + 1][: 2 * CLIENTS]))
    return tokens / (time.perf_counter() - start)


def tool_loop(call: Callable[[list[Any]], dict[str, Any]], repeat: int) -> float:
    """Turns a second. Each engine's own calls go into its history."""
    messages: list[Any] = [{"role": "system", "content": f"{repeat}. {ROLE}"}]
    start = time.perf_counter()
    for turn in range(TURNS):
        messages.append({"role": "user", "content": errand(turn, repeat)})
        messages.append({"role": "assistant", "content": "", "tool_calls": [{"function": call(messages)}]})
        messages.append({"role": "tool", "content": json.dumps({"status": "done", "reference": 100 * repeat + turn})})
    return TURNS / (time.perf_counter() - start)


def our_workload(case: str, server: LocalServer, prompts: list[list[int]], tokens: int) -> Workload:
    def ask(ids: list[int]) -> int:
        return server.post("/v1/completions", prompt=ids, max_tokens=tokens, temperature=0)["usage"][
            "completion_tokens"
        ]

    def call(messages: list[Any]) -> dict[str, Any]:
        options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=tokens, **options)
        return reply["choices"][0]["message"]["tool_calls"][0]["function"]

    return partial(four_clients, ask, prompts) if case == "four clients" else partial(tool_loop, call)


def their_workload(case: str, server: IkServer, engine: Any, prompts: list[list[int]], tokens: int) -> Workload:
    """It gets the token ids of our prompt, and our call as a schema."""
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": each["name"]}, "arguments": each["parameters"]},
            "required": ["name", "arguments"],
        }
        for each in FUNCTIONS
    ]

    def ask(ids: list[int]) -> int:
        return server.post_completion(ids, tokens, cache_prompt=True)["timings"]["predicted_n"]

    def call(messages: list[Any]) -> dict[str, Any]:
        ids = engine.tokenizer.encode_chat(messages, TOOLS)
        return json.loads(
            server.post_completion(ids, tokens, cache_prompt=True, json_schema={"anyOf": calls})["content"]
        )

    server.start()
    return partial(four_clients, ask, prompts) if case == "four clients" else partial(tool_loop, call)


def alternate(sides: dict[str, Workload], repeats: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _, repeat, order in alternating_order(sides, 1, repeats):
        for name in order:
            let_threads_idle()
            rates[name].append(sides[name](repeat + 1))
    return rates


def against_ik(
    case: str, arguments: argparse.Namespace, server: LocalServer, engine: Any, prompts: list[list[int]]
) -> Row:
    flags = ("-np", str(CLIENTS), "-c", str(CLIENTS * CONTEXT)) if case == "four clients" else ()

    def theirs(setting: str, servers: ExitStack) -> Workload:
        stages, path = setting_flags(setting, model_file(arguments, SMALL_FILE)), target_file(arguments)
        peer = servers.enter_context(IkServer(arguments.ik_server, path, engine.settings["threads"], [*stages, *flags]))
        return their_workload(case, peer, engine, prompts, arguments.tokens)

    screened: dict[str, float | None] = {}
    for setting in IK_SETTINGS:
        with ExitStack() as servers:
            try:
                screened[setting] = theirs(setting, servers)(0)
            except (RuntimeError, OSError, ValueError):  # It refuses some drafters with several slots.
                screened[setting] = None
    best = max(screened, key=lambda setting: screened[setting] or 0)
    with ExitStack() as servers:
        sides = {"ours": our_workload(case, server, prompts, arguments.tokens), "theirs": theirs(best, servers)}
        rates = alternate(sides, REPEATS)
    return rates | {
        "against": f"ik_llama.cpp, `{best}`",
        "screened": screened,
        "unit": "turns/s" if case == "tool loop" else "tokens/s",
    }


def one_client(arguments: argparse.Namespace, server: LocalServer, engine: Any, prompts: list[list[int]]) -> Row:
    options = {"max_tokens": arguments.tokens, "temperature": 0}

    def streamed(repeat: int) -> float:
        with server.send("/v1/completions", prompt=prompts[-repeat], stream=True, **options) as lines:
            events = [(time.perf_counter(), line) for line in lines if line.startswith(b"data: {")]
        tokens = json.loads(events[-1][1].removeprefix(b"data: "))["timings"]["predicted_n"]
        return (tokens - 1) / (events[-1][0] - events[0][0])

    sides = {"ours": streamed, "theirs": lambda repeat: engine.generate(prompts[-repeat], **options).stats.decode_tok_s}
    return alternate(sides, 7) | {"against": "`generate`", "unit": "tokens/s"}


def tool_calls(arguments: argparse.Namespace, engine: Any) -> Row:
    defaults = {"max_tokens": 256, "temperature": 0.0, "seed": 0}
    requests = replay.read_requests(arguments.tool_prompts, defaults, "required")
    turns, calls = list(replay.replay(requests, engine.with_draft("none"), engine)), []
    for request, turn in zip(requests, turns, strict=True):
        schemas = {tool["function"]["name"]: arguments_schema(tool["function"]) for tool in request.options["tools"]}
        calls += [
            jsonschema.Draft202012Validator(schemas[call["name"]]).is_valid(call["arguments"])
            for call in turn["drafted"]["tool_calls"]
        ]
    summary = replay.by_kind(turns)["all"]
    finished = sum(turn["drafted"]["finish_reason"] == "stop" for turn in turns)
    note = f"{finished} of {len(turns)} finished, {sum(calls)} of {len(calls)} calls valid"
    note += f", {summary['texts_that_differ']} differ"
    return {
        "ours": [summary["drafted_tok_s"]],
        "theirs": [summary["plain_tok_s"]],
        "against": f"no drafts ({note})",
        "unit": "tokens/s",
    }


def measure(arguments: argparse.Namespace, stored: Rows) -> Iterator[tuple[str, Row]]:
    path = target_file(arguments)
    engine = load(path, "auto", arguments.threads)
    engine.warm_up()
    requests = [request for workload in all_workloads(arguments).values() for request in workload]
    prompts = [
        engine.tokenizer.encode_chat(request.messages) for request in requests[: 2 * CLIENTS * (REPEATS + 1) + 8]
    ]
    about = {"file": path.stem, "settings": engine_settings(engine) | {"ik_llama.cpp": ik_version(arguments.ik_server)}}
    command = [sys.executable, "-m", "jaxspec.serve", "--model", str(path), f"--threads={engine.settings['threads']}"]
    with LocalServer([*command, "--disk-cache=off"]) as server:
        server.start()
        cases = {
            case: partial(against_ik, case, arguments, server, engine, prompts)
            for case in ("four clients", "tool loop")
        }
        cases["one client"] = partial(one_client, arguments, server, engine, prompts)
        if arguments.tool_prompts:
            cases["required calls"] = partial(tool_calls, arguments, engine)
        for case in filter(arguments.selects, cases):
            yield f"{path.stem}, {case}", about | {"case": case} | cases[case]()


def tables(rows: Rows) -> str:
    lines = (
        [
            row["file"],
            row["case"],
            row["against"],
            *(f"{median(row[side]):.3g} {row['unit']}" for side in ("ours", "theirs")),
            paired_cell(row["ours"], row["theirs"]),
        ]
        for row in rows.values()
    )
    return markdown_table(["Target", "Case", "Against", "Ours", "Theirs", "Our speed-up"], lines)
