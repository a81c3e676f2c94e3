"""The step's functions, compiled ahead of time for one model and one size of state."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxspec.drafters.interface import Texts
from jaxspec.engine import step
from jaxspec.engine.messages import Plan
from jaxspec.models.modules import byte_count, flatten
from jaxspec.models.ops.interface import SAMPLER_WORDS, CacheFormat

_SPANS = jax.ShapeDtypeStruct((1, 3), jnp.int32)
# A call to the CPU costs about a millisecond, so small models run several rounds in one: as many as read this
# many bytes of weights, which takes too little time for a reader to notice.
_BURST_BYTES = 1.2e9
_LONGEST_BURST = 8

Program = Callable[[Any, step.State, Any], tuple[Any, step.State]]


def new_state(speculator: step.Speculator, context: int, stop_count: int, format: CacheFormat) -> step.State:
    """One empty slot."""
    length = jnp.zeros(1, jnp.int32)
    texts = Texts(
        jnp.zeros((1, context), jnp.int32),
        length,
        length,
        jnp.zeros((1, stop_count), jnp.int32),
        jnp.zeros((1, SAMPLER_WORDS), jnp.uint32),
    )
    drafters = tuple(drafter.new_state(1, context, format) for drafter in speculator.drafters)
    return step.State(texts, speculator.target.new_cache(1, context, format), drafters)


class Programs:
    def __init__(
        self, speculator: step.Speculator, context: int, stop_count: int, format: CacheFormat, device: jax.Device | None
    ) -> None:
        weights, self._speculator = flatten(speculator)
        self.weights = tuple(weights)
        burst = (
            1 if speculator.target.ops.tile else min(_LONGEST_BURST, max(1, int(_BURST_BYTES / byte_count(weights))))
        )
        # Each takes the modules, the state, one array from the host (spans or plans) and a static size.
        self._functions: dict[str, Callable[..., tuple[Any, step.State]]] = {
            "prefill": step.prefill,
            "score": step.score,
            "round": functools.partial(step.run_burst, most=burst),
            "propose": lambda *arguments: step.propose(*arguments)[::2],
        }
        self._drafter_count = len(speculator.drafters)
        self._placement = {"out_shardings": jax.sharding.SingleDeviceSharding(device)} if device else {}
        self.new_state = jax.jit(lambda: new_state(speculator, context, stop_count, format), **self._placement)  # type: ignore[call-overload]
        self.state_shapes: step.State = self.new_state.eval_shape()
        self._compiled: dict[tuple[str, int], concurrent.futures.Future[Program]] = {}

    def lower(self, name: str, size: int, platform: str | None = None) -> jax.stages.Lowered:
        def program(weights: tuple[jax.Array, ...], state: step.State, argument: jax.Array) -> tuple[Any, step.State]:
            return self._functions[name](self._speculator(weights), state, argument, size)

        program.__name__ = name
        plans = jax.ShapeDtypeStruct((self._drafter_count, Plan.size(size)), jnp.float32)
        argument = _SPANS if name in ("prefill", "score") else plans
        traced = jax.jit(program, donate_argnums=1, **self._placement).trace(self.weights, self.state_shapes, argument)  # type: ignore[call-overload]
        return traced.lower(lowering_platforms=(platform,) if platform else None)

    def start(self, name: str, size: int) -> "concurrent.futures.Future[Program]":
        """Compiles in the background, unless that has been done."""
        if (name, size) not in self._compiled:
            self._compiled[name, size] = _compiler().submit(lambda: self.lower(name, size).compile())
        return self._compiled[name, size]

    def get(self, name: str, size: int) -> Program:
        return self.start(name, size).result()


@functools.cache
def _compiler() -> concurrent.futures.Executor:
    """Two threads: one traces in Python while the other is inside XLA."""
    return concurrent.futures.ThreadPoolExecutor(2, thread_name_prefix="jaxspec-compile")
