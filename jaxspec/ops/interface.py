"""What models and backends agree on: the rows of a pass, packed weights, and the ops themselves."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.ops.matrix import Matrix
from jaxspec.ops.sampler_settings import Allowed, SamplerSettings

PAGE_TOKENS = 32
CACHE_BLOCK = 32  # Features that share a scale in a quantised cache.
CACHE_BLOCK_BYTES = {"f32": 128, "f16": 64, "q8_0": 34, "q4_0": 18}

Activation = Literal["none", "gelu", "swiglu", "clamped_swiglu", "geglu", "tanh"]
ACTIVATIONS = get_args(Activation)
GATED = ("swiglu", "clamped_swiglu", "geglu")

SetLive = Callable[[Array, tuple[Any, ...], Array, Array], Array]  # `Ops.set_live`
Pool = Any  # The pages of all layers, as a pytree in the backend's own layout.


def static() -> Any:
    """Marks a field of a pytree dataclass as part of its structure."""
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of a pass: spans of `width` consecutive positions, each in one slot.

    Only a span's first `count` rows are live. A dead row writes nothing to a cache, and its results are unspecified.
    """

    spans: Int[Array, "spans 3"]
    width: int = static()

    @classmethod
    def of(
        cls, slot: Int[Array, " spans"], start: Int[Array, " spans"], count: Int[Array, " spans"], width: int
    ) -> "Rows":
        return cls(jnp.stack([slot, start, count], axis=1).astype(jnp.int32), width)

    @property
    def size(self) -> int:
        return self.spans.shape[0] * self.width

    @property
    def slot(self) -> Int[Array, " spans"]:
        return self.spans[:, 0]

    @property
    def start(self) -> Int[Array, " spans"]:
        return self.spans[:, 1]

    @property
    def count(self) -> Int[Array, " spans"]:
        return self.spans[:, 2]

    @property
    def positions(self) -> Int[Array, "spans width"]:
        return self.start[:, None] + jnp.arange(self.width)

    @property
    def last(self) -> Int[Array, " spans"]:
        """The index of each span's last live row."""
        return jnp.arange(len(self.spans)) * self.width + jnp.maximum(self.count - 1, 0)

    @property
    def live(self) -> Bool[Array, "spans width"]:
        return jnp.arange(self.width) < self.count[:, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A weight matrix [outputs, inputs] of one type, in the layout of the backend that packed it."""

    arrays: tuple[Any, ...]
    type: str = static()
    outputs: int = static()
    inputs: int = static()

    def first(self, outputs: int) -> "Packed":
        """Its first rows, without a copy."""
        return dataclasses.replace(self, outputs=outputs)


class Norm(NamedTuple):
    """An RMS norm, or a layer norm where `centered`."""

    scale: Float[Array, " features"]
    bias: Float[Array, " features"] | None
    epsilon: float
    centered: bool


@dataclasses.dataclass(frozen=True)
class Rope:
    """Feature i turns with feature i + len(frequencies); later features do not turn."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0


@dataclasses.dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    size: int
    scale: float
    window: int = 0  # Positions that a row sees, its own included; 0 for all.
    # For drafters that guess a block at once:
    sees_span: bool = False  # A row also sees the later live rows of its span.
    window_from_start: bool = False  # The window is the positions just before the span, for all of its rows.
    keys_as_values: bool = False  # There are no values of its own: they are the keys, before their norm and RoPE.
    # For layers that share a cache:
    lends: bool = False  # Later layers may attend to its keys and values.
    borrows: bool = False  # It has queries alone, and writes nothing.

    @property
    def features(self) -> int:
        """Of a row's queries, and the keys and values that follow them."""
        new_heads = 0 if self.borrows else self.kv if self.keys_as_values else 2 * self.kv
        return (self.queries + new_heads) * self.size


class HeadWeights(NamedTuple):
    """What some families learn inside attention. A norm spans one head or all heads, as its size says."""

    sinks: Float[Array, " heads"] | None = None
    query_norm: Float[Array, " features"] | None = None
    key_norm: Float[Array, " features"] | None = None
    epsilon: float = 0.0
    value_norm: Float[Array, " size"] | None = None


@dataclasses.dataclass(frozen=True)
class CacheFormat:
    type: str = "f16"
    rotate: bool = True
    pool_pages: int = 0  # Of full attention, shared by all slots. With 0, each slot has pages for its whole context.

    @property
    def quantized(self) -> bool:
        return self.type in ("q8_0", "q4_0")

    def rotations(self, head_size: int) -> tuple[int, int]:
        """The block sizes of the Hadamard rotations of queries and keys, and of values; 0 for none."""
        if not (self.quantized and self.rotate):
            return 0, 0
        largest = head_size & -head_size
        return largest, min(largest, 64)

    def token_bytes(self, heads: Heads) -> int:
        """What one position takes in one layer."""
        return 2 * heads.kv * -(-heads.size // CACHE_BLOCK) * CACHE_BLOCK_BYTES[self.type]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """Keys and values. Position p of a slot lies in page table[slot, p // PAGE_TOKENS] of the pool."""

    pool: Pool
    table: Int[Array, "slots pages_per_slot"]
    format: CacheFormat = static()  # noqa: RUF009  (a field, not a default)


@dataclasses.dataclass(frozen=True)
class Routing:
    """A row runs the `chosen` experts with the best scores, weighted by the softmax or the sigmoid of their logits."""

    experts: int
    chosen: int
    sigmoid: bool = False
    renormalize: bool = True  # Whether a row's weights are scaled to sum to 1.
    scale: float = 1.0  # Multiplies the weights after that.
    held: int = 0  # How many of the experts this device holds, where devices share them.


class ExpertWeights(NamedTuple):
    """Each stack is one matrix of all experts, one below the other, each padded to `Ops.row_multiple` outputs."""

    gate: Packed
    up: Packed
    down: Packed
    up_bias: Float[Array, "experts 2*inner"] | None = None  # The gate's, then up's.
    down_bias: Float[Array, "experts width"] | None = None
    choice_bias: Float[Array, " experts"] | None = None  # Added to the sigmoids for the choice, not for the weights.
    first: Int[Array, "1"] | None = None  # The first of the `Routing.held` experts that the stacks and biases have.
    key: Int[Array, "1"] | None = None  # The layer's name in an `ExpertStore`. The stacks then have no arrays.
    output_scale: Float[Array, " experts"] | None = None  # Multiplies each expert's weight.


@dataclasses.dataclass(frozen=True)
class DeltaHeads:
    keys: int  # There are as many query heads.
    values: int
    key_size: int
    value_size: int
    conv_size: int  # Positions that the convolution sees.
    tiled: bool = False  # Value head m reads key head m % keys; otherwise m // (values // keys).

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, all keys, then all values."""
        return 2 * self.keys * self.key_size + self.values * self.value_size


class DeltaWeights(NamedTuple):
    convolution: Float[Array, "conv_size channels"]
    decay: Float[Array, "2 value_heads"]  # A state decays by exp(decay[0] * softplus(input + decay[1])).
    norm: Float[Array, " value_size"]
    epsilon: float


class DeltaMemory(NamedTuple):
    """The journal holds position p's channels, strengths and decays, as they came in, at row p % its length."""

    state: Float[Array, "layers slots value_heads ..."]  # In the backend's own layout.
    journal: Float[Array, "layers slots positions channels+2*value_heads"]


@dataclasses.dataclass(frozen=True)
class ConvShape:
    channels: int
    conv_size: int  # Positions that the convolution sees.


@dataclasses.dataclass(frozen=True)
class Ops(abc.ABC):
    """A backend. Activations are float32, one line for each row of the pass."""

    name: ClassVar[str]
    # Whether a row's bits are the same in a pass of any size, and so in a prefill and in a batch.
    is_width_invariant: ClassVar[bool] = False
    tile: ClassVar[int | None]  # Otherwise a round runs in passes of exactly so many rows a span.
    skips_dead_rows: ClassVar[bool] = False
    is_memory_bound: ClassVar[bool] = False  # Whether even a small model's pass takes the time of reading its weights.
    row_multiple: ClassVar[int] = 1  # A packed matrix can be cut only at multiples of so many outputs.
    donates: ClassVar[bool] = True  # Whether a program may take over its argument's memory.

    def barrier(self, values: Any) -> Any:
        """Keeps the compiler from fusing across this point, where that could change the rounding."""
        return values

    def set_live(self, array: Array, where: tuple[Any, ...], values: Array, live: Bool[Array, "..."]) -> Array:
        """array[where] = values, for the live entries. XLA drops the others, whose last index is past the end."""
        return array.at[(*where[:-1], jnp.where(live, where[-1], array.shape[len(where) - 1]))].set(values, mode="drop")

    def reserve(self, shape: jax.ShapeDtypeStruct) -> Array:
        """An array of any values. It may take memory only as it is written."""
        return jnp.zeros(shape.shape, shape.dtype)

    def top_k(self, scores: Float[Array, "rows scores"], count: int) -> Int[Array, "rows count"]:
        """Where each row's highest scores are, best first."""
        return jax.lax.top_k(scores, count)[1]

    @abc.abstractmethod
    def pack(self, matrix: Matrix) -> Packed:
        """Reads a matrix onto the device without widening it. One that has no data gives shapes alone."""

    @abc.abstractmethod
    def embed(self, ids: Int[Array, " rows"], rows: Rows, table: Packed) -> Float[Array, "rows width"]: ...

    @abc.abstractmethod
    def norm(
        self,
        x: Float[Array, "rows width"],
        rows: Rows,
        norm: Norm,
        residual: Float[Array, "rows width"] | None = None,
        gain: Float[Array, "1"] | None = None,
    ) -> Float[Array, "rows width"]:
        """(norm(x) + residual) * gain. A norm that is narrower than a row applies to each part of its size."""

    @abc.abstractmethod
    def linear(
        self,
        x: Float[Array, "rows inputs"],
        rows: Rows,
        segments: tuple[Packed, ...],
        *,
        norm: Norm | None = None,
        bias: Float[Array, " all_outputs"] | None = None,
        activation: Activation = "none",
        scale: float = 1.0,
        residual: Float[Array, "rows outputs"] | None = None,
        label: str = "linear",
    ) -> Float[Array, "rows outputs"]:
        """scale * activation(norm(x) @ segments.T + bias) + residual.

        A gated activation takes two segments: gate and up.
        """

    @abc.abstractmethod
    def linear_by_head(
        self, x: Float[Array, "rows heads inputs"], rows: Rows, stack: Packed, outputs: int, label: str
    ) -> Float[Array, "rows heads outputs"]:
        """Each head times a matrix of its own. They lie one below the other, each padded to `row_multiple` outputs."""

    @abc.abstractmethod
    def rope_table(self, rows: Rows, rope: Rope) -> Float[Array, "rows 2*pairs"]:
        """Each row's cosines, then its sines. They are the `cos_sin` of `attention`."""

    @abc.abstractmethod
    def new_pool(self, layers: int, pages: int, heads: Heads, format: CacheFormat) -> Pool: ...

    @abc.abstractmethod
    def attention(
        self,
        qkv: Float[Array, "rows features"],
        rows: Rows,
        pages: Pages,
        layer: Int[Array, ""],
        heads: Heads,
        cos_sin: Float[Array, "rows 2*pairs"] | None,
        weights: HeadWeights,
    ) -> tuple[Float[Array, "rows queries*size"], Pool]:
        """Writes the rows' keys and values, then attends to what the cache holds, as the cache has rounded it.

        With no query heads it only writes.
        """

    @abc.abstractmethod
    def gate(
        self, x: Float[Array, "rows width"], rows: Rows, logits: Float[Array, "rows width"]
    ) -> Float[Array, "rows width"]:
        """x * sigmoid(logits)"""

    @abc.abstractmethod
    def experts(
        self,
        x: Float[Array, "rows width"],
        rows: Rows,
        norm: Norm,
        logits: Float[Array, "rows logits"],
        experts: ExpertWeights,
        routing: Routing,
        activation: Activation,
        shared: Float[Array, "rows width"] | None = None,
        residual: Float[Array, "rows width"] | None = None,
    ) -> Float[Array, "rows width"]:
        """The weighted sum of each row's chosen gated MLPs on norm(x), added to `residual`.

        Experts that no live row chose are not read.
        With `shared`, the logits have one more column, and its sigmoid times `shared` is added too.
        """

    @abc.abstractmethod
    def new_delta_state(self, layers: int, slots: int, heads: DeltaHeads) -> Array: ...

    @abc.abstractmethod
    def delta_rule(
        self,
        x: Float[Array, "rows features"],
        rows: Rows,
        memory: DeltaMemory,
        advance: Int[Array, "spans 2"],
        layer: Int[Array, ""],
        heads: DeltaHeads,
        weights: DeltaWeights,
    ) -> tuple[Float[Array, "rows value_heads*value_size"], DeltaMemory]:
        """Gated DeltaNet's convolution, recurrence and gated norm. `x` has channels, gates, strengths, then decays.

        A span's stored state covers the positions below advance[0], and counts as zero if there are none. The op
        replays the journal from there to the span's start, runs the rows and journals them. It stores the state
        that covers the positions below advance[1], which lies from advance[0] to the span's end.
        """

    @abc.abstractmethod
    def short_conv(
        self,
        x: Float[Array, "rows 3*channels"],
        rows: Rows,
        journal: Float[Array, "layers slots positions channels"],
        layer: Int[Array, ""],
        weights: Float[Array, "conv_size channels"],
    ) -> tuple[Float[Array, "rows channels"], Float[Array, "layers slots positions channels"]]:
        """output_gate * convolution(input_gate * input), where `x` has the input gate, the output gate, the input.

        The convolution is causal, over each channel by itself. The journal holds position p's gated input at row
        p % its length.
        """

    @abc.abstractmethod
    def fwht(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        """The orthonormal Walsh-Hadamard transform, in Sylvester order."""

    @abc.abstractmethod
    def sample(
        self,
        logits: Float[Array, "rows vocabulary"],
        rows: Rows,
        history: Int[Array, "slots capacity"],
        settings: SamplerSettings,
        allowed: Allowed | None = None,
    ) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
        """Each row's next token, and the margin in logits by which it beat the runner-up.

        The token maximises logit + temperature * noise among those that the filters leave. The repeat penalty
        applies first, to the tokens in the slot's history up to the row's own position. Then come the
        presence and frequency penalties, on those from the answer's start, the biases, and `allowed`. All
        penalties may be held to a window of the last tokens. The steps of `sampler_settings.py` come last.
        """

    def all_finite(self, x: Float[Array, "rows width"], rows: Rows) -> Bool[Array, " rows"]:
        """Whether each live row is free of NaN and infinity."""
        return (jnp.abs(x) < jnp.inf).all(axis=1)  # Apple's plugins may lack `is_finite`.

    @abc.abstractmethod
    def matches(
        self, history: Int[Array, "slots capacity"], length: Int[Array, " slots"], count: int, longest: int
    ) -> tuple[Int[Array, "slots count"], Int[Array, "slots count"]]:
        """Earlier places where each text's ending occurs: the position after each, and how many tokens match.

        A match counts up to `longest` tokens. The longest come first, and of equals the latest. The rest are 0.
        """
