"""What can be known of Apple's plugins without a Mac."""

import importlib.util
import re
import sys
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import jaxspec
from jaxspec.checkpoints import open_checkpoint
from jaxspec.converting.conversion import convert
from jaxspec.engine.loading import devices, model
from jaxspec.engine.loading.model import open_model
from jaxspec.ops.apple import MetalOps, MpsOps
from tests.support.block_heads import write_block_head
from tests.support.checkpoints import relative_error, write_checkpoint
from tests.support.commands import succeeding
from tests.support.families import IDS, family_folder
from tests.support.heads import write_eagle3

ROOT = Path(__file__).parents[2]
MAC = ("--platform", "macosx_14_0_arm64", "--platform", "macosx_13_0_arm64", "--only-binary", ":all:")

# What jax-mps has handlers for: src/pjrt_plugin/ops/ and mlx_buffer.cc of tillahoffmann/jax-mps, at commit 9cc6ce6.
MPS_OPERATIONS = """
    abs add after_all all_reduce and atan2 bitcast_convert broadcast_in_dim case cbrt ceil cholesky clamp compare
    complex composite concatenate constant convert convolution cosine count_leading_zeros create_token custom_call
    divide dot_general dynamic_slice dynamic_update_slice exponential exponential_minus_one fft floor gather imag iota
    is_finite log log_plus_one logistic maximum minimum multiply negate not optimization_barrier or pad partition_id
    popcnt power real reduce reduce_precision reduce_window remainder reshape return reverse rng_bit_generator
    round_nearest_afz round_nearest_even rsqrt scatter select select_and_scatter shift_left shift_right_arithmetic
    shift_right_logical sign sine slice sort sqrt subtract tan tanh top_k transpose triangular_solve while xor
"""
MPS_TYPES = "f32 f16 bf16 i1 i8 i16 i32 i64 ui8 ui16 ui32 ui64"
# jax-metal's source is closed, and it has no list. These fail there, by the numbers of the reports in jax-ml/jax.
METAL_FAILURES = {"custom_call": 16287, "popcnt": 28460, "count_leading_zeros": 21389, "bf16": 16417}
# Nothing shows that these work there, so the step does without them.
UNTRIED_ON_METAL = {"composite", "tan", "top_k", "optimization_barrier", "sort", "i64", "ui64"}


def beyond_the_plugins(pattern, text, implemented):
    used = set(re.findall(pattern, text))
    assert used
    return used - (set(implemented.split()) - METAL_FAILURES.keys() - UNTRIED_ON_METAL)


@pytest.mark.parametrize(("family", "type"), [("gpt_oss", "BF16"), ("qwen3_5_moe_text", "F16"), ("llama", "Q4_0")])
def test_the_step_stays_within_what_the_plugins_implement(family, type, tmp_path):
    folder = write_checkpoint(tmp_path / "model") if family == "llama" else family_folder(family)
    write_eagle3(tmp_path / "eagle3", folder, [0, 1, 2])
    write_block_head(tmp_path / "dspark", folder, [1, 2], markov_rank=32)
    path = convert(folder, tmp_path / "model.gguf", type)
    engine = jaxspec.load(
        path, ["ngram", tmp_path / "eagle3", tmp_path / "dspark"], kv_type="q8_0" if family == "llama" else "f16"
    )
    text = engine.lower(7, "metal").as_text()
    assert beyond_the_plugins(r"\b(?:stablehlo|chlo|mhlo)\.(\w+)\b(?!<| =)", text, MPS_OPERATIONS) == set()
    assert beyond_the_plugins(r"tensor<(?:\d+x)*([a-z]\w*)", text, MPS_TYPES) == set()
    assert not re.search("aliasing_output|buffer_donor", text)


def check_on_the_cpu(ops, path, monkeypatch):
    expected = jaxspec.load(path, "none", backend="xla", kv_type="f32").logits(IDS)
    monkeypatch.setattr(model, "choose_ops", lambda *arguments: ops)
    engine, sampling = (
        jaxspec.load(path, "none", kv_type="f32"),
        {"max_tokens": 60, "temperature": 0, "ignore_eos": True},
    )
    assert relative_error(engine.logits(IDS), expected) < 1e-4
    drafted = engine.with_draft("ngram", 4).generate(IDS[:9] * 3, **sampling)
    assert drafted.token_ids == engine.generate(IDS[:9] * 3, **sampling).token_ids and drafted.stats.drafted


def test_arrays_of_one_shape_are_each_read(tiny_model, tmp_path):
    """The layout for jax-mps has scales and biases of one shape."""
    source = open_model(convert(tiny_model, tmp_path / "model.gguf", "Q8_0"), "none")
    direct = MpsOps().pack(source.load().tensors["lm_head.weight"]).arrays
    np.testing.assert_equal(*(list(map(np.asarray, each)) for each in (source.read(MpsOps()).output().arrays, direct)))


@pytest.mark.oracle
def test_metals_ops_give_the_same_logits_and_text(tmp_path, monkeypatch):
    check_on_the_cpu(MetalOps(), convert(family_folder("mixtral"), tmp_path / "model.gguf", "BF16"), monkeypatch)


@pytest.fixture(scope="module")
def mps_ops(tmp_path_factory):
    """jax-mps's own Python module, whose quantised matmul has a reference for other platforms."""
    folder = tmp_path_factory.mktemp("mps")
    succeeding("-m", "pip", "download", "--no-deps", *MAC, "--dest", folder, "jax-mps==0.10.11")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        spec = importlib.util.spec_from_file_location(
            "jax_plugins.mps.ops", wheel.extract("jax_plugins/mps/ops.py", folder)
        )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    from jax.interpreters import mlir

    with pytest.MonkeyPatch.context() as patch:
        register = mlir.register_lowering
        patch.setattr(module.mlir, "register_lowering", lambda *given, platform=None: platform or register(*given))
        module.register_fused_ops()
    return module


@pytest.mark.oracle
@pytest.mark.parametrize("type", ["Q8_0", "Q4_0", "Q4_1", "Q4_K_M"])
def test_the_layout_for_jax_mps_is_exact(mps_ops, type, tmp_path, monkeypatch):
    import subprocess

    floats = convert(write_checkpoint(tmp_path, hidden_size=256, intermediate_size=512), tmp_path / "f32.gguf", "F32")
    subprocess.run(["llama-quantize", floats, tmp_path / "packed.gguf", type], check=True, capture_output=True)
    monkeypatch.setitem(sys.modules, "jax_plugins.mps.ops", mps_ops)
    check_on_the_cpu(MpsOps(), tmp_path / "packed.gguf", monkeypatch)


@pytest.mark.oracle
@pytest.mark.parametrize("extra", ["metal", "mps"])
def test_the_extras_resolve_for_a_mac(extra, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    stated = map(Requirement, [*project["dependencies"], *project["optional-dependencies"][extra]])
    # pip would judge the markers by this machine.
    on_a_mac = [each for each in stated if not each.marker or each.marker.evaluate({"sys_platform": "darwin"})]
    succeeding("-m", "pip", "download", *MAC, "--dest", tmp_path, *(str(each).split(";")[0] for each in on_a_mac))
    assert list(tmp_path.glob(f"jax_{extra}-*.whl"))


def test_a_mac_times_each_path_once_and_says_why_one_fails(tiny_model, tmp_path, monkeypatch, caplog):
    """This machine's `gpu` path fails for real."""
    monkeypatch.setattr(devices, "apple_plugins", lambda: [f"jax-mps {tmp_path}"])
    with caplog.at_level("INFO"):
        assert jaxspec.load(tiny_model, "none").settings["device"] == "cpu"
    assert re.search(r"Using the cpu \(cpu: [\d.]+ tokens a second; gpu failed: JAX finds no gpu", caplog.text)

    monkeypatch.setattr(devices, "_trial", lambda model, quantize, device: {"cpu": 1.0, "gpu": 2.0}[device])
    checkpoint = open_checkpoint(tiny_model)
    assert [devices._faster_on_a_mac(checkpoint, quantize) for quantize in ("none", "q8_0")] == ["cpu", "gpu"]
