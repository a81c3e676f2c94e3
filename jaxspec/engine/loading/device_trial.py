"""An accelerator proves each kernel that a model needs before it is trusted with it. Verdicts are remembered."""

import dataclasses
import functools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxspec.checkpoints.floats import as_checkpoint
from jaxspec.engine.loading.devices import apple_plugins
from jaxspec.engine.programs.program_store import sources_digest
from jaxspec.errors import InputError, named, notices
from jaxspec.models.llama import Llama, LlamaConfig
from jaxspec.models.modules import flatten, walk
from jaxspec.models.passes import run_round
from jaxspec.models.target import Target
from jaxspec.ops import probes
from jaxspec.ops.interface import CacheFormat, DeltaHeads, Heads, Ops, Rows
from jaxspec.ops.portable import PortableOps
from jaxspec.ops.trials import MOST_ERROR, failure_of
from jaxspec.prepare import prepare
from jaxspec.prepare.layers import PackedExperts, PackedLinear
from jaxspec.progress import activity
from jaxspec.storage import remembered

_MOST_OUTPUTS = 16384  # Beyond these, a kernel's settings no longer change.
_ROUNDED_CACHE_ERROR = 0.1  # Now and then, the two devices round a 4-bit code differently.
_DRIVERS = (Path("/proc/driver/nvidia/version"), Path("/sys/module/amdgpu/version"))

Probe = functools.partial[list[np.ndarray]]


class UnfitDevice(InputError):
    def __init__(self, device: jax.Device, op: str, cause: str) -> None:
        self.cause = f"On the {device.device_kind}, no route gets the {op} right ({cause})."
        super().__init__(f"{self.cause} Update the driver and JAX's plugin, or use {named('device', 'cpu')}.")


def proven_ops(target: Target, format: CacheFormat, device: jax.Device) -> Ops:
    """The target's ops, with each kernel that fails replaced by plain JAX. The target need only have shapes."""
    ops = target.ops
    assert isinstance(ops, PortableOps)
    for kernel, probe in _probes(target, format):
        if kernel in ops.failed or not (cause := _verdict(_compare, probe, ops, device)):
            continue
        ops = dataclasses.replace(ops, failed=ops.failed | {kernel})
        if also := _verdict(_compare, probe, ops, device):
            raise UnfitDevice(device, kernel, also)
        notices.warning(
            "The %s kernel fails on the %s (%s). Using plain JAX for it.", kernel, device.device_kind, cause
        )
    if cause := _verdict(_vary_drafts, functools.partial(_small_llama, format.type), ops, device):
        raise UnfitDevice(device, "round", cause)
    return ops


def _probes(target: Target, format: CacheFormat) -> list[tuple[str, Probe]]:
    """An op that others call comes before them."""
    linears = [layer for _, layer in walk(target) if isinstance(layer, PackedLinear)]
    layers: list[Any] = [*linears, target.embedding] if target.lm_head is None else linears
    layouts = sorted(layout for layer in layers for _, layout in layer.matrices.layouts)
    largest = {type: (min(outputs, _MOST_OUTPUTS), inputs) for type, outputs, inputs in layouts}
    found: list[tuple] = [(f"{type} matmul", probes.matmul, type, *shape) for type, shape in largest.items()]
    for layer in target.expert_layers:
        if isinstance(layer, PackedExperts) and layer.key is None:  # Otherwise they run on the host.
            types = tuple(type for _, (type, _, _) in layer.stacks.layouts)
            found.append(("experts", probes.experts, types, layer.width, layer.inner))
    for heads in (each for kind in target.cached_heads.values() for each in kind):
        if isinstance(heads, Heads):
            found += [("transform", probes.transform, size) for size in format.rotations(heads.size) if size]
            found.append(("attention", probes.attention, heads, format))
        elif isinstance(heads, DeltaHeads):
            found.append(("recurrence", probes.recurrence, heads))
    found.append(("sampler", probes.sampler, target.vocabulary_size))
    return [(kernel, functools.partial(probe, *sizes)) for kernel, probe, *sizes in dict.fromkeys(found)]


def _verdict(judge: Callable[..., None], probe: functools.partial, ops: PortableOps, device: jax.Device) -> str | None:
    """Why it fails, if it does."""

    def measure() -> dict[str, str | None]:
        with activity(f"Checking the {device.device_kind}, once"):
            return {"cause": failure_of(functools.partial(judge, probe, ops), device)}

    drivers = [path.read_text() for path in _DRIVERS if path.exists()]
    stack = [device.client.platform_version, drivers, platform.mac_ver()[0], apple_plugins(), jax.__version__]
    route = [type(ops).__name__, sorted(ops.failed), sources_digest()]
    key = [device.device_kind, stack, route, probe.func.__name__, repr(probe.args)]
    return remembered("trials", key, measure)["cause"]


def _compare(probe: Probe, ops: PortableOps) -> None:
    found = probe(ops, ops.tile)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        expected = probe(PortableOps(), ops.tile)
    most = _ROUNDED_CACHE_ERROR if any(getattr(each, "type", "") == "q4_0" for each in probe.args) else MOST_ERROR
    for ours, theirs in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        if theirs.dtype.kind == "i":
            if not np.array_equal(ours, theirs):
                raise ArithmeticError("it draws other tokens")
        elif not (error := np.max(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))) < most:
            raise ArithmeticError(f"a row is off by {error:.0%}")


def _small_llama(cache_type: str, ops: Ops) -> tuple[Target, CacheFormat]:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    module = Llama(LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes), rngs=nnx.Rngs(0))  # type: ignore[arg-type]
    return prepare(as_checkpoint(module)[1](), ops).read(), CacheFormat(cache_type)


def _vary_drafts(build: Callable[[Ops], tuple[Target, CacheFormat]], ops: PortableOps) -> None:
    """A compiler may fuse a whole round in another way for another draft length, and so round it differently."""
    target, format = build(ops)
    weights, with_weights = flatten(target)

    @jax.jit
    def first_logits(weights: list[jax.Array], tokens: jax.Array, spans: jax.Array) -> jax.Array:
        model = with_weights(weights)
        return run_round(model, tokens, Rows(spans, tokens.shape[1]), model.new_cache(1, 64, format))[0][0]

    plain, drafted = (
        first_logits(weights, np.arange(1, 1 + width, dtype=np.int32)[None], np.array([[0, 0, width]], np.int32))
        for width in (1, 2 * ops.tile)
    )
    if np.asarray(plain).tobytes() != np.asarray(drafted).tobytes():
        raise ArithmeticError("its logits depend on the number of drafts")
