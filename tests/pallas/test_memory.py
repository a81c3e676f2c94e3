"""A GPU with too little memory."""

import ctypes
import subprocess
from types import SimpleNamespace

import jax
import pytest

import jaxspec
from jaxspec.checkpoints import open_checkpoint
from jaxspec.engine import sizing
from jaxspec.engine.loading import devices
from jaxspec.engine.loading.card_memory import free_on_card
from jaxspec.engine.loading.model import ModelSource, OpenedModel
from jaxspec.engine.options import ModelOptions
from jaxspec.engine.programs.compiling import Signature
from jaxspec.engine.programs.placement import Placement
from jaxspec.engine.programs.runtime import GPU_SHARE
from jaxspec.engine.programs.state import Capacity, Speculator
from jaxspec.errors import InputError
from jaxspec.measuring.random_models import LLAMA_8B, random_llama
from jaxspec.ops.selection import choose_ops
from tests.support.real_shapes import MODELS, write_hollow_gguf

GIB = 2**30


def card_of(total, monkeypatch, held_by_others=0):
    """The driver and JAX's context take 0.4 GB of it."""
    stats, client = {"bytes_limit": GPU_SHARE * total, "bytes_in_use": 0}, jax.devices()[0].client
    monkeypatch.setattr(devices, "free_on_card", lambda _: total - held_by_others - 0.4e9)
    return SimpleNamespace(platform="gpu", process_index=0, client=client, memory_stats=lambda: stats)


def plan(checkpoint, card, beside=0, **options):
    source = ModelSource(checkpoint)
    prepared = source.prepare(choose_ops("auto", "cuda"))
    model = OpenedModel(source, prepared, None, ModelOptions(**options), Placement(1, [card]))
    sizes = {"least": 512, "unread": model.unread_bytes + beside, "free": model.free_bytes}
    return sizing.fitting_capacity(model, Signature(Speculator(model.target, [])), Capacity(8192), **sizes)


def test_what_others_hold_of_a_card_counts_unless_the_user_says_otherwise(monkeypatch):
    checkpoint = random_llama(LLAMA_8B._replace(layers=8), "Q8_0")
    assert plan(checkpoint, card_of(8 * GIB, monkeypatch)).context == 8192
    shared = card_of(8 * GIB, monkeypatch, held_by_others=5 * GIB)
    with pytest.raises(InputError, match=r"needs \d\.\d+ GB with a context of 512.*GGUF.*with memory"):
        plan(checkpoint, shared)
    assert plan(checkpoint, shared, memory="6GB").context == 8192


def test_gpt_oss_and_its_head_fit_16_gb(monkeypatch, tmp_path):
    checkpoint = open_checkpoint(write_hollow_gguf(tmp_path / "model.gguf", MODELS["gpt-oss-20B"]))
    published, head = 12.1e9, 1.7e9  # The published file has wider types outside the experts.
    beside = published - ModelSource(checkpoint).file_bytes + head
    assert plan(checkpoint, card_of(15 * GIB, monkeypatch), beside).context == 8192  # A T4.


def test_the_driver_is_asked_in_the_cards_own_context(tmp_path, monkeypatch):
    (tmp_path / "driver.c").write_text("""
        #include <stddef.h>
        static size_t current;
        int cuDeviceGet(int* card, int ordinal) { *card = ordinal; return ordinal > 1; }
        int cuDevicePrimaryCtxRetain(size_t* context, int card) { *context = (card + 1ul) << 33; return 0; }
        int cuCtxPushCurrent_v2(size_t context) { current = context; return 0; }
        int cuMemGetInfo_v2(size_t* free, size_t* total) { *free = *total = current; return 0; }
        int cuCtxPopCurrent_v2(size_t* context) { current = 0; return 0; }
        int cuDevicePrimaryCtxRelease_v2(int card) { return 0; }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "driver.c", "-o", "driver.so"], cwd=tmp_path, check=True)
    driver = ctypes.CDLL(tmp_path / "driver.so")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    cards = (SimpleNamespace(local_hardware_id=id, client=SimpleNamespace(platform_version="cuda")) for id in range(3))
    assert list(map(free_on_card, cards)) == [8 * GIB, 16 * GIB, None]


@pytest.mark.parametrize("place", ["jaxspec.prepare.packing.Prepared.read", "jaxspec.engine.session.Session.run"])
def test_running_out_is_an_input_error(tiny_model, monkeypatch, place):
    monkeypatch.setattr(place, lambda *_: jax.numpy.zeros(2**46).block_until_ready())
    with pytest.raises(InputError, match=r"ran out of memory.*kv_type"):
        jaxspec.load(tiny_model, "none").generate("Hello", max_tokens=2)
