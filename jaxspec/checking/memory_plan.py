"""What `jaxspec check` finds out without reading a weight: the devices, and whether a model fits them."""

from typing import Any

import jax

from jaxspec import cpu_kernels
from jaxspec.engine import sizing
from jaxspec.engine.loading import devices
from jaxspec.engine.loading.devices import all_devices
from jaxspec.engine.loading.drafters import DraftOpener
from jaxspec.engine.loading.model import OpenedModel
from jaxspec.engine.options import DEFAULT_CONTEXT, ModelOptions
from jaxspec.engine.programs.compiling import Signature
from jaxspec.engine.programs.state import Capacity, Speculator
from jaxspec.models.modules import weight_bytes
from jaxspec.ops.interface import CacheFormat
from jaxspec.ops.selection import APPLE_OPS, choose_ops, why_not_native, why_not_pallas


def _kernels(backend: str, platform: str) -> dict[str, str]:
    name = choose_ops(backend, platform).name
    if name == "native":
        return {
            "backend": name,
            "why": f"they are built, and {cpu_kernels.instruction_set()} is the best set that runs here",
        }
    if backend != "auto":
        return {"backend": name, "why": "as --backend asks"}
    if platform in APPLE_OPS:
        return {"backend": name, "why": "Apple's plugins have no Pallas"}
    obstacle = why_not_native(platform) if platform == "cpu" else why_not_pallas(platform)
    return {"backend": name, "why": obstacle or "this device has a Pallas compiler"}


def describe_devices(options: ModelOptions) -> dict[str, Any]:
    found = all_devices(options)
    local = [device for device in found if device.process_index == jax.process_index()]
    listed = [
        {"platform": each.platform, "kind": each.device_kind, "free_bytes": devices.free_memory(each)} for each in local
    ]
    return {"jax": jax.__version__, "devices": listed, "kernels": _kernels(options.backend, found[0].platform)}


def plan_memory(model: OpenedModel, drafts: list[str]) -> dict[str, Any]:
    """Bytes on each device."""
    options, target = model.options, model.target
    context = options.context or min(DEFAULT_CONTEXT, target.max_context)
    capacity = Capacity(context, CacheFormat(options.kv_type, options.kv_rotation))
    drafters = [source.shapes(target, model.shard) for source in DraftOpener(model).open_all(drafts)]
    cache, state = (sizing.state_bytes(Signature(Speculator(target, each)), capacity) for each in ([], drafters))
    drafter_weights, free = sum(map(weight_bytes, drafters)), model.free_bytes
    fits = model.weight_bytes + drafter_weights + state <= free
    return {
        "devices": model.placement.count,
        "context": context,
        "bytes": {"weights": model.weight_bytes, "cache": cache, "drafter": drafter_weights + state - cache},
        "host_expert_bytes": model.host_bytes,
        "free_bytes": free,
        "fits": fits,
        "remedies": [] if fits else sizing.remedies(model, model.weight_bytes + drafter_weights, state, free),
    }
