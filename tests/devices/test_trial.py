"""A device's trial, with the CPU standing in for it, and with kernels that are wrong on purpose."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jaxspec
from jaxspec.engine.loading import device_trial, devices, model
from jaxspec.errors import InputError
from jaxspec.ops.pallas import TritonOps
from jaxspec.ops.portable import PortableOps
from jaxspec.ops.selection import choose_ops
from jaxspec.pallas_kernels import gpu
from tests.pallas.test_texts import EVEN, FAMILIES
from tests.support.checkpoints import relative_error
from tests.support.families import IDS, write_family


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Gives the device that `auto` and `gpu` choose these ops. `cpu` stays as it is."""
    monkeypatch.setenv("JAXSPEC_HOME", str(tmp_path / "home"))
    place, placed = devices.place, []

    def with_ops(ops):
        def noting(options, checkpoint):
            placed.append(options.device)
            return place(dataclasses.replace(options, device="cpu"), checkpoint)

        monkeypatch.setattr(devices, "place", noting)
        monkeypatch.setattr(devices, "is_on_trial", lambda _: placed[-1] != "cpu")
        monkeypatch.setattr(model, "choose_ops", lambda *given: choose_ops(*given) if placed[-1] == "cpu" else ops)

    return with_ops


@dataclasses.dataclass(frozen=True)
class SkipsALogit(PortableOps):
    """Its sampler is a kernel of its own."""

    def sample(self, logits, *operands):
        return super().sample(logits.at[:, ::7].set(-jnp.inf) if self.trusts("sampler") else logits, *operands)


@dataclasses.dataclass(frozen=True)
class RoundsByPlace(PortableOps):
    def matmul(self, x, weight):
        return super().matmul(x, weight) * (1 + 2e-7 * (jnp.arange(len(x))[:, None] > 0))


@dataclasses.dataclass(frozen=True)
class FusesByWidth(PortableOps):
    def barrier(self, values):
        return jax.tree.map(lambda x: x * (1 + 1e-6 * next(self.noise)) if x.dtype == jnp.float32 else x, values)

    def embed(self, *operands):
        type(self).noise = iter(range(getattr(type(self), "traces", 0), 10**6))
        type(self).traces = 5
        return super().embed(*operands)

    def matmul(self, x, weight):
        return PortableOps().matmul(x, weight)


def test_a_wrong_kernel_is_replaced_with_one_notice_and_the_verdict_is_kept(tiny_model, install, caplog, monkeypatch):
    install(SkipsALogit())
    assert jaxspec.load(tiny_model, "none").model.target.ops.failed == {"sampler"}
    [notice] = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert notice == "The sampler kernel fails on the cpu (it draws other tokens). Using plain JAX for it."
    monkeypatch.setattr(device_trial, "failure_of", None)
    assert jaxspec.load(tiny_model, "none").model.target.ops.failed == {"sampler"}


@pytest.mark.parametrize(
    ("ops", "op"), [(RoundsByPlace(), "matmul"), pytest.param(FusesByWidth(), "round", marks=pytest.mark.oracle)]
)
def test_a_device_with_no_route_gives_the_cpu_or_an_error(tiny_model, install, caplog, ops, op):
    install(ops)
    assert jaxspec.load(tiny_model, "none").settings["backend"] == "native"
    assert "Using the CPU. On the cpu, no route gets the" in caplog.text
    with pytest.raises(InputError, match=rf'{op} right \(.*number of drafts\).*device="cpu"'):
        jaxspec.load(tiny_model, "none", device="gpu")


@pytest.mark.oracle
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_each_of_tritons_kernels(tmp_path, install, monkeypatch, is_spoilt):
    def spoil(name):
        kernel = getattr(gpu, name)

        def wrong(*operands, **options):
            leaves, tree = jax.tree.flatten(kernel(*operands, **options))
            return jax.tree.unflatten(tree, [leaves[0].at[..., 0].add(3), *leaves[1:]])

        monkeypatch.setattr(gpu, name, wrong)

    for name in ("matmul", "grouped_matmul", "attend", "recur", "fwht", "draw") if is_spoilt else ():
        spoil(name)
    folder = write_family(tmp_path / "model", "qwen3_next", **EVEN | FAMILIES["qwen3_next"])
    options = {"quantize": "q8_0", "kv_type": "q8_0", "context": 64}
    expected = jaxspec.load(folder, "none", backend="xla", **options).logits(IDS[:20])
    install(TritonOps(interpret=True))
    engine = jaxspec.load(folder, "none", **options)
    every = {"Q8_0 matmul", "experts", "attention", "recurrence", "transform", "sampler"}
    assert engine.model.target.ops.failed == (every if is_spoilt else set())
    assert relative_error(engine.logits(IDS[:20]), expected) < 0.1
