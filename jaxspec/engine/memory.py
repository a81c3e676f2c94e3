"""What a model will take, worked out from shapes before anything is allocated."""

import dataclasses

import jax

from jaxspec import cpu_kernels
from jaxspec.engine.programs import Capacity, new_state
from jaxspec.engine.slots import read_own
from jaxspec.engine.step import Speculator
from jaxspec.models.errors import InputError
from jaxspec.models.modules import byte_count

_POOL_SHARE = 0.7


def free_memory(device: jax.Device) -> int:
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else cpu_kernels.available_memory()


def state_bytes(speculator: Speculator, capacity: Capacity) -> int:
    state = jax.eval_shape(lambda: new_state(speculator, capacity))
    return byte_count(state) + capacity.prefixes * byte_count(jax.eval_shape(read_own, state, 0))


def _smaller(capacity: Capacity, least: int) -> Capacity | None:
    """The shared pool shrinks first, and the longest text only then."""
    if capacity.pool_tokens > capacity.context:
        return dataclasses.replace(
            capacity, pool_tokens=capacity.pool_tokens // 2, prefixes=max(2, capacity.prefixes // 2)
        )
    if capacity.context > least:
        return dataclasses.replace(capacity, context=max(least, capacity.context // 2), pool_tokens=0)
    return None


def fitting_capacity(
    speculator: Speculator, capacity: Capacity, *, least: int, unread: int, free: int, name: str
) -> Capacity:
    """The nearest to `capacity` that fits beside `unread` bytes of weights, with a context of at least `least`."""
    while True:
        state = state_bytes(speculator, capacity)
        smaller = _smaller(capacity, least)
        is_spare = capacity.pool_tokens > capacity.context  # Room for several texts is not worth all that is free.
        if unread + state / (_POOL_SHARE if is_spare else 1) <= free:
            return capacity
        if smaller is None:
            raise InputError(
                f"{name} needs {(unread + state) / 1e9:.2f} GB with a context of {capacity.context:,}, and "
                f"{free / 1e9:.2f} GB is free. Use a smaller quantisation (--quantize q4_0, or a Q4_K_M GGUF), "
                f"a shorter --context, {'a lower --parallel, ' * (capacity.slots > 1)}or --kv-type q8_0."
            )
        capacity = smaller
