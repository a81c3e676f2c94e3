"""`jaxspec generate` and `jaxspec bench`, as a new user meets them."""

import functools
import json
import os
import queue
import re
import shlex
import signal
import threading
import tomllib
from pathlib import Path

import pytest

import jaxspec
from jaxspec import cpu_kernels
from jaxspec.cli.bench import profile
from jaxspec.errors import InputError
from jaxspec.measuring import timing

SAMPLING = {"seed": 1, "max_tokens": 30, "ignore_eos": True}
FLAGS = ["--seed", 1, "--max-tokens", 30, "--ignore-eos"]
CLOSING_LINE = r"\d+ tokens, [\d.]+ a round, [\d.]+ a second; first token in \d+ ms; peak memory \d+ MB \(native\)\n"


@pytest.fixture
def generate(command, tiny_model):
    def run(*arguments, **options):
        ended = command("generate", "--model", tiny_model, *FLAGS, *arguments, **options)
        assert ended.status == 0, ended.err
        return ended

    return run


@pytest.fixture
def endless(endless_model):
    return ["-m", "jaxspec.generate", "--model", endless_model, "--context", 2**18, "--draft", "none", "--ignore-eos"]


def test_text_on_stdout_and_one_closing_line_on_stderr(generate, engine):
    _, out, err = generate("Hello")
    assert out == engine.generate("Hello", **SAMPLING).text + "\n"
    assert re.fullmatch(rf"(.* \.\.\.\n)*{CLOSING_LINE}", err)


def test_json(generate, engine):
    result = json.loads(generate("Hello", "--json").out)
    expected = engine.generate("Hello", **SAMPLING)
    assert (result["text"], result["token_ids"], result["finish_reason"]) == (
        expected.text,
        expected.token_ids,
        "length",
    )
    stats = result["stats"]
    assert (stats["backend"], stats["devices"], stats["prompt_tokens"]) == ("native", 1, expected.stats.prompt_tokens)
    assert stats["rounds"] + stats["accepted"] == 29 and stats["accepted"] <= stats["drafted"]
    assert stats["tokens_per_round"] == 29 / stats["rounds"]
    assert stats["weight_bytes_per_device"] == engine.memory["weights"]
    for name in ("ttft_ms", "prefill_tok_s", "decode_tok_s", "peak_memory_mb", "compile_ms"):
        assert stats[name] > 0


def test_flags_mirror_the_keyword_arguments(generate, tiny_model):
    loading = {"quantize": "q4_0", "kv_type": "q8_0", "context": 100, "threads": 1, "draft_tokens": 3}
    sampling = {
        "temperature": 1.3,
        "top_k": 50,
        "top_p": 0.9,
        "min_p": 0.02,
        "repeat_penalty": 1.4,
        "system": "Be brief.",
    }
    flags = [word for name, value in (loading | sampling).items() for word in ("--" + name.replace("_", "-"), value)]
    result = json.loads(generate("Hello", *flags, "--draft", "ngram", "--draft", tiny_model, "--json").out)
    expected = jaxspec.load(tiny_model, "none", **loading).generate("Hello", **SAMPLING, **sampling)
    assert result["token_ids"] == expected.token_ids
    assert len(result["stats"]["drafted_by_position"]) == 3


def test_a_schema_that_was_pasted_with_its_fence(command, tiny_model, tmp_path):
    (schema := tmp_path / "schema.json").write_text('```json\n{"enum": ["£20"]}\n```\n', encoding="utf-16")
    assert command("generate", "Hi", "-m", tiny_model, "--draft", "none", "--json-schema", schema).out == '"£20"\n'


def test_a_grammar_file_is_followed_and_an_empty_one_is_refused(command, tiny_model, tmp_path):
    (grammar := tmp_path / "price.gbnf").write_text('root ::= "£20"\r\n', encoding="utf-16")
    flags = "Hi", "-m", tiny_model, "--draft", "none", "--grammar-file", grammar
    assert command("generate", *flags).out == "£20\n"
    grammar.write_text("")
    refused = command("generate", *flags)
    assert refused.status == 2 and "price.gbnf is empty" in refused.err


def test_show_drafts_colours_the_accepted_tokens_and_changes_no_text(generate, engine, tiny_model):
    flags = "Hello", "--draft", tiny_model, "--draft-precision", "exact", "--draft-tokens", 3
    out = generate(*flags, "--show-drafts").out
    assert re.sub("\x1b\\[(32|0)m", "", out) == engine.generate("Hello", **SAMPLING).text + "\n"
    coloured = "".join(re.findall("\x1b\\[32m(.*?)\x1b\\[0m", out, re.DOTALL))
    assert 0.4 < len(coloured) / len(engine.generate("Hello", **SAMPLING).text) < 0.95


def test_a_prediction_is_read_from_its_file(generate, command, tmp_path):
    flags = "Hello", "--json", "--json-schema", '{"type": "string", "pattern": "^[qzxj]{60}$"}', "--draft-tokens", 16
    alone = json.loads(generate(*flags).out)
    (path := tmp_path / "last.txt").write_text(alone["text"])
    helped = json.loads(generate(*flags, "--prediction", path).out)
    assert helped["token_ids"] == alone["token_ids"] and helped["stats"]["rounds"] < alone["stats"]["rounds"] / 2
    missing = command("generate", "Hello", "--prediction", tmp_path / "missing.txt")
    assert missing.status == 2 and "missing.txt" in missing.err


def test_raw_and_stop(generate, engine):
    text = engine.generate("Hello", raw=True, **SAMPLING).text
    stop = re.search("[a-z]", text[5:])[0]
    assert generate("Hello", "--raw", "--stop", "unsaid", "--stop", stop).out == text.partition(stop)[0] + "\n"


@pytest.mark.parametrize(
    ("arguments", "data", "prompt"),
    [
        ([], "Caf\u00e9\nau lait\n".encode(), "Caf\u00e9\nau lait"),
        (["-"], b"\xef\xbb\xbfone\r\ntwo\r\n", "one\ntwo"),
        ([], b"caf\xe9", "caf\u00e9"),
        ([], "\u00a320 or \u20ac22?".encode("utf-16"), "\u00a320 or \u20ac22?"),
        (["Review this"], b"-old\n+new\n", "Review this\n\n-old\n+new"),
        (["-p", "Review this", "-"], b" indented\n", "Review this\n\n indented"),
    ],
)
def test_prompt_from_stdin(generate, engine, arguments, data, prompt):
    assert generate(*arguments, stdin=data).out == engine.generate(prompt, **SAMPLING).text + "\n"


def test_a_prompt_a_file_and_a_pipe_are_joined(generate, engine, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"caf\xe9\r\n")
    out = generate("Compare", "-f", tmp_path / "notes.txt", stdin=b"tea").out
    assert out == engine.generate("Compare\n\ncaf\u00e9\n\ntea", **SAMPLING).text + "\n"


@pytest.mark.parametrize("early", ["", "early "])
def test_a_slow_pipe_is_waited_for_and_the_wait_explained(generate, engine, monkeypatch, early):
    reading, writing = os.pipe()
    os.write(writing, early.encode())
    said = queue.Queue()

    def write_once_told():
        with open(writing, "w") as pipe:
            if "</dev/null" in said.get(timeout=60):
                pipe.write("late")

    monkeypatch.setattr("jaxspec.generate._QUIET_SECONDS", 0)
    monkeypatch.setattr("jaxspec.generate.notices.warning", lambda text, *_: said.put(text))
    threading.Thread(target=write_once_told).start()
    with open(reading) as pipe:
        assert generate("Hello", stdin=pipe).out == engine.generate(f"Hello\n\n{early}late", **SAMPLING).text + "\n"


def test_a_stdin_that_cannot_be_read_is_no_input(generate, engine):
    with open(os.open(os.devnull, os.O_WRONLY)) as as_under_nohup:
        assert generate("Hello", stdin=as_under_nohup).out == engine.generate("Hello", **SAMPLING).text + "\n"


def test_every_unusable_prompt_is_named_before_any_runs(command, tiny_model, tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("\n".join(["Short", "~" * 2000, "", "Short", *["~" * 3000] * 11]))
    status, out, err = command("generate", "--model", tiny_model, "--prompts", path)
    assert (status, out) == (2, "")
    assert re.findall(r"prompts.txt, line (\d+): The prompt has", err) == ["2", *map(str, range(5, 14))]
    assert err.endswith("2 more cannot be used either, at lines 14, 15.\n")
    path.write_text('{"prompt": "a"}\n{"text": "b"}\n{"prompt"\n')
    assert re.findall(r"line (\d+)", command("generate", "--model", "absent", "--prompts", path).err) == ["2", "3"]


def test_a_prompt_that_is_refused_before_its_end_is_told_of_a_larger_context(command, endless_model):
    err = command("generate", "~" * 3000, "--model", endless_model, "--context", 64, "--draft", "none").err
    assert re.search(r"has at least [\d,]+ tokens.*raise --context \(up to 262,144\)", err)


def test_an_answer_that_fills_the_context_is_said_to_be_cut(command, tiny_model):
    err = command("generate", "Hello", "--model", tiny_model, "--ignore-eos", "--no-stats").err
    assert "cut at the end of the context, which holds 1,024 tokens" in err and "a round" not in err
    assert "--context" not in err  # The model has no more.


def test_prompts_file_gives_one_object_a_line(generate, engine, tmp_path):
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    lines = generate("--prompts", tmp_path / "prompts.txt", "--json").out.splitlines()
    assert [json.loads(line)["text"] for line in lines] == [engine.generate(p, **SAMPLING).text for p in ("One", "Two")]


def test_a_rows_own_settings_come_before_the_flags_and_its_id_is_kept(generate, engine, tmp_path):
    own = {"max_tokens": 3, "temperature": 1.5, "seed": 7}
    only_yes = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes"]}}}
    rows = [
        {
            "custom_id": "a",
            "url": "/v1/chat/completions",
            "body": {"messages": [{"role": "user", "content": "One"}]} | own,
        },
        {"id": 0, "prompt": "Two", "response_format": only_yes, "n": 2},
        {"prompt": "Three", "source": "a column of the data set's", "reasoning": "Its answer's own.", "prediction": 1},
    ]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, out, err = generate("--prompts", path, "--json")
    first, second, again, third = map(json.loads, out.splitlines())
    assert (first["id"], first["custom_id"]) == ("a", "a")
    assert first["token_ids"] == engine.generate("One", **SAMPLING | own).token_ids
    assert [(each["id"], each["text"]) for each in (second, again)] == [(0, '"yes"')] * 2
    assert "id" not in third and third["token_ids"] == engine.generate("Three", **SAMPLING).token_ids
    assert "was cut" not in err and "source" not in err

    (path := tmp_path / "rows.csv").write_text("ID;Prompt;Max Tokens;temperature;seed;stop\n007;One;3.0;1,5;7;12345\n")
    _, out, err = generate("--prompts", path)
    assert out == first["text"] + "\n" and "id: 007\n" in err


def test_a_rows_setting_that_cannot_be_honoured_is_named_by_its_line(command, tmp_path):
    faults = [{"temperature": "hot"}, {"mirostat": 2}, {"logprobs": True}, {"response_format": {"type": "yaml"}}]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": "a"} | each) for each in faults))
    lines = command("generate", "--model", "absent", "--prompts", path).err.splitlines()
    for number, (line, [name]) in enumerate(zip(lines, faults, strict=True), 1):
        assert re.search(f"line {number}: .*{name}", line)


def test_a_word_that_may_be_a_model_is_not_guessed_at(command, tiny_model, tmp_path, monkeypatch):
    def load(model, *_, **__):
        raise InputError("Loading.")

    monkeypatch.setattr(jaxspec, "load", load)
    (spaced := tmp_path / "my model.gguf").touch()
    for word in ("tuned.gguf", "owner/repo:Q4_K_M", spaced, tiny_model):
        status, _, err = command("generate", word)
        quoted = shlex.quote(str(word))
        assert status == 2 and f"generate --model {quoted} " in err and f"generate -p {quoted}\n" in err
    for words in (["-p", "tuned.gguf"], ["tuned.gguf", "-m", "other"], ["What is a .gguf"], ["tests"], ["a/" * 5000]):
        assert command("generate", *words).err == "jaxspec: Loading.\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import jaxspec"],
        ["-m", "jaxspec", "--help"],
        ["-m", "jaxspec.generate", "--help"],
        ["-m", "jaxspec.bench", "run", "--help"],
    ],
)
def test_import_and_help_load_nothing_heavy(start, arguments):
    child = start("-X", "importtime", *arguments, text=True)
    out, err = child.communicate()
    imported = {line.split("|")[-1].strip().partition(".")[0] for line in err.splitlines()}
    assert child.returncode == 0 and "jaxspec" in imported and ("usage:" in out or "-c" in arguments)
    assert not imported & {"jax", "jaxlib", "flax", "numpy", "tokenizers", "huggingface_hub", "jinja2", "rich"}
    assert not imported & {"prompt_toolkit", "pydantic"}


def test_no_command_lists_the_commands_and_version_is_the_project_s(start):
    bare = start("-m", "jaxspec", text=True)
    assert "Answer a prompt" in bare.communicate()[1] and bare.returncode == 2
    stated = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    assert start("-m", "jaxspec", "--version", text=True).communicate()[0] == f"jaxspec {stated}\n"


def test_text_streams_and_a_closed_pipe_ends_quietly(start, endless):
    child = start(*endless, "Hello", variables={"PYTHONIOENCODING": "ascii"})
    assert len(child.stdout.read(200)) == 200
    child.stdout.close()
    assert re.fullmatch(rb"(.* \.\.\.\n)*", child.stderr.read())
    assert child.wait() == 0


def test_ctrl_c_outside_a_chat_ends_quietly(start, endless):
    child = start(*endless, "Hello")
    child.stdout.read(200)
    child.send_signal(signal.SIGINT)
    assert b"Traceback" not in child.communicate()[1]
    assert child.returncode == 130


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_full_disk_is_reported(start, tiny_model):
    with open("/dev/full", "w") as full:
        child = start("-m", "jaxspec", "generate", "Hello", "--model", tiny_model, *FLAGS, stdout=full, text=True)
    assert re.fullmatch(r"(.* \.\.\.\n)*jaxspec: .*No space left on device.*\n", child.communicate()[1])
    assert child.returncode == 1


def test_bench_steps(command, tiny_model, monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0)
    figures = json.loads(command("bench", "steps", "--model", tiny_model, "--depth", 40, "--json").out)
    assert all(figures[f"{name}_ms"] > 0 for name in ("width_1", "width_2", "width_4", "width_8", "prefill_256"))
    assert (figures["depth"], figures["settings"]["backend"]) == (40, "native")
    assert re.search(r"width 8 +[\d.]+ ms", command("bench", "steps", "--model", tiny_model).out)


def test_bench_profile(command, tiny_model, monkeypatch):
    monkeypatch.setattr(profile, "_SECONDS", 0)
    monkeypatch.setattr(cpu_kernels, "read_bandwidth", functools.partial(cpu_kernels.read_bandwidth, 1 << 24))
    report = json.loads(command("bench", "profile", "--model", tiny_model, "--json").out)
    assert set(report["passes"]) == {"round", "1 row", "4 rows", "8 rows", "prefill 256"}
    assert min(report["read_bandwidth"], report["int8_peak"], report["float_peak"]) > 0
    one, eight = (report["passes"][name]["work"] for name in ("1 row", "8 rows"))
    assert eight["bytes"] == pytest.approx(one["bytes"], rel=0.05)
    assert eight["int8_products"] == 8 * one["int8_products"]
    assert eight["float_products"] == pytest.approx(8 * one["float_products"], rel=0.05)
    for column in report["passes"].values():
        assert {"qkv", "attention", "mlp up", "mlp down", "logits"} <= set(column["shares"])
        assert all(0 <= share <= 1 for share in column["shares"].values()) and column["bandwidth_share"] > 0
    assert re.search(r"attention.*%", command("bench", "profile", "--model", tiny_model).out)
