"""A later start runs stored executables, and never one that is stale or damaged."""

import functools
import json
import os
import time
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jaxspec
from jaxspec.drafters import ngram
from jaxspec.engine.programs import program_store
from jaxspec.engine.programs.compiling import Signature
from jaxspec.engine.programs.runtime import configure_jax
from jaxspec.engine.programs.state import Speculator
from tests.support.commands import succeeding

START = """
import json, sys, threading, jaxspec
early, events = [], []
def note_threads(event, given):
    if event == "import" and given[0] == "jax":
        early.extend(thread.name for thread in threading.enumerate())
sys.addaudithook(note_threads)
if sys.argv[2] == "warm":
    import jax
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
print(json.dumps([jaxspec.load(sys.argv[1]).generate("Hello", max_tokens=8, seed=1).token_ids, early, events]))
"""


@pytest.fixture
def folder(tmp_path):
    """That of an empty store."""
    configure_jax()
    jax.jit(lambda: 0)()  # JAX's own cache keeps the folder that it first used.
    usual = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / "jaxspec"
    jax.config.update("jax_compilation_cache_dir", usual)


def times(factor, name="times"):
    """Runs the program of this name on 1. That gives `factor`, unless another is stored."""
    lower = functools.partial(jax.jit(lambda x: factor * x).lower, jnp.int32(0))
    return int(program_store.executable(lower, jax.devices("cpu")[0], name)(jnp.int32(1)))


def test_a_start_reads_while_it_imports_and_a_warm_one_traces_nothing(tiny_model):
    first, second = (json.loads(succeeding("-c", START, tiny_model, kind)) for kind in ("first", "warm"))
    assert first[0] == second[0] == jaxspec.load(tiny_model).generate("Hello", max_tokens=8, seed=1).token_ids
    assert "jaxspec-read_0" in first[1]
    assert second[2] == []


def test_only_jaxspecs_own_modules_are_found_by_name(plain):
    own = type("Own", (ngram.NgramDrafter,), {"__module__": __name__})
    names = [Signature(Speculator(plain.model.target, [kind()])).stored_name() for kind in (ngram.NgramDrafter, own)]
    assert names[0] and names[1] is None


def test_the_name_follows_the_source_files(folder, tmp_path, monkeypatch, request):
    def import_again():
        monkeypatch.setattr(jaxspec, "_IMPORTED_AT", time.time())
        program_store.sources_digest.cache_clear()

    request.addfinalizer(program_store.sources_digest.cache_clear)
    (source := tmp_path / "layer.py").write_text("scale = 1")
    monkeypatch.setattr(program_store, "_sources", lambda: [source])
    import_again()
    assert [times(2), times(3)] == [2, 2]
    time.sleep(0.02)  # A file's time is coarse.
    source.write_text("scale = 2")
    assert [times(3), times(4)] == [3, 4]  # This process may be running either.
    import_again()
    assert [times(5), times(6)] == [5, 5]


def test_other_settings_or_another_processor_have_programs_of_their_own(folder, monkeypatch):
    assert [times(2), times(3), times(3, "other")] == [2, 2, 3]
    with jax.default_matmul_precision("bfloat16"):
        assert times(4) == 4
    changes = [
        mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ['XLA_FLAGS']} "),
        mock.patch.object(jax, "__version__", "0.10.99"),
        mock.patch.object(program_store.cpu_kernels, "processor_identity", list),
    ]
    for change in changes:
        with change:
            assert times(4) == 4
    assert times(4) == 2


def test_damaged_files_are_rebuilt(folder):
    times(2)
    entry, executable = sorted(folder.iterdir(), key=lambda path: path.stat().st_size)
    damages = [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
        lambda data: data.replace(b"format 1", b"format 2"),
    ]
    for path in (entry, executable):
        for damage in damages:
            path.write_bytes(damage(path.read_bytes()))
            assert times(3) == 3  # So nothing was loaded.
            path.write_bytes(b"")
            entry.write_bytes(b"")
            assert [times(2), times(3)] == [2, 2]


def test_like_programs_that_use_different_arguments_stay_apart(folder):
    for index in (0, 1):
        pair = jnp.int32(5), jnp.int32(6)
        lower = functools.partial(jax.jit(lambda pair, index=index: -pair[index]).lower, pair)
        assert program_store.executable(lower, jax.devices("cpu")[0], None)(pair) == -pair[index]
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("opened", ["the folder", "its parent", "its files"])
def test_what_others_can_write_is_not_used(folder, opened):
    times(2)
    for path in {"the folder": [folder], "its parent": [folder.parent], "its files": folder.iterdir()}[opened]:
        path.chmod(0o777)
    assert times(3) == 3


def test_the_least_recently_used_programs_go(folder, monkeypatch):
    times(2, "first"), times(3, "second")
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    times(0, "first")
    monkeypatch.setattr(program_store, "MAX_BYTES", 1.1 * sum(path.stat().st_size for path in folder.iterdir()))
    times(4, "third")
    assert sum(path.stat().st_size for path in folder.iterdir()) <= program_store.MAX_BYTES
    assert [times(5, name) for name in ("first", "third", "second")] == [2, 4, 5]
