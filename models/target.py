"""What every family has in common: an embedding, a stack of blocks, a norm and an output layer."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxspec.errors import InputError
from jaxspec.models.cache import NO_CACHE, Cache, CacheKind
from jaxspec.models.config import Config
from jaxspec.models.gguf_table import GgufTable
from jaxspec.models.layers.attention import LayerIndex, Mixer
from jaxspec.models.layers.base import Layer, Rngs, Stream
from jaxspec.models.layers.linear import Embedding, Linear
from jaxspec.models.layers.moe import Experts
from jaxspec.models.modules import ModuleList, walk, weight_bytes
from jaxspec.ops.interface import CacheFormat, Norm, Packed, Rows


class Dimensions(NamedTuple):
    """All that a draft head must agree with."""

    depth: int
    width: int
    vocabulary: int
    embedding_scale: float = 1.0


class Block(nnx.Module):
    """One layer of a family: something that mixes positions, and then an MLP or a mixture of experts."""

    @property
    def mixer(self) -> Mixer:
        """The part that mixes positions, and so has a cache."""
        return next(part for part in vars(self).values() if isinstance(part, Mixer))

    def __call__(self, x: Stream, rows: Rows, cache: Cache, layer: LayerIndex) -> tuple[Stream, Cache]:
        raise NotImplementedError


class Decoder(nnx.Module):
    """What transformers keeps under `model.`"""

    def __init__(self, embed_tokens: Embedding, layers: Sequence[Block], **others: Layer) -> None:
        self.embed_tokens, self.layers = embed_tokens, ModuleList(layers)
        self.add(**others)

    def add(self, **layers: Layer) -> None:
        for name, layer in layers.items():
            setattr(self, name, layer)


class Target(Layer):
    """A language model. Calling it is for people and for training; the engine uses `forward` and `logits`."""

    config_type: ClassVar[type[Config]]
    gguf: ClassVar[GgufTable]
    # Parts of parameters' names, and how published safetensors spell them where that is not as transformers does now.
    published_names: ClassVar[Mapping[str, str]] = {}
    # The prefixes of tensors that a file may have, and that are no part of the text model.
    skipped_tensors: ClassVar[tuple[str, ...]] = ()
    final_norm_name: ClassVar[str] = "norm"
    has_grid_positions: ClassVar[bool] = False  # Whether an image moves the positions after it, as under M-RoPE.

    embedding_scale, logit_scale = 1.0, 1.0
    logit_cap: float | None = None  # Logits become cap * tanh(logits / cap).

    def __init__(self, config: Any, new_block: Callable[..., Block], *, rngs: Rngs) -> None:
        width = config.hidden_size
        self.config, self.max_context = config, config.max_context
        self.model = Decoder(
            Embedding(config.vocab_size, width, rngs=rngs),
            [new_block(config, layer, rngs=rngs) for layer in range(config.num_hidden_layers)],
            **{self.final_norm_name: config.new_norm(width, rngs)},
        )
        self.lm_head = None if config.tie_word_embeddings else Linear(width, config.vocab_size, rngs=rngs)

    def __call__(self, tokens: Int[ArrayLike, "*batch time"], *, output_hidden_states: bool = False) -> Any:
        """The logits after each token, as float32 [*batch, time, vocabulary].

        With `output_hidden_states`, also a tuple of [*batch, time, width]: the residual stream as it enters each
        block, and as it leaves the last one, before the final norm.
        """
        tokens, rows = self.whole_sequences(tokens)
        boundaries = range(len(self.blocks) + 1) if output_hidden_states else ()
        x, states, _ = self.forward(tokens.reshape(-1), rows, NO_CACHE, boundaries)
        logits = self.logits(x, rows).reshape(*tokens.shape, -1)
        return (logits, tuple(each.reshape(*tokens.shape, -1) for each in states)) if output_hidden_states else logits

    def forward(
        self,
        tokens: Int[Array, " rows"],
        rows: Rows,
        cache: Cache,
        taps: Sequence[int] = (),
        last: Rows | None = None,
        images: tuple[Stream, Bool[Array, " rows"]] | None = None,
    ) -> tuple[Stream, tuple[Stream, ...], Cache]:
        """The residual stream after the last block, and at each boundary in `taps`: boundary b enters block b.

        With `last`, each span's last row, the first result is for those rows alone. `images` has embeddings, and the
        rows that take them in place of their tokens'.
        """
        tokens = tokens if images is None else jnp.where(images[1], 0, tokens)
        x = self.embed(tokens, rows)
        stream = [x if images is None else jnp.where(images[1][:, None], images[0], x)]
        cached: collections.Counter[CacheKind] = collections.Counter()
        narrow = len(self.blocks) if last is None else max([self._blocks_for_all_rows, *taps])
        for index, (block, extra) in enumerate(
            zip(self.blocks, self.block_inputs(tokens, stream[0], rows), strict=True)
        ):
            kind = block.mixer.cache_kind
            if not block.mixer.borrows:
                cached[kind] += 1
            run, layer, x = functools.partial(_run_block, *nnx.split(block)), np.int32(cached[kind] - 1), stream[-1]
            if index < narrow or not block.mixer.borrows:  # Where only the cache is used, XLA drops the rest.
                x, cache = run(x, rows, cache, layer, *extra)
            if index >= narrow:
                x = stream[-1][rows.last] if index == narrow else stream[-1]
                x, cache = run(x, last, cache, layer, *(each[rows.last] for each in extra))
            # A tap must not change how XLA fuses a block with the next, and so how it rounds.
            stream.append(self.ops.barrier(x))
        x = stream[-1][rows.last] if last is not None and narrow == len(self.blocks) else stream[-1]
        return x, tuple(stream[boundary] for boundary in taps), cache.after(rows)

    @property
    def _blocks_for_all_rows(self) -> int:
        """Of the later ones, a prompt needs only the keys and values of one, and their last row."""
        writing = max(index for index, block in enumerate(self.blocks) if not block.mixer.borrows)
        if not self.ops.is_width_invariant:
            return len(self.blocks)
        return writing + (self.blocks[writing].mixer.cache_kind == "recurrent")  # Such a state cannot take a row twice.

    def embed(self, tokens: Int[Array, " rows"], rows: Rows) -> Stream:
        x = self.embedding(tokens, rows)
        return x if self.embedding_scale == 1 else self.ops.barrier(self.embedding_scale * x)

    def block_inputs(self, tokens: Int[Array, " rows"], embedded: Stream, rows: Rows) -> list[tuple[Array, ...]]:
        """What each block is given after the usual arguments."""
        return [()] * len(self.blocks)

    def logits(self, x: Stream, rows: Rows) -> Float[Array, "rows vocabulary"]:
        return self.scores(x, rows, self.output(), "logits")

    def scores(self, x: Stream, rows: Rows, output: Packed, label: str) -> Float[Array, "rows outputs"]:
        """The logits by the output layer's matrix, or by a part of it."""
        norm = self.final_norm()
        if not self.logit_cap:
            return self.ops.linear(x, rows, (output,), norm=norm, scale=self.logit_scale, label=label)
        norm = norm._replace(scale=norm.scale * (self.logit_scale / self.logit_cap))
        return self.ops.linear(x, rows, (output,), norm=norm, activation="tanh", scale=self.logit_cap, label=label)

    def limit_context(self, context: int) -> None:
        """Is told the most positions that a text will have, where the user has set that. Few families care."""

    def new_cache(self, slots: int, context: int, format: CacheFormat) -> Cache:
        return Cache.for_layers(self.ops, self.cached_heads, slots, context, format)

    def whole_sequences(self, tokens: Int[ArrayLike, "*batch time"]) -> tuple[Int[Array, "*batch time"], Rows]:
        """The tokens, checked as far as they are known, and the rows of a pass with a span for each sequence."""
        is_known, tokens = not isinstance(tokens, jax.core.Tracer), _token_array(tokens)
        if is_known and not 0 <= np.min(np.asarray(tokens)) <= np.max(np.asarray(tokens)) < self.vocabulary_size:
            raise InputError(f"Token ids must be from 0 to {self.vocabulary_size - 1:,}. Use this model's tokenizer.")
        time = tokens.shape[-1]
        if time > self.max_context:
            raise InputError(f"There are {time:,} tokens, and this model's limit is {self.max_context:,}. Give fewer.")
        spans = np.arange(tokens.size // time)
        return tokens, Rows.of(spans, np.zeros_like(spans), np.full_like(spans, time), time)  # type: ignore[arg-type]

    # The parts under names that hold for every family. Drafters borrow them.

    @property
    def embedding(self) -> Embedding:
        return self.model.embed_tokens

    @property
    def blocks(self) -> Sequence[Block]:
        return self.model.layers

    def final_norm(self) -> Norm:
        return getattr(self.model, self.final_norm_name).operands()

    def output(self) -> Packed:
        """The output layer's matrix."""
        return self.embedding.table() if self.lm_head is None else self.lm_head.segments()[0]

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.entries

    @property
    def width(self) -> int:
        return self.embedding.width

    @property
    def dimensions(self) -> Dimensions:
        return Dimensions(len(self.blocks), self.width, self.vocabulary_size, self.embedding_scale)

    @property
    def cached_heads(self) -> dict[CacheKind, list[Any]]:
        """The heads of each layer that has a cache, by its kind."""
        heads = collections.defaultdict(list)
        for mixer in (block.mixer for block in self.blocks if not block.mixer.borrows):
            heads[mixer.cache_kind].append(mixer.heads)
        return dict(heads)

    @property
    def can_rewind(self) -> bool:
        """Whether a text can resume at any position that has been read."""
        return all(block.mixer.cache_kind == "pages" for block in self.blocks)

    @property
    def expert_layers(self) -> list[Experts]:
        return [part for _, part in walk(self) if isinstance(part, Experts)]

    @property
    def output_bytes(self) -> int:
        return weight_bytes(self.embedding if self.lm_head is None else self.lm_head)

    @property
    def bytes_a_pass(self) -> float:
        """The bytes of weights that one row reads."""
        unread = sum(
            weight_bytes(each) * (1 - each.routing.chosen / each.routing.experts) for each in self.expert_layers
        )
        return weight_bytes(self.blocks) - unread + self.output_bytes


@functools.partial(jax.jit, static_argnums=0)
def _run_block(graph: Any, state: Any, *arguments: Any) -> tuple[Stream, Cache]:
    """Runs a block under `jit`, so that like blocks are traced once. That is most of the start-up time."""
    return nnx.merge(graph, state)(*arguments)


def _token_array(tokens: Any) -> Array:
    try:
        array = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
    except ValueError:  # Sequences of different lengths.
        array = np.empty(0)
    if not (array.ndim and array.size and jnp.issubdtype(array.dtype, jnp.integer)):
        raise InputError("A model takes token ids as whole numbers, [batch, time]. Pad sequences at their ends.")
    return array  # type: ignore[return-value]
