"""The encoder of Qwen3.5 and later, which reads an image at about its own size."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.models.layers.base import Rngs, Stream
from jaxspec.models.layers.linear import Linear
from jaxspec.models.vision.encoder import Cut, Encoder, Parts, Places, Size, VisionBlock, VisionConfig, axial_table
from jaxspec.ops.interface import Rows


class _Block(VisionBlock):
    input_names = ("attn_qkv",)


class Qwen3_5Encoder(Encoder):
    projector_type, placeholder, resampling = "qwen3vl_merger", "<|image_pad|>", "BICUBIC"
    block_type = _Block
    published_names: ClassVar = {
        r"^.*visual\.merger\.linear_fc1": "mm.0",
        r"^.*visual\.merger\.linear_fc2": "mm.2",
        r"^.*visual\.": "v.",
        r"merger\.norm": "post_ln",
        r"patch_embed\.proj": "patch_embd",
        "pos_embed": "position_embd",
        "blocks": "blk",
        r"attn\.qkv": "attn_qkv",
        r"attn\.proj": "attn_out",
        r"norm(\d)": r"ln\1",
        r"mlp\.linear_fc1": "ffn_up",
        r"mlp\.linear_fc2": "ffn_down",
    }

    def __init__(self, config: VisionConfig, *, rngs: Rngs) -> None:
        super().__init__(config, rngs=rngs)
        merged = config.hidden_size * config.merge**2
        sizes = {"0": merged, "2": config.text_width}
        self.mm = Parts(**{name: Linear(merged, size, bias=True, rngs=rngs) for name, size in sizes.items()})

    def positions(self, places: Places, rows: Rows) -> Stream:
        """The table is stretched over the image, corner to corner."""
        side = self.config.image_size // self.config.patch_size
        exact = places * (side - 1) / jnp.maximum(places.max(axis=0), 1)
        low, total = exact.astype(jnp.int32), jnp.zeros(())
        for corner in jnp.array([(0, 0), (0, 1), (1, 0), (1, 1)]):
            weight = jnp.prod(1 - jnp.abs(exact - low - corner), axis=1, keepdims=True)
            total += weight * super().positions(jnp.minimum(low + corner, side - 1), rows)
        return total

    def cos_sin(self, places: Places) -> Array:
        return axial_table(places, self.config.heads.size, 10000)

    def project(self, x: Stream, rows: Rows, tokens: Rows) -> Stream:
        inner = getattr(self.mm, "0")(self.v.post_ln(x, rows).reshape(tokens.size, -1), tokens)
        return getattr(self.mm, "2")(jax.nn.gelu(inner, approximate=False), tokens)

    def layout(self, size: Size) -> list[str | Cut]:
        config, side, area = self.config, self.config.token_side, math.prod(size)
        width, height = (round(each / side) * side for each in size)
        if width * height > config.most_pixels:
            width, height = (max(1, int(each / math.sqrt(area / config.most_pixels) / side)) * side for each in size)
        elif width * height < config.least_pixels:
            width, height = (math.ceil(each * math.sqrt(config.least_pixels / area) / side) * side for each in size)
        return ["<|vision_start|>", Cut.whole((width, height)), "<|vision_end|>"]
