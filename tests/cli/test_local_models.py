"""`list`, `pull` and `rm`, on a cache that is laid out as huggingface_hub's."""

import hashlib
import json
import os
import subprocess
import sys

from jaxspec.converting.conversion import convert

COMMIT = "a" * 40


def cache_files(cache, repo, files):
    root = cache / f"models--{repo.replace('/', '--')}"
    for folder in ("refs", "blobs", f"snapshots/{COMMIT}"):
        (root / folder).mkdir(parents=True)
    (root / "refs/main").write_text(COMMIT)
    for name, data in files.items():
        (blob := root / "blobs" / hashlib.sha256(data).hexdigest()).write_bytes(data)
        (root / "snapshots" / COMMIT / name).symlink_to(blob)
    return root


def test_list_pull_and_rm(tiny_model, tmp_path):
    def run(*words, typed=""):
        env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
        return subprocess.run(
            [sys.executable, "-m", "jaxspec", *words], input=typed, env=env, capture_output=True, text=True
        )

    assert "not in the Hub's cache" in run("rm", "owner/tiny").stderr
    whole = cache_files(tmp_path / "hub", "owner/tiny", {each.name: each.read_bytes() for each in tiny_model.iterdir()})
    ggufs = {f"tiny-{type}.gguf": convert(tiny_model, tmp_path / type, type).read_bytes() for type in ("Q8_0", "F16")}
    both = cache_files(tmp_path / "hub", "owner/tiny-GGUF", ggufs)
    cache_files(tmp_path / "hub", "owner/bert", {"config.json": b'{"model_type": "bert"}', "model.safetensors": b""})
    assert [(each["model"], each["type"], each["drafter"]) for each in json.loads(run("list", "--json").stdout)] == [
        ("owner/tiny", "F32", "ngram"),
        ("owner/tiny-GGUF:tiny-F16.gguf", "F16", "ngram"),
        ("owner/tiny-GGUF:tiny-Q8_0.gguf", "Q8_0", "ngram"),
    ]
    assert run("pull", "owner/tiny-GGUF:Q8_0").stdout == "owner/tiny-GGUF:Q8_0 is here, with ngram to draft.\n"
    asked = run("rm", "owner/tiny", typed="\n")
    assert asked.returncode == 2 and "model.safetensors" in asked.stdout and whole.exists()
    assert run("rm", "owner/tiny", typed="y\n").returncode == 0 and not whole.exists()
    assert run("rm", "-y", "owner/tiny-GGUF:F16").returncode == 0
    assert [each.read_bytes() for each in (both / "blobs").iterdir()] == [ggufs["tiny-Q8_0.gguf"]]
    assert [each.name for each in (both / "snapshots" / COMMIT).iterdir()] == ["tiny-Q8_0.gguf"]
