"""What lookup gains from an agent's earlier answers. Each errand is a new conversation: a call, and then a reply."""

import argparse
import json
from collections.abc import Iterator

import jaxspec
from benchmarks import common
from benchmarks.common import Row, Rows
from benchmarks.files import GRANITE_FILE
from benchmarks.parcel_desk import ERRANDS, ROLE, TOOLS, errand

LOOPS = 20


def loop(engine: jaxspec.Engine, number: int, tokens: int) -> dict[str, int]:
    messages = [{"role": "system", "content": ROLE}, {"role": "user", "content": errand(number, 0)}]
    options = {"tools": TOOLS, "temperature": 0, "max_tokens": tokens}
    call = engine.generate(messages, tool_choice="required", **options)
    outcome = {"role": "tool", "content": json.dumps({"status": "done", "reference": 100 + number})}
    reply = engine.generate([*messages, call.as_message(), outcome], **options)
    return {key: getattr(call.stats, key) + getattr(reply.stats, key) for key in ("rounds", "accepted")}


def measure(arguments: argparse.Namespace, stored: Rows) -> Iterator[tuple[str, Row]]:
    for path in common.chosen_files(arguments, [GRANITE_FILE]):
        engine, agents = common.load(path, "ngram", arguments.threads), []
        for first in range(len(ERRANDS)):  # So every kind of errand is once the first, and once the last.
            engine.reset()
            agents.append([loop(engine, first + number, arguments.tokens) for number in range(LOOPS)])
        yield path.stem, {"file": path.stem, "agents": agents, "settings": common.engine_settings(engine)}


def tables(rows: Rows) -> str:
    def cells(row: Row) -> list[object]:
        ends = [[agent[index] for agent in row["agents"]] for index in (0, -1)]
        first, last = (1 + sum(x["accepted"] for x in loops) / sum(x["rounds"] for x in loops) for loops in ends)
        return [row["file"], f"{first:.2f}", f"{last:.2f}", f"{last / first:.2f}"]

    header = ["File", "Tokens a round, first loop", f"Loop {LOOPS}", "Ratio"]
    return common.markdown_table(header, map(cells, rows.values()))
