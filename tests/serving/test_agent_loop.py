"""The example's loop on a real model, and its recording replayed."""

import json
import subprocess
import sys

from jaxspec.measuring.replay import print_report
from tests.support.servers import serving

MODEL = ("HuggingFaceTB/SmolLM2-135M-Instruct", "--quantize", "q8_0")


def run(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def test_the_example_and_its_replay(tmp_path, monkeypatch, capsys):
    record = tmp_path / "requests.jsonl"
    with serving(*MODEL, "--draft", "none") as server:
        outcome = run("examples/agent_loop.py", "--url", f"{server.url}/v1", "--record", record)
    assert outcome.stdout.startswith('count_stock({"fruit": "'), outcome.stderr

    outcome = run("-m", "jaxspec.bench", "replay", record, "--model", *MODEL, "--draft-tokens", 8, "--json")
    report = json.loads(outcome.stdout)
    kinds = report["kinds"]
    assert kinds["all"]["turns"] == len(record.read_text().splitlines()) > 1
    assert kinds["all"]["texts_that_differ"] == 0 and kinds["tool call"]["tokens_per_round"] > 2

    monkeypatch.setenv("COLUMNS", "80")
    print_report(report["turns"])
    table = capsys.readouterr().out
    assert "Speed-up" in table and "…" not in table and "No tool call differs." in table


def test_a_bad_record_is_named_before_the_model_loads(tmp_path):
    (record := tmp_path / "requests.jsonl").write_text('{"prompt": "Hi"}\n\n{"prompt": "Hi", "temperature": "hot"}\n')
    outcome = run("-m", "jaxspec.bench", "replay", record, "--model", "absent.gguf")
    assert outcome.returncode == 2 and "line 3: temperature is invalid" in outcome.stderr
