"""Gemma 3: five layers with a window to one without, and a norm after each branch as well as before it."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any, ClassVar

from jaxspec.models import qwen3
from jaxspec.models.cache import Cache
from jaxspec.models.decoder_config import DecoderConfig
from jaxspec.models.gguf_table import GgufTable, Values
from jaxspec.models.layers.attention import Attention, LayerIndex
from jaxspec.models.layers.base import Rngs, Stream
from jaxspec.models.layers.mlp import MLP
from jaxspec.models.layers.rope import RopeParameters
from jaxspec.models.target import Block, Target
from jaxspec.ops.interface import Heads, Rope, Rows


class GemmaConfig(DecoderConfig):
    """What Gemma 3 and 4 share. The usual settings of RoPE are those of the layers without a window."""

    # Published files leave out what equals these defaults.
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    max_position_embeddings: int = 131072
    tie_word_embeddings: bool = True
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    local_rope_parameters: RopeParameters = RopeParameters()
    sliding_window: int = 4096
    sliding_window_pattern: int = 6
    final_logit_softcapping: float | None = None

    fixed: ClassVar = {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (False, "vision"),
    }

    @classmethod
    def normalized(cls, values: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 has RoPE's settings by the type of layer."""
        by_type = values.get("rope_parameters")
        if not (isinstance(by_type, Mapping) and "full_attention" in by_type):
            return values
        local = by_type.get("sliding_attention") or {}
        return values | {"rope_parameters": by_type["full_attention"] or {}, "local_rope_parameters": local}

    @property
    def local_rope_base(self) -> float:
        return self.local_rope_parameters.rope_theta or self.rope_local_base_freq

    def is_sliding(self, layer: int) -> bool:
        return self.is_layer_of_type(layer, "sliding_attention", (layer + 1) % self.sliding_window_pattern != 0)

    def local(self) -> DecoderConfig:
        """The settings of the layers with a window."""
        return dataclasses.replace(
            self, rope_theta=self.rope_local_base_freq, rope_parameters=self.local_rope_parameters
        )


class Gemma3Config(GemmaConfig):
    vocab_size: int = 262208
    query_pre_attn_scalar: float = 256.0  # Scores are divided by its square root, in place of the head size's.

    norm_offset: ClassVar = 1

    def heads_and_rope(self, layer: int) -> tuple[Heads, Rope]:
        heads = dataclasses.replace(self.heads(), scale=self.query_pre_attn_scalar**-0.5)
        if self.is_sliding(layer):
            return dataclasses.replace(heads, window=self.sliding_window), self.local().rope()
        return heads, self.rope()


class GemmaMLP(MLP):
    activation = "geglu"


class Gemma3Block(Block):
    def __init__(self, config: Gemma3Config, layer: int, *, rngs: Rngs) -> None:
        width, (heads, rope) = config.hidden_size, config.heads_and_rope(layer)
        q_norm, k_norm = config.new_norm(heads.size, rngs), config.new_norm(heads.size, rngs)
        self.input_layernorm = config.new_norm(width, rngs)
        self.self_attn = Attention(
            width, heads, rope, bias=config.attention_bias, q_norm=q_norm, k_norm=k_norm, rngs=rngs
        )
        self.post_attention_layernorm = config.new_norm(width, rngs)
        self.pre_feedforward_layernorm = config.new_norm(width, rngs)
        self.mlp = GemmaMLP(width, config.intermediate_size, rngs=rngs)
        self.post_feedforward_layernorm = config.new_norm(width, rngs)

    def __call__(self, x: Stream, rows: Rows, cache: Cache, layer: LayerIndex) -> tuple[Stream, Cache]:
        y, cache = self.self_attn(x, rows, cache, layer, norm=self.input_layernorm)
        x = self.post_attention_layernorm(y, rows, residual=x)
        y = self.mlp(x, rows, norm=self.pre_feedforward_layernorm)
        return self.post_feedforward_layernorm(y, rows, residual=x), cache


class Gemma(Target):
    """What Gemma 3 and 4 share."""

    def __init__(self, config: GemmaConfig, new_block: type[Block], *, rngs: Rngs) -> None:
        super().__init__(config, new_block, rngs=rngs)
        self.embedding_scale, self.logit_cap = config.hidden_size**0.5, config.final_logit_softcapping


GGUF_NAMES = {
    **qwen3.GGUF_NAMES,
    "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
    "model.layers.{}.pre_feedforward_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
}
GGUF_KEYS = {
    "sliding_window": "attention.sliding_window",
    "rope_local_base_freq": "rope.freq_base_swa",
    "final_logit_softcapping": "final_logit_softcapping",
}
_DEPTH_OF_27B = 62


def read_pattern(values: Values) -> Values:
    """A GGUF says which layers have a window by their period, or by a flag for each."""
    pattern = values.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return {"layer_types": ["sliding_attention" if flag else "full_attention" for flag in pattern]}
    return {"sliding_window_pattern": pattern if values.get("sliding_window") else 1}


def _read(values: Values, tensors: Container[str]) -> Values:
    """There is no key for the scale. llama.cpp knows the one size whose scale is not the usual by its depth."""
    is_27b = values.get("num_hidden_layers") == _DEPTH_OF_27B
    scalar = values["hidden_size"] / values["num_attention_heads"] if is_27b else values.get("head_dim")
    return read_pattern(values) | {"query_pre_attn_scalar": scalar}


def _write(config: Gemma3Config) -> Values:
    return {"rope_local_base_freq": config.local_rope_base}


class Gemma3(Gemma):
    config_type = Gemma3Config
    gguf = GgufTable("gemma3", GGUF_NAMES, GGUF_KEYS, read=_read, write=_write)

    def __init__(self, config: Gemma3Config, *, rngs: Rngs) -> None:
        super().__init__(config, Gemma3Block, rngs=rngs)
