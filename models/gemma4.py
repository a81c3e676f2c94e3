"""Gemma 4: Gemma 3's block with plain norms, and larger heads in the layers without a window.

The E sizes give each layer an input of its own, and their last layers read earlier layers' caches. The mixture runs
its experts beside the dense MLP.
"""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.models import gemma3
from jaxspec.models.cache import Cache
from jaxspec.models.config import Count, invalid
from jaxspec.models.gemma3 import Gemma, GemmaConfig, GemmaMLP
from jaxspec.models.gguf_table import GgufTable, Values, expert_names, inexpressible
from jaxspec.models.layers.attention import Attention, LayerIndex
from jaxspec.models.layers.base import ONES, Buffer, Layer, Rngs, Stream, initial, parameter
from jaxspec.models.layers.linear import Embedding, Linear
from jaxspec.models.layers.moe import Experts
from jaxspec.models.layers.rope import RopeParameters
from jaxspec.models.target import Block
from jaxspec.ops.interface import Heads, HeadWeights, Norm, Rope, Routing, Rows

_GLOBAL_SETTINGS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


class Gemma4Config(GemmaConfig):
    rope_parameters: RopeParameters = RopeParameters(rope_type="proportional", partial_rotary_factor=0.25)
    sliding_window: int = 512
    # These three are for the layers without a window.
    global_head_dim: int = 512
    num_global_key_value_heads: int | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False  # In the layers that share.
    hidden_size_per_layer_input: Count = 0
    enable_moe_block: bool = False
    num_experts: Count = 0
    top_k_experts: Count = 0
    moe_intermediate_size: Count = 0

    aliases: ClassVar = {
        **GemmaConfig.aliases,
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "top_k_experts",
        "expert_intermediate_size": "moe_intermediate_size",
    }

    @classmethod
    def normalized(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Later releases of transformers repeat the settings of the layers without a window for each of them."""
        values = dict(super().normalized(values))
        if (by_layer := values.pop("per_layer_config", None)) is None:
            return values
        changes = [*by_layer.values()] if isinstance(by_layer, Mapping) else [None]
        changed = changes[0] if changes else {}
        if (
            not isinstance(changed, Mapping)
            or changed.keys() - _GLOBAL_SETTINGS
            or changes.count(changed) < len(changes)
        ):
            raise invalid("per_layer_config", by_layer, "one head_dim and num_key_value_heads for all full layers")
        stated = {_GLOBAL_SETTINGS[key]: value for key, value in changed.items()}
        return values | {"global_head_dim": values.get("head_dim", cls.head_dim)} | stated

    def check(self) -> None:
        super().check()
        if self.enable_moe_block and not (self.top_k_experts and self.moe_intermediate_size):
            raise invalid("enable_moe_block", True, "false without top_k_experts and moe_intermediate_size")

    def is_sliding(self, layer: int) -> bool:
        return super().is_sliding(layer) and layer != self.num_hidden_layers - 1

    def borrows(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def heads_and_rope(self, layer: int) -> tuple[Heads, Rope]:
        if self.is_sliding(layer):
            settings, heads = self.local(), self.heads(self.sliding_window)
        else:
            kv = self.num_global_key_value_heads if self.attention_k_eq_v else None
            settings = dataclasses.replace(
                self, head_dim=self.global_head_dim, num_key_value_heads=kv or self.num_key_value_heads
            )
            heads = dataclasses.replace(settings.heads(), keys_as_values=self.attention_k_eq_v)
        borrows = self.borrows(layer)
        return dataclasses.replace(heads, scale=1.0, lends=not borrows, borrows=borrows), settings.rope()

    def mlp_size(self, layer: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and self.borrows(layer) else 1)


class Gemma4Attention(Attention):
    def head_weights(self) -> HeadWeights:
        """The values have a norm too, which learns nothing."""
        return super().head_weights()._replace(value_norm=jnp.ones(self.heads.size))


class Gemma4Experts(Experts):
    activation, router_name = "geglu", "router.proj"


class Gemma4Router(Layer):
    def __init__(self, config: Gemma4Config, *, rngs: Rngs) -> None:
        self.scale, self.epsilon = parameter(rngs, ONES, config.hidden_size), config.rms_norm_eps
        self.proj = Linear(config.hidden_size, config.num_experts, label="router", rngs=rngs)
        self.per_expert_scale = parameter(rngs, ONES, config.num_experts)

    def __call__(self, x: Stream, rows: Rows) -> Float[Array, "rows experts"]:
        norm = Norm(self.scale[...], None, self.epsilon, centered=False)
        return self.ops.linear(x, rows, self.proj.segments(), norm=norm, scale=x.shape[1] ** -0.5, label="router")


class Gemma4Block(Block):
    attention_type: ClassVar[type[Attention]] = Gemma4Attention

    def __init__(self, config: Gemma4Config, layer: int, *, rngs: Rngs) -> None:
        width, (heads, rope) = config.hidden_size, config.heads_and_rope(layer)
        q_norm, k_norm = config.new_norm(heads.size, rngs), None if heads.borrows else config.new_norm(heads.size, rngs)
        self.input_layernorm = config.new_norm(width, rngs)
        self.self_attn = self.attention_type(
            width, heads, rope, bias=config.attention_bias, q_norm=q_norm, k_norm=k_norm, rngs=rngs
        )
        self.post_attention_layernorm = config.new_norm(width, rngs)
        self.pre_feedforward_layernorm = config.new_norm(width, rngs)
        self.mlp = GemmaMLP(width, config.mlp_size(layer), rngs=rngs)
        self.post_feedforward_layernorm = config.new_norm(width, rngs)
        self.layer_scalar = Buffer(initial(rngs, ONES, 1))
        self.has_experts = config.enable_moe_block
        if self.has_experts:
            routing = Routing(config.num_experts, config.top_k_experts)
            self.post_feedforward_layernorm_1 = config.new_norm(width, rngs)
            self.router = Gemma4Router(config, rngs=rngs)
            self.pre_feedforward_layernorm_2 = config.new_norm(width, rngs)
            self.experts = Gemma4Experts(width, config.moe_intermediate_size, routing, rngs=rngs)
            self.post_feedforward_layernorm_2 = config.new_norm(width, rngs)
        if size := config.hidden_size_per_layer_input:
            self.per_layer_input_gate = Linear(width, size, label="layer input", rngs=rngs)
            self.per_layer_projection = Linear(size, width, label="layer input", rngs=rngs)
            self.post_per_layer_input_norm = config.new_norm(width, rngs)

    def __call__(
        self, x: Stream, rows: Rows, cache: Cache, layer: LayerIndex, own_input: Float[Array, "rows size"] | None = None
    ) -> tuple[Stream, Cache]:
        y, cache = self.self_attn(x, rows, cache, layer, norm=self.input_layernorm)
        x = self.post_attention_layernorm(y, rows, residual=x)
        y = self.mlp(x, rows, norm=self.pre_feedforward_layernorm)
        if self.has_experts:
            logits, scales = self.router(x, rows), self.router.per_expert_scale[...]
            mixed = self.experts(x, rows, logits, norm=self.pre_feedforward_layernorm_2, output_scale=scales)
            y = self.post_feedforward_layernorm_2(mixed, rows, residual=self.post_feedforward_layernorm_1(y, rows))
        if own_input is None:
            return self.post_feedforward_layernorm(y, rows, residual=x, gain=self.layer_scalar[...]), cache
        x = self.post_feedforward_layernorm(y, rows, residual=x)
        y = self.per_layer_projection(self.per_layer_input_gate(x, rows, activation="gelu") * own_input, rows)
        return self.post_per_layer_input_norm(y, rows, residual=x, gain=self.layer_scalar[...]), cache


GGUF_NAMES = {
    **gemma3.GGUF_NAMES,
    **expert_names("", router="router.proj"),
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "model.layers.{}.layer_scalar": "blk.{}.layer_output_scale.weight",
    "model.layers.{}.router.scale": "blk.{}.ffn_gate_inp.scale",
    "model.layers.{}.router.per_expert_scale": "blk.{}.ffn_down_exps.scale",
    "model.layers.{}.post_feedforward_layernorm_1": "blk.{}.post_ffw_norm_1",
    "model.layers.{}.pre_feedforward_layernorm_2": "blk.{}.pre_ffw_norm_2",
    "model.layers.{}.post_feedforward_layernorm_2": "blk.{}.post_ffw_norm_2",
    "model.layers.{}.per_layer_input_gate": "blk.{}.inp_gate",
    "model.layers.{}.per_layer_projection": "blk.{}.proj",
    "model.layers.{}.post_per_layer_input_norm": "blk.{}.post_norm",
}
GGUF_KEYS = {
    **gemma3.GGUF_KEYS,
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}


def read_gguf_values(values: Values, tensors: Container[str]) -> Values:
    """A GGUF's usual keys are for the layers without a window, and those that differ by layer are lists."""
    first_full = values["attention.sliding_window_pattern"].index(False)

    def of_layer(key: str, layer: int) -> int:
        return values[key][layer] if isinstance(values[key], list) else values[key]

    return gemma3.read_pattern(values) | {
        "head_dim": values["attention.key_length_swa"],
        "global_head_dim": values["head_dim"],
        "rotary_dim": None,
        "num_key_value_heads": of_layer("num_key_value_heads", 0),
        "num_global_key_value_heads": of_layer("num_key_value_heads", first_full),
        "attention_k_eq_v": not any(f"blk.{first_full}.attn_{name}.weight" in tensors for name in ("v", "qkv")),
        "intermediate_size": of_layer("intermediate_size", 0),
        "use_double_wide_mlp": of_layer("intermediate_size", -1) != of_layer("intermediate_size", 0),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
    }


def write_gguf_values(config: Gemma4Config) -> Values:
    layers, owners = range(config.num_hidden_layers), config.num_hidden_layers - config.num_kv_shared_layers
    flags = [config.is_sliding(layer) for layer in layers]
    if 0 < owners < len(layers) and flags[max(owners - 2, 0) : owners] != [True, False]:
        raise inexpressible("shared layers that do not follow one with a window and then one without")
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {f"{key}_swa": config.head_dim for key in sizes} | {
        "head_dim": config.global_head_dim,
        "attention.value_length": config.global_head_dim,
        "rotary_dim": config.global_head_dim,
        "rope_local_base_freq": config.local_rope_base,
        "attention.sliding_window_pattern": flags,
        "num_key_value_heads": [config.heads_and_rope(layer)[0].kv for layer in layers],
        "intermediate_size": [config.mlp_size(layer) for layer in layers],
    }


class Gemma4(Gemma):
    config_type = Gemma4Config
    gguf = GgufTable("gemma4", GGUF_NAMES, GGUF_KEYS, read=read_gguf_values, write=write_gguf_values)

    def __init__(self, config: Gemma4Config, *, rngs: Rngs) -> None:
        super().__init__(config, Gemma4Block, rngs=rngs)
        mixers = [block.mixer for block in self.blocks]
        if {each.cache_kind for each in mixers} != {each.cache_kind for each in mixers if not each.borrows}:
            raise invalid("num_kv_shared_layers", config.num_kv_shared_layers, "few enough to leave one of each type")
        if size := config.hidden_size_per_layer_input:
            self.model.add(
                embed_tokens_per_layer=Embedding(config.vocab_size, len(mixers) * size, rngs=rngs),
                per_layer_model_projection=Linear(self.width, len(mixers) * size, label="layer input", rngs=rngs),
                per_layer_projection_norm=config.new_norm(size, rngs),
            )

    def block_inputs(self, tokens: Int[Array, " rows"], embedded: Stream, rows: Rows) -> list[tuple[Array, ...]]:
        if not (size := self.config.hidden_size_per_layer_input):
            return super().block_inputs(tokens, embedded, rows)
        model: Any = self.model
        looked_up = self.ops.barrier(size**0.5 * model.embed_tokens_per_layer(tokens, rows))
        projected = model.per_layer_model_projection(embedded, rows, scale=self.width**-0.5)
        inputs = model.per_layer_projection_norm(projected, rows, residual=looked_up, gain=jnp.full(1, 0.5**0.5))
        return [(each,) for each in jnp.split(self.ops.barrier(inputs), len(self.blocks), axis=1)]
