"""Prefixes that survive a restart. A new engine stands for a new process, except in one test."""

import errno
import json
import os
import shutil
import stat
import time

import numpy as np
import pytest

import jaxspec
from jaxspec.cli import main
from jaxspec.engine import disk_cache, stored_prefixes
from jaxspec.engine.disk_cache import DiskCache
from jaxspec.engine.prompt import digest
from tests.support.checkpoints import VOCABULARY_SIZE
from tests.support.commands import succeeding
from tests.support.drafters import outcome
from tests.support.families import edit_tensors, family_folder
from tests.support.heads import write_eagle3

TEXT = np.random.default_rng(2).integers(3, VOCABULARY_SIZE, size=500).tolist()
SAMPLED = {"temperature": 0.9, "seed": 3, "ignore_eos": True, "max_tokens": 40}


@pytest.fixture(autouse=True)
def folder(pytestconfig, monkeypatch):
    monkeypatch.setattr(stored_prefixes, "WORTH_STORING", 1e-9)
    return pytestconfig.jaxspec_home / "prefixes"


def restarted(model, prompt=TEXT, draft="none", sampling=SAMPLED, **options):
    engine = jaxspec.load(model, draft, draft_tokens=4, **options)
    result = engine.generate(prompt, **sampling)
    if stored := engine.take_session().stored:
        stored.disk.flush()
    return result


@pytest.mark.parametrize(
    ("family", "draft", "options"),
    [
        ("llama", "none", {}),
        ("llama", "itself", {}),
        ("llama", "head", {}),
        ("llama", "ngram", {"kv_type": "q8_0"}),
        ("gpt_oss", "head", {}),
        ("qwen3_5_text", "none", {}),
        ("qwen3_5_text", "head", {}),
        ("gemma4_text", "itself", {}),
        ("lfm2", "ngram", {}),
        ("glm4_moe_lite", "ngram", {}),
    ],
)
def test_the_same_text_and_drafts_after_a_restart(tiny_model, tmp_path, family, draft, options):
    model = tiny_model if family == "llama" else family_folder(family)
    if draft == "head":
        write_eagle3(tmp_path, model, [0, 1, 1], outputs=384)
    draft = {"head": tmp_path, "itself": model}.get(draft, draft)
    cold, warm = (restarted(model, TEXT, draft, **options) for _ in range(2))
    assert (cold.stats.cached_tokens, warm.stats.cached_tokens) == (0, 480)
    assert (outcome(warm), warm.stats.accepted_by_position) == (outcome(cold), cold.stats.accepted_by_position)
    other = [*TEXT[:470], *TEXT[:60]]
    warm, cold = (restarted(model, other, draft, disk_cache=size, **options) for size in (None, "off"))
    assert (warm.stats.cached_tokens, outcome(warm)) == (448, outcome(cold))


def test_another_process_finds_it(tiny_model):
    expected = restarted(tiny_model)
    script = f"import jaxspec; r = jaxspec.load({str(tiny_model)!r}, 'none').generate({TEXT}, **{SAMPLED})"
    found = succeeding("-c", f"{script}; print([r.stats.cached_tokens, r.token_ids])")
    assert json.loads(found) == [480, expected.token_ids]


def test_a_page_is_written_once_and_privately_with_no_tokens(tiny_model, folder):
    restarted(tiny_model)
    before = {path: path.stat().st_ino for path in folder.iterdir()}
    restarted(tiny_model, [*TEXT[:330], *TEXT[:70]], "ngram")
    assert len(before) == 15 and len(list(folder.iterdir())) == 15 + 2
    assert before == {path: path.stat().st_ino for path in before}
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *before)} == {0o700, 0o600}
    assert not any(np.array(TEXT[:4], "<u4").tobytes() in path.read_bytes() for path in before)


def test_what_is_not_stored(tiny_model, folder, monkeypatch):
    restarted(tiny_model, disk_cache="off")
    restarted(tiny_model, sampling=SAMPLED | {"cache_prompt": False})
    monkeypatch.setattr(stored_prefixes, "WORTH_STORING", 1000)
    restarted(tiny_model)
    assert not list(folder.glob("*"))


def test_what_is_never_reused(tiny_model, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    restarted(model)
    results = [restarted(model, kv_type="f32"), restarted(model, sampling=SAMPLED | {"cache_salt": "a"})]
    results.append(restarted(model, sampling=SAMPLED | {"cache_prompt": False}))
    with monkeypatch.context() as patch:
        patch.setattr("jaxspec.engine.loading.model.sources_digest", lambda: "another release")
        results.append(restarted(model))
    with monkeypatch.context() as patch:
        patch.setattr("jaxspec.cpu_kernels.instruction_set", lambda: "another set")
        results.append(restarted(model))
    (engine := jaxspec.load(model, "none")).reset()
    results.append(engine.generate(TEXT, **SAMPLED))
    name = "model.layers.1.self_attn.k_proj.weight"
    edit_tensors(model, lambda tensors: tensors | {name: np.r_[tensors[name][:-1], -tensors[name][-1:]]})
    results.append(restarted(model))
    assert [result.stats.cached_tokens for result in results] == [0] * 7


def flipped(data):
    return data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "longer", "foreign"])
def test_a_damaged_file_costs_only_time_and_is_replaced(tiny_model, folder, family, damage):
    model = tiny_model if family == "llama" else family_folder(family)
    expected = outcome(restarted(model))
    paths = sorted(folder.iterdir(), key=lambda path: (path.stat().st_size, -path.stat().st_mtime_ns))
    victim = paths[5] if family == "llama" else paths[-1]  # The sixth page, or the snapshot.
    data = victim.read_bytes()
    changed = {"cut": data[:-50], "flipped": flipped(data), "empty": b"", "longer": data + b"0"}
    victim.write_bytes(changed.get(damage, paths[0].read_bytes()))
    damaged, mended = restarted(model), restarted(model)
    assert outcome(damaged) == outcome(mended) == expected
    assert (damaged.stats.cached_tokens, mended.stats.cached_tokens) == (160 if family == "llama" else 0, 480)


def test_a_full_disk_costs_only_time(tiny_model, folder, monkeypatch):
    def full(array):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = outcome(restarted(tiny_model, disk_cache="off"))
    monkeypatch.setattr(disk_cache, "_bytes_of", full)
    assert outcome(restarted(tiny_model)) == expected and not list(folder.iterdir())


def test_a_folder_that_others_can_write_is_not_used(tiny_model, folder):
    restarted(tiny_model)
    folder.chmod(0o777)
    assert restarted(tiny_model).stats.cached_tokens == 0


def test_a_limit_keeps_the_start_of_the_latest_text(tiny_model, folder):
    restarted(tiny_model, TEXT[::-1])
    page = next(folder.iterdir()).stat().st_size
    restarted(tiny_model, disk_cache=10 * page)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 10 * page
    assert restarted(tiny_model).stats.cached_tokens >= 8 * 32


def test_what_is_unused_for_a_week_goes_and_so_does_a_killed_writers_file(tmp_path):
    old, recent, partial = (tmp_path / name for name in ("old", "recent", ".jaxspec-1.partial"))
    for path, days in ((old, 8), (recent, 6), (partial, 8)):
        path.write_bytes(b"x")
        os.utime(path, (0, time.time() - days * 86400))
    (disk := DiskCache(tmp_path, None)).write([digest(1)], [np.zeros(4)], time.time_ns())
    disk.flush()
    assert {path.name for path in tmp_path.iterdir()} == {"recent", digest(1).hex()}


def test_a_slow_disk_holds_few_pages_in_memory_and_gets_them_all(tiny_model, folder, monkeypatch):
    write, waiting = DiskCache._write, []

    def slowly(disk, *given):
        time.sleep(0.01)
        waiting.append(len(disk._waiting))
        write(disk, *given)

    monkeypatch.setattr(disk_cache, "_WAITING_BYTES", 1)
    monkeypatch.setattr(DiskCache, "_write", slowly)
    restarted(tiny_model, sampling={"max_tokens": 1})
    assert waiting == [1] * 15 and len(list(folder.iterdir())) == 15


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("serve --port 0", None),
        ("serve --port 0 --host 0.0.0.0", "off"),
        ("serve --port 0 --host 0.0.0.0 --disk-cache 1GB", "1GB"),
        ("bench run", "off"),
        ("check", "off"),
    ],
)
def test_the_default_of_each_command(tiny_model, monkeypatch, words, expected):
    def stop(options, checkpoint):
        raise LookupError(options.disk_cache)

    monkeypatch.setattr("jaxspec.engine.loading.devices.place", stop)
    with pytest.raises(LookupError) as stopped:
        main([*words.split(), "--model", str(tiny_model)])
    assert stopped.value.args == (expected,)
