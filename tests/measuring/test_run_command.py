import json
import signal
import subprocess
import sys
import time

import pytest

from jaxspec.measuring.results import read_results


def bench_run(model, *flags):
    return [sys.executable, "-m", "jaxspec.bench", "run", "--model", *map(str, (model, *flags))]


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("one two one two one two <b>\nthree four three four\n")
    return path


def test_drafters_are_compared_with_plain_decoding(tiny_model, prompts, tmp_path):
    report = tmp_path / "report.html"
    flags = ["--draft", f"ngram+{tiny_model}", "--draft-tokens", 2, "--max-tokens", 12, "--ignore-eos"]
    flags += ["--temperature", 0.9, "--prompts", prompts, "--repeats", 2, "--report", report, "--json"]
    results = json.loads(subprocess.run(bench_run(tiny_model, *flags), stdout=subprocess.PIPE, check=True).stdout)
    assert results["complete"]
    workload = results["workloads"]["prompts"]
    plain, drafted = workload["summary"].values()
    assert drafted["pairs"] == 4
    assert drafted["identical_text"]
    assert drafted["tokens_per_round"] > plain["tokens_per_round"]
    assert {run["stats"]["cached_tokens"] for trial in workload["trials"] for run in trial["runs"].values()} == {0}
    assert "one two &lt;b&gt;" in report.read_text()


def test_an_interrupted_run_keeps_its_results(tiny_model, prompts, tmp_path):
    output = tmp_path / "results.json"
    flags = ["--draft-tokens", 2, "--max-tokens", 4, "--prompts", prompts, "--repeats", 10**6, "--output", output]
    with subprocess.Popen(bench_run(tiny_model, *flags), stdout=subprocess.PIPE, text=True) as process:
        while not output.exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        printed, _ = process.communicate()
    results = read_results(output)
    assert not results["complete"]
    assert f"prompts ({len(results['workloads']['prompts']['trials'])} pairs)" in printed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompts", "{folder}/broken.jsonl"], "line 2"),
        (["--repeats", "0"], "--repeats"),
        (["--report", "{folder}/absent/report.html"], "Cannot write"),
        (["--prompts", "{folder}/broken.jsonl", "--output", "{folder}/broken.jsonl"], "same file"),
    ],
)
def test_bad_input_is_named_before_a_model_loads(tmp_path, flags, cause):
    (tmp_path / "broken.jsonl").write_text('{"prompt": "fine"}\n{"prompt": \n')
    command = bench_run(tmp_path / "absent.gguf", *(flag.format(folder=tmp_path) for flag in flags))
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 2
    assert cause in outcome.stderr
    assert "Traceback" not in outcome.stderr
