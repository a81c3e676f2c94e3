"""What the encoders have in common: a transformer over an image's patches, of which each square becomes one token."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxspec.models.cache import CacheKind
from jaxspec.models.config import Config, invalid
from jaxspec.models.layers.attention import checked_heads
from jaxspec.models.layers.base import Layer, Rngs, Stream
from jaxspec.models.layers.linear import Embedding, Linear
from jaxspec.models.layers.norm import LayerNorm
from jaxspec.models.modules import ModuleList
from jaxspec.models.target import Target
from jaxspec.ops.interface import PAGE_TOKENS, CacheFormat, Heads, HeadWeights, Pages, Rows

Places = Int[Array, "patches 2"]  # Each patch's line and column.
Size = tuple[int, int]  # Width and height.


class VisionConfig(Config):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    patch_size: int
    image_size: int  # The side, in pixels, that the table of positions covers.
    merge: int  # Patches along the side of a token.
    text_width: int
    layer_norm_eps: float = 1e-6
    longest_edge: int | None = None
    least_pixels: int = 65536
    most_pixels: int = 2**22
    is_clipped: bool = False
    standardize: bool = False

    def check(self) -> None:
        if self.hidden_size % (4 * self.num_attention_heads):
            raise invalid("hidden_size", self.hidden_size, "a multiple of four times the heads")

    @property
    def heads(self) -> Heads:
        count = self.num_attention_heads
        heads = checked_heads(count, count, self.hidden_size // count)
        return Heads(count, count, heads.size, heads.scale, sees_span=True)

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge


class Cut(NamedTuple):
    """What is encoded at once: the image resized to each of the sizes in turn, and then a box of it."""

    sizes: tuple[Size, ...]
    box: tuple[int, int, int, int]

    @classmethod
    def whole(cls, *sizes: Size) -> "Cut":
        return cls(sizes, (0, 0, *sizes[-1]))


class VisionBlock(Layer):
    """SigLIP's."""

    input_names: ClassVar[Sequence[str]] = ("attn_q", "attn_k", "attn_v")

    def __init__(self, config: VisionConfig, *, rngs: Rngs) -> None:
        width, inner, self.heads = config.hidden_size, config.intermediate_size, config.heads
        self.ln1, self.ln2 = (LayerNorm(width, config.layer_norm_eps, rngs=rngs) for _ in range(2))
        for name in self.input_names:
            setattr(self, name, Linear(width, 3 * width // len(self.input_names), bias=True, rngs=rngs))
        self.attn_out = Linear(width, width, bias=True, rngs=rngs)
        self.ffn_up, self.ffn_down = (
            Linear(width, inner, bias=True, rngs=rngs),
            Linear(inner, width, bias=True, rngs=rngs),
        )

    def __call__(self, x: Stream, rows: Rows, pages: Pages, cos_sin: Array | None) -> tuple[Stream, Any]:
        first, *others = (getattr(self, name) for name in self.input_names)
        qkv = first(x, rows, beside=others, norm=self.ln1)
        attended, pool = self.ops.attention(qkv, rows, pages, jnp.int32(0), self.heads, cos_sin, HeadWeights())
        x = self.attn_out(attended, rows, residual=x)
        return self.ffn_down(self.ffn_up(x, rows, norm=self.ln2, activation="gelu"), rows, residual=x), pool


class Parts(nnx.Module):
    def __init__(self, **parts: Any) -> None:
        for name, part in parts.items():
            setattr(self, name, part)


class Encoder(Layer):
    projector_type: ClassVar[str]  # llama.cpp's name.
    published_names: ClassVar[Mapping[str, str]]  # Patterns in the names of safetensors, and what takes their place.
    placeholder: ClassVar[str]  # The token that stands in the prompt for each of an image's.
    resampling: ClassVar[str]  # Pillow's filter.
    # What the chat template does with a list of parts, and not with a text:
    trims_texts: ClassVar[bool] = False
    dropped_before: ClassVar[str] = ""  # A pattern, before an image.
    block_type: ClassVar[Any] = VisionBlock

    mm: Any

    def __init__(self, config: VisionConfig, *, rngs: Rngs) -> None:
        self.config, width, side = config, config.hidden_size, config.image_size // config.patch_size
        self.v: Any = Parts(
            patch_embd=Linear(3 * config.patch_size**2, width, bias=True, rngs=rngs),
            position_embd=Embedding(side**2, width, rngs=rngs),
            blk=ModuleList([self.block_type(config, rngs=rngs) for _ in range(config.num_hidden_layers)]),
            post_ln=LayerNorm(width, config.layer_norm_eps, rngs=rngs),
        )

    def __call__(
        self,
        patches: Float[Array, "patches 3*patch*patch"],
        places: Places,
        count: Int[Array, ""],
        cache_type: str = "f32",
    ) -> Float[Array, "tokens text_width"]:
        """The first `count` patches are live. Those of one token follow each other, and pixels run from -1 to 1."""
        zero, merged, page_count = jnp.zeros(1), self.config.merge**2, -(-len(patches) // PAGE_TOKENS)
        rows, tokens = (Rows.of(zero, zero, jnp.full(1, count // n), len(patches) // n) for n in (1, merged))
        x = self.v.patch_embd(patches, rows, residual=self.positions(places, rows))
        format, table, cos_sin = CacheFormat(cache_type), jnp.arange(page_count)[None], self.cos_sin(places)
        pool = self.ops.new_pool(1, page_count, self.config.heads, format)
        for block in self.v.blk:  # Each writes over the keys and values of the one before.
            x, pool = block(x, rows, Pages(pool, table, format), cos_sin)
        return self.project(x, rows, tokens)

    def positions(self, places: Places, rows: Rows) -> Stream:
        return self.v.position_embd(
            places[:, 0] * (self.config.image_size // self.config.patch_size) + places[:, 1], rows
        )

    def cos_sin(self, places: Places) -> Array | None:
        return None

    def project(self, x: Stream, rows: Rows, tokens: Rows) -> Stream:
        raise NotImplementedError

    def layout(self, size: Size) -> list[str | Cut]:
        """What stands in the prompt for an image of this size."""
        raise NotImplementedError

    def sees_ahead(self, target: Target) -> tuple[CacheKind, ...]:
        """The kinds of layer in which an image's tokens see each other both ways."""
        return ()


def axial_table(places: Places, head_size: int, base: float) -> Float[Array, "patches head_size"]:
    """The first half of RoPE's pairs turns by the first coordinate, and the other by the second."""
    frequencies = base ** -np.linspace(0, 1, head_size // 4, endpoint=False, dtype=np.float32)
    angles = (places[:, :, None] * frequencies).reshape(len(places), -1)
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1)


SIGLIP_NAMES = {
    r"^.*vision_(model|tower)\.": "v.",
    r"embeddings\.patch_embedding": "patch_embd",
    r"embeddings\.position_embedding": "position_embd",
    r"encoder\.layers": "blk",
    r"self_attn\.(q|k|v|out)_proj": r"attn_\1",
    r"layer_norm(\d)": r"ln\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    "post_layernorm": "post_ln",
}
