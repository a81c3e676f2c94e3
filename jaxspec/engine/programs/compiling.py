"""The step's functions, compiled ahead of time for one model and one size of state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.engine.programs import program_cache, program_store, step
from jaxspec.engine.programs.module_keys import is_from_library, module_key
from jaxspec.engine.programs.placement import OWN, SAME, Placement
from jaxspec.engine.programs.slots import Layout
from jaxspec.engine.programs.state import Capacity, EngineState, Speculator, new_state
from jaxspec.engine.programs.transfers import Plan
from jaxspec.models.cache import CacheKind
from jaxspec.models.modules import flatten, weight_bytes

# A call to the CPU costs about a millisecond, so small models run several rounds in one: as many as read this
# many bytes of weights, which takes too little time for a reader to notice.
_BURST_BYTES = 1.2e9
LONGEST_BURST = 8

Argument = TypeVar("Argument")
Output = TypeVar("Output")
Spans: TypeAlias = np.ndarray  # One row of slot, start and count.
Plans: TypeAlias = np.ndarray  # Each drafter's packed `Plan` for each slot.
Index: TypeAlias = np.int32  # Of a slot or a page.


class Signature:
    """All that a speculator's programs depend on, but for the size of its state. It is known before the weights are."""

    def __init__(self, speculator: Speculator) -> None:
        self._speculator, self.key, self.weight_bytes = speculator, module_key(speculator), weight_bytes(speculator)
        self.layout = Layout(tuple(drafter.has_own_text for drafter in speculator.drafters))

    @property
    def is_all_jaxspecs(self) -> bool:
        """Another process could not tell whether code of the user's own is the same."""
        return self.key is not None and all(map(is_from_library, self.key.definitions))

    def stored_name(self, *details: Any) -> str | None:
        if not self.key or not self.is_all_jaxspecs or program_cache.is_isolated():
            return None
        return (
            f"{self.key.digest} {[f'{each.__module__}.{each.__qualname__}' for each in self.key.definitions]} {details}"
        )

    def state_shapes(self, capacity: Capacity) -> tuple[EngineState, list[Any]]:
        """Those of the state on one device, and of a slot's snapshot."""

        def trace() -> Any:
            state = jax.eval_shape(lambda: new_state(self._speculator, capacity))
            return state, jax.eval_shape(self.layout.read_snapshot, state, _integers())

        return program_store.remembered(trace, self.stored_name("shapes", capacity))


def _integers(*shape: int, type: Any = jnp.int32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, type)


def _spans() -> jax.ShapeDtypeStruct:
    return _integers(1, 3)


@dataclasses.dataclass(frozen=True)
class Program(Generic[Argument, Output]):
    """A function from the state and one argument to an output and the next state. It is compiled on first use."""

    programs: "Programs"
    name: str
    size: int  # Its static width or draft length.
    function: Callable[[Any, EngineState, Any], tuple[Any, EngineState]]
    argument_shapes: Callable[[], Any]
    argument_layout: Any = SAME  # Over several devices.
    output_layout: Any = SAME
    writes_ahead: bool = False  # It may write positions past a text's end, which need pages.
    takes_weights: bool = True

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        programs = self.programs
        held, with_weights = flatten(programs.speculator) if self.takes_weights else ((), None)

        def program(weights: tuple[Array, ...], state: EngineState, argument: Any) -> tuple[Any, EngineState]:
            return self.function(with_weights and with_weights(weights), state, argument)

        program.__name__, placement = self.name, dataclasses.replace(programs.placement, platform=platform)
        layouts = (OWN, OWN, self.argument_layout), (self.output_layout, OWN)
        donated, overwrites = (1,) if programs.donates else (), programs.state_shapes.logits is not None
        jitted = placement.jit(program, *layouts, donate_argnums=donated, keep_unused=overwrites)
        return placement.lower(jitted, *placement.spread((tuple(held), programs.state_shapes)), self.argument_shapes())

    def start(self) -> program_cache.Compiling:
        """Compiles in the background, unless that has been done."""
        return self.programs.compile_once(self.name, self.size, self.lower)

    def start_if_stored(self) -> None:
        if self.programs.is_stored(self.name, self.size):
            self.start()

    @property
    def is_started(self) -> bool:
        return (self.name, self.size) in self.programs.compiling

    def compiled(self) -> jax.stages.Compiled:
        return self.start().result()

    def __call__(self, state: EngineState, argument: Argument) -> tuple[Output, EngineState]:
        return self.compiled()(self.programs.weights if self.takes_weights else (), state, argument)


class Programs:
    """The programs of one speculator and one size of state. Each method gives one; `step.py` says what it does."""

    def __init__(
        self, speculator: Speculator, capacity: Capacity, placement: Placement, signature: Signature | None = None
    ) -> None:
        """Until a program runs, `speculator` may be replaced by one of the same signature that has its weights."""
        self.speculator, self._signature = speculator, signature or Signature(speculator)
        ops, self.layout = speculator.target.ops, self._signature.layout
        rounds = int(_BURST_BYTES / self._signature.weight_bytes) if ops.is_memory_bound else 1
        self.burst = min(LONGEST_BURST, max(1, rounds))
        self.capacity, self.placement, self.donates = capacity, placement, ops.donates
        self._drafters, self.mask_words = len(speculator.drafters), -(-speculator.target.vocabulary_size // 32)
        self.state_shapes, self.snapshot_shapes = self._signature.state_shapes(capacity)
        self.compiling: dict[tuple[str, int], program_cache.Compiling] = {}
        modules = self._signature.key
        self._key = modules and (modules, capacity, placement.count, tuple(placement.devices))

    @functools.cached_property  # Tests put a drafter's script in its place.
    def weights(self) -> tuple[Array, ...]:
        return tuple(flatten(self.speculator)[0])

    @functools.cached_property
    def page_parts(self) -> list[tuple[Any, bool]]:
        """The shape of each array of a page, and whether it is the target's or a head's."""
        return self._parts(self.layout.page_shapes(self.state_shapes), in_pages=True)

    @functools.cached_property
    def snapshot_parts(self) -> list[tuple[Any, bool]]:
        return self._parts(self.snapshot_shapes, in_pages=False)

    def _parts(self, shapes: list[Any], in_pages: bool) -> list[tuple[Any, bool]]:
        owners, drafters = self.layout.owners(self.state_shapes, in_pages), self.speculator.drafters
        return [(shape, owner < 0 or bool(drafters[owner].taps)) for shape, owner in zip(shapes, owners, strict=True)]

    def is_stored(self, name: str, size: int) -> bool:
        return self._is_storable and program_store.has(self._stored_name(name, size))

    def compile_once(self, name: str, size: int, lower: Callable[[], jax.stages.Lowered]) -> program_cache.Compiling:
        if (name, size) not in self.compiling:
            compile = functools.partial(self._compile, name, size, lower)
            self.compiling[name, size] = program_cache.compile_once(self._key and (self._key, name, size), compile)
        return self.compiling[name, size]

    def _compile(self, name: str, size: int, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
        if not self._is_storable:
            return lower().compile()
        return program_store.executable(lower, self.placement.device, self._stored_name(name, size))

    @property
    def _is_storable(self) -> bool:
        """Other programs have JAX's own cache, which saves only XLA's part of compiling."""
        return self.placement.count == 1 and self.placement.device.platform == "cpu"

    def _stored_name(self, name: str, size: int) -> str | None:
        return self._signature.stored_name(name, size, self.capacity, self.placement.device.id)

    def new_state(self) -> EngineState:
        def empty(weights: tuple[Array, ...]) -> EngineState:
            return new_state(flatten(self.speculator)[1](weights), self.capacity)

        def lower() -> jax.stages.Lowered:
            return self.placement.lower(self.placement.jit(empty, (OWN,), OWN), self.weights)

        return self.compile_once("new_state", 0, lower).result()(self.weights)

    def prefill(self, width: int) -> Program[Spans, Array]:
        return self._pass("prefill", step.prefill, width, _spans)

    def prefill_images(self, width: int, sees_ahead: tuple[CacheKind, ...]) -> Program[tuple[np.ndarray, ...], Array]:
        embeddings = jax.ShapeDtypeStruct((width, self.speculator.target.width), jnp.float32)
        shapes = _spans(), embeddings, _integers(width, type=bool), _integers(width, 3)
        function = functools.partial(step.prefill_images, sees_ahead=sees_ahead)
        return self._pass("_".join(["prefill_images", *sees_ahead]), function, width, lambda: shapes)

    def prefill_with_logits(self, width: int) -> Program[Spans, Array]:
        return self._pass("prefill_with_logits", step.prefill_with_logits, width, _spans)

    def score(self, width: int) -> Program[Spans, Array]:
        return self._pass("score", step.score, width, _spans)

    def round(self, k: int) -> Program[Plans, Array]:
        return self._drafting_pass("round", functools.partial(step.run_burst, most=self.burst), k)

    def round_with_logits(self, k: int) -> Program[Plans, tuple[Array, Array]]:
        return self._drafting_pass("round_with_logits", step.run, k)

    def propose(self, k: int) -> Program[Plans, Array]:
        return self._drafting_pass("propose", step.offer, k)

    def verify(self, k: int) -> Program[tuple[np.ndarray, np.ndarray, np.ndarray], tuple[Array, Array]]:
        count = self.capacity.slots
        shapes = _integers(count, k), _integers(count), _integers(count * (k + 1), self.mask_words, type=jnp.uint32)
        return self._pass("verify", step.verify_offer, k, lambda: shapes)

    def read_snapshot(self) -> Program[Index, list[Array]]:
        return self._read("read_snapshot", self.layout.read_snapshot)

    def write_snapshot(self) -> Program[tuple[Index, list[Any]], None]:
        return self._write("write_snapshot", self.layout.write_snapshot, self.layout.read_snapshot)

    def read_page(self) -> Program[Index, list[Array]]:
        return self._read("read_page", self.layout.read_page)

    def write_page(self) -> Program[tuple[Index, list[Any]], None]:
        return self._write("write_page", self.layout.write_page, self.layout.read_page)

    def move_from(self, smaller: "Programs") -> Program[EngineState, None]:
        def function(_: Any, state: EngineState, old: EngineState) -> Any:
            return None, self.layout.moved_into(state, old)

        def shapes() -> Any:
            return self.placement.spread(smaller.state_shapes)

        old = smaller.capacity
        return Program(self, f"move_{old.pages}_pages", old.context, function, shapes, OWN, takes_weights=False)

    def _pass(self, name: str, function: Callable[..., Any], size: int, shapes: Callable[[], Any]) -> Program[Any, Any]:
        return Program(self, name, size, lambda modules, state, given: function(modules, state, given, size), shapes)

    def _drafting_pass(self, name: str, function: Callable[..., Any], k: int) -> Program[Plans, Any]:
        def plans() -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self._drafters, self.capacity.slots, Plan.size(k)), jnp.float32)

        return dataclasses.replace(self._pass(name, function, k, plans), writes_ahead=True)

    def _read(self, name: str, read: Callable[..., list[Array]]) -> Program[Index, list[Array]]:
        def function(_: Any, state: EngineState, index: Array) -> Any:
            return read(state, index), state

        return Program(self, name, 0, function, _integers, output_layout=OWN, takes_weights=False)

    def _write(self, name: str, write: Callable[..., EngineState], read: Callable[..., Any]) -> Program[Any, None]:
        def shapes() -> Any:
            return _integers(), self.placement.spread(jax.eval_shape(read, self.state_shapes, _integers()))

        def function(_: Any, state: EngineState, given: Any) -> Any:
            return None, write(state, *given)

        return Program(self, name, 0, function, shapes, (SAME, OWN), takes_weights=False)
