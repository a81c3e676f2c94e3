"""`generate --prompts FILE --out FILE`."""

import json

import pytest

from jaxspec.cli.batch_file import BatchFile


@pytest.fixture
def batch(command, tiny_model, tmp_path):
    rows = [{"id": "é", "prompt": "One"}, {"prompt": "Two", "n": 2}, {"custom_id": 7, "prompt": "Three"}]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["-m", tiny_model, "--draft", "none", "-n", 5, "--prompts", tmp_path / "prompts.jsonl"]
    return lambda out, seed=1: command("generate", *flags, "--seed", seed, "--out", out)


def test_a_run_goes_on_after_a_kill_at_any_byte(batch, tmp_path):
    out = tmp_path / "out.jsonl"
    assert batch(out).status == 0
    whole = out.read_bytes()
    lines = list(map(json.loads, whole.splitlines()))
    assert [(each.get("id"), each["line"], each["choice"]) for each in lines] == [
        ("é", 1, 0),
        (None, 2, 0),
        (None, 2, 1),
        (7, 3, 0),
    ]
    starts = [line[: line.index(b'"text"')] for line in whole.splitlines()]
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size])
        (file := BatchFile(out, starts)).close()
        assert out.read_bytes() == whole[: whole.rfind(b"\n", 0, size) + 1] and file.done == whole[:size].count(b"\n")
    for size in (9, len(whole) * 5 // 8, len(whole)):
        out.write_bytes(whole[:size])
        assert batch(out).status == 0 and out.read_bytes() == whole


def test_another_file_is_left_alone(batch, tmp_path):
    batch(out := tmp_path / "out.jsonl")
    (notes := tmp_path / "notes.txt").write_text("No line end")
    for path in (out, notes, tmp_path / "prompts.jsonl"):
        before, ended = path.read_bytes(), batch(path, seed=2)
        assert ended.status == 2 and f"{path} belongs to other prompts" in ended.err and path.read_bytes() == before
