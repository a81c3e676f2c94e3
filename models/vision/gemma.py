"""Gemma's encoders. A token is the mean of its patches. Gemma 3's is SigLIP, and Gemma 4's has Gemma's blocks."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.models.cache import CacheKind
from jaxspec.models.layers.base import ONES, ZEROS, Layer, Rngs, Stream, parameter
from jaxspec.models.layers.linear import Embedding, Linear
from jaxspec.models.layers.norm import RMSNorm
from jaxspec.models.modules import ModuleList
from jaxspec.models.target import Target
from jaxspec.models.vision.encoder import SIGLIP_NAMES, Cut, Encoder, Parts, Places, Size, VisionConfig, axial_table
from jaxspec.ops.interface import HeadWeights, Norm, Pages, Rows

MOST_TOKENS = 280
BOUNDS = ("input_min", "input_max", "output_min", "output_max")


class Gemma3Encoder(Encoder):
    projector_type, placeholder, resampling = "gemma3", "<image_soft_token>", "BILINEAR"
    published_names: ClassVar = {
        **SIGLIP_NAMES,
        r"^.*mm_input_projection_weight": "mm.input_projection.weight",
        r"^.*mm_soft_emb_norm": "mm.soft_emb_norm",
    }
    trims_texts = True

    def __init__(self, config: VisionConfig, *, rngs: Rngs) -> None:
        super().__init__(config, rngs=rngs)
        norm = RMSNorm(config.hidden_size, config.layer_norm_eps, offset=1, rngs=rngs)
        self.mm = Parts(soft_emb_norm=norm, input_projection=Linear(config.hidden_size, config.text_width, rngs=rngs))

    def project(self, x: Stream, rows: Rows, tokens: Rows) -> Stream:
        means = self.v.post_ln(x, rows).reshape(tokens.size, -1, x.shape[1]).mean(axis=1)
        return self.mm.input_projection(means, tokens, norm=self.mm.soft_emb_norm)

    def layout(self, size: Size) -> list[str | Cut]:
        return ["\n\n<start_of_image>", Cut.whole((self.config.image_size,) * 2), "<end_of_image>\n\n"]

    def sees_ahead(self, target: Target) -> tuple[CacheKind, ...]:
        return "pages", "ring"


class Gemma4VisionBlock(Layer):
    def __init__(self, config: VisionConfig, *, rngs: Rngs) -> None:
        width, inner, self.epsilon = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self.heads, self.is_clipped = dataclasses.replace(config.heads, scale=1.0), config.is_clipped
        shapes = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
        for name, shape in (
            shapes | {"ffn_gate": (width, inner), "ffn_up": (width, inner), "ffn_down": (inner, width)}
        ).items():
            setattr(self, name, Linear(*shape, rngs=rngs))
            for bound in BOUNDS if config.is_clipped else ():
                setattr(self, f"{name}_{bound}", parameter(rngs, ZEROS, 1))
        norms = (RMSNorm(size, self.epsilon, rngs=rngs) for size in [width] * 4 + [self.heads.size] * 2)
        self.ln1, self.ln2, self.attn_post_norm, self.ffn_post_norm, self.attn_q_norm, self.attn_k_norm = norms

    def __call__(self, x: Stream, rows: Rows, pages: Pages, cos_sin: Array | None) -> tuple[Stream, Any]:
        def linear(name: str, x: Stream) -> Stream:
            if not self.is_clipped:
                return getattr(self, name)(x, rows)
            bounds = [getattr(self, f"{name}_{bound}")[...] for bound in BOUNDS]
            return jnp.clip(getattr(self, name)(jnp.clip(x, *bounds[:2]), rows), *bounds[2:])

        def paired(features: Array) -> Array:
            """Each half of a head turns by itself, whereas the op pairs the two halves."""
            return features.reshape(-1, 2, 2, self.heads.size // 4).swapaxes(1, 2).reshape(features.shape)

        y = self.ln1(x, rows)
        qkv = jnp.hstack([paired(linear("attn_q", y)), paired(linear("attn_k", y)), linear("attn_v", y)])
        scales = (paired(norm.operands().scale) for norm in (self.attn_q_norm, self.attn_k_norm))
        weights = HeadWeights(None, next(scales), next(scales), self.epsilon, jnp.ones(self.heads.size))
        attended, pool = self.ops.attention(qkv, rows, pages, jnp.int32(0), self.heads, cos_sin, weights)
        x = self.attn_post_norm(linear("attn_out", attended), rows, residual=x)
        y = self.ln2(x, rows)
        y = linear("ffn_down", jax.nn.gelu(linear("ffn_gate", y)) * linear("ffn_up", y))
        return self.ffn_post_norm(y, rows, residual=x), pool


class Gemma4Encoder(Encoder):
    projector_type, placeholder, resampling, block_type = "gemma4v", "<|image|>", "BICUBIC", Gemma4VisionBlock
    trims_texts = True
    published_names: ClassVar = {
        r"^.*vision_tower\.": "v.",
        r"^.*embed_vision\.embedding_projection": "mm.input_projection",
        r"patch_embedder\.input_proj": "patch_embd",
        r"patch_embedder\.position_embedding_table": "position_embd.weight",
        r"encoder\.layers": "blk",
        r"\.linear\.": ".",
        r"self_attn\.o_proj": "attn_out",
        r"self_attn\.([qkv])(_proj)?": r"attn_\1",
        r"mlp\.(\w+)_proj": r"ffn_\1",
        "input_layernorm": "ln1",
        "pre_feedforward_layernorm": "ln2",
        "post_attention_layernorm": "attn_post_norm",
        "post_feedforward_layernorm": "ffn_post_norm",
    }

    def __init__(self, config: VisionConfig, *, rngs: Rngs) -> None:
        self.config, width = config, config.hidden_size
        self.v = Parts(
            patch_embd=Linear(3 * config.patch_size**2, width, rngs=rngs),
            position_embd=Embedding(
                2 * config.image_size // config.patch_size, width, rngs=rngs
            ),  # Columns, then lines.
            blk=ModuleList([Gemma4VisionBlock(config, rngs=rngs) for _ in range(config.num_hidden_layers)]),
        )
        if config.standardize:
            self.v.std_bias, self.v.std_scale = parameter(rngs, ZEROS, width), parameter(rngs, ONES, width)
        self.mm = Parts(input_projection=Linear(width, config.text_width, rngs=rngs))

    def positions(self, places: Places, rows: Rows) -> Stream:
        table = self.v.position_embd
        return table(places[:, 1], rows) + table(table.entries // 2 + places[:, 0], rows)

    def cos_sin(self, places: Places) -> Array:
        return axial_table(places[:, ::-1], self.config.heads.size, 100)

    def project(self, x: Stream, rows: Rows, tokens: Rows) -> Stream:
        width = x.shape[1]
        means = x.reshape(tokens.size, -1, width).mean(axis=1) * width**0.5
        if self.config.standardize:
            means = (means - self.v.std_bias[...]) * self.v.std_scale[...]
        norm = Norm(jnp.ones(width), None, self.config.layer_norm_eps, centered=False)
        return self.ops.linear(means, tokens, self.mm.input_projection.segments(), norm=norm)

    def layout(self, size: Size) -> list[str | Cut]:
        side = self.config.token_side
        factor = math.sqrt(MOST_TOKENS * side**2 / math.prod(size))
        width, height = (max(1, int(factor * each / side)) * side for each in size)
        return ["<|image>", Cut.whole((width, height)), "<image|>"]

    def sees_ahead(self, target: Target) -> tuple[CacheKind, ...]:
        """The E sizes, which have an input for each layer, read an image as they read text."""
        return () if target.config.hidden_size_per_layer_input else ("ring",)
