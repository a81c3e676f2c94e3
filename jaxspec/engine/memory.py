"""What a model will take, worked out from shapes before anything is allocated."""

import jax

from jaxspec import cpu_kernels
from jaxspec.engine.programs import new_state
from jaxspec.engine.step import Speculator
from jaxspec.models.errors import InputError
from jaxspec.models.modules import byte_count
from jaxspec.models.ops.interface import CacheFormat


def free_memory(device: jax.Device) -> int:
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else cpu_kernels.available_memory()


def state_bytes(speculator: Speculator, context: int, format: CacheFormat) -> int:
    state = jax.eval_shape(lambda: new_state(speculator, context, 1, format))
    return byte_count((state, state.cache.snapshot()))


def fitting_context(
    speculator: Speculator, format: CacheFormat, *, least: int, wanted: int, unread: int, free: int, name: str
) -> int:
    """The context nearest to `wanted` that fits beside `unread` bytes of weights."""
    context = wanted
    while (needed := unread + state_bytes(speculator, context, format)) > free:
        if context <= least:
            raise InputError(
                f"{name} needs {needed / 1e9:.2f} GB with a context of {context:,}, and {free / 1e9:.2f} GB is free. "
                "Use a smaller quantisation (--quantize q4_0, or a Q4_K_M GGUF), a shorter --context, "
                "or --kv-type q8_0."
            )
        context = max(least, context // 2)
    return context
