"""Qwen3.5 to Qwen3.8: three layers of Gated DeltaNet to one of gated attention, dense or with experts."""

from typing import ClassVar

from jaxspec.models import qwen3
from jaxspec.models.config import Config, Count
from jaxspec.models.decoder_config import DecoderConfig
from jaxspec.models.gguf_table import GgufTable, Values, shared_expert_names
from jaxspec.models.layers.attention import Attention
from jaxspec.models.layers.base import Rngs
from jaxspec.models.layers.delta_net import DeltaNet
from jaxspec.models.layers.mlp import MLP
from jaxspec.models.layers.moe import Experts, MoE
from jaxspec.models.llama import LlamaBlock
from jaxspec.models.target import Block, Target
from jaxspec.ops.interface import DeltaHeads, Routing


class Qwen3_5Config(DecoderConfig):
    partial_rotary_factor: float = 0.25
    full_attention_interval: int = 4
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int = 4

    norm_offset: ClassVar = 1  # Except inside DeltaNet.
    predicts_further: ClassVar = True
    fixed: ClassVar = {
        **DecoderConfig.fixed,
        "attn_output_gate": (True,),
        "output_gate_type": ("swish", "silu"),
        "mlp_only_layers": ([], ()),
    }

    def is_recurrent(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:  # The block that predicts further tokens.
            return False
        usually = (layer + 1) % self.full_attention_interval != 0
        return self.is_layer_of_type(layer, "linear_attention", usually)

    def delta_heads(self) -> DeltaHeads:
        sizes = self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim
        return DeltaHeads(self.linear_num_key_heads, self.linear_num_value_heads, *sizes)

    def new_prediction_block(self, rngs: Rngs) -> Block:
        return Qwen3_5Block(self, self.num_hidden_layers, rngs=rngs)

    def new_delta_net(self, rngs: Rngs) -> DeltaNet:
        return DeltaNet(self.hidden_size, self.delta_heads(), self.rms_norm_eps, rngs=rngs)

    def new_attention(self, layer: int, rngs: Rngs) -> Attention:
        width, heads, bias = self.hidden_size, self.heads(), self.attention_bias
        q_norm, k_norm = self.new_norm(heads.size, rngs), self.new_norm(heads.size, rngs)
        return Attention(width, heads, self.rope(), bias=bias, q_norm=q_norm, k_norm=k_norm, gated=True, rngs=rngs)


class Qwen3_5MoeConfig(Qwen3_5Config):
    intermediate_size: Count = 0  # No layer is dense.
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int

    aliases: ClassVar = {**DecoderConfig.aliases, "num_local_experts": "num_experts"}
    fixed: ClassVar = {**Qwen3_5Config.fixed, "norm_topk_prob": (True,)}

    def new_mlp(self, layer: int, rngs: Rngs) -> MoE:
        routing = Routing(self.num_experts, self.num_experts_per_tok)
        experts = Experts(self.hidden_size, self.moe_intermediate_size, routing, rngs=rngs)
        shared = MLP(self.hidden_size, self.shared_expert_intermediate_size, rngs=rngs)
        return MoE(experts, shared_expert=shared, rngs=rngs)


class Qwen3_5Block(LlamaBlock):
    def __init__(self, config: Qwen3_5Config, layer: int, *, rngs: Rngs) -> None:
        width = config.hidden_size
        self.input_layernorm = config.new_norm(width, rngs)
        if config.is_recurrent(layer):
            self.linear_attn = config.new_delta_net(rngs)
        else:
            self.self_attn = config.new_attention(layer, rngs)
        self.post_attention_layernorm = config.new_norm(width, rngs)
        self.mlp = config.new_mlp(layer, rngs)


GGUF_NAMES = {
    **qwen3.GGUF_NAMES,
    "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
    "model.layers.{}.linear_attn.in_proj_qkv": "blk.{}.attn_qkv",
    "model.layers.{}.linear_attn.in_proj_z": "blk.{}.attn_gate",
    "model.layers.{}.linear_attn.in_proj_b": "blk.{}.ssm_beta",
    "model.layers.{}.linear_attn.in_proj_a": "blk.{}.ssm_alpha",
    # Only a GGUF has these two, each in place of a pair above.
    "model.layers.{}.linear_attn.in_proj_qkv_z": "blk.{}.attn_qkv_gate",
    "model.layers.{}.linear_attn.in_proj_b_a": "blk.{}.ssm_beta_alpha",
    "model.layers.{}.linear_attn.conv1d": "blk.{}.ssm_conv1d",
    "model.layers.{}.linear_attn.A_log": "blk.{}.ssm_a",
    "model.layers.{}.linear_attn.dt_bias": "blk.{}.ssm_dt.bias",
    "model.layers.{}.linear_attn.norm": "blk.{}.ssm_norm",
    "model.layers.{}.linear_attn.out_proj": "blk.{}.ssm_out",
    **shared_expert_names("mlp.shared_expert"),
    "model.layers.{}.mlp.shared_expert_gate": "blk.{}.ffn_gate_inp_shexp",
}
GGUF_KEYS = {
    "rotary_dim": "rope.dimension_count",
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_value_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
GGUF_MOE_KEYS = {**GGUF_KEYS, "shared_expert_intermediate_size": "expert_shared_feed_forward_length"}


def _rope_sections(config: Qwen3_5Config) -> Values:
    """For text, the three axes of M-RoPE all hold the position. llama.cpp turns every pair only if they are level."""
    pairs = len(config.rope().frequencies)
    return {"rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]}


class Qwen3_5(Target):
    config_type: ClassVar[type[Config]] = Qwen3_5Config
    gguf = GgufTable("qwen35", GGUF_NAMES, GGUF_KEYS, tiles_value_heads=True, write=_rope_sections)
    skipped_tensors = ("mtp.", "model.visual.", "visual.")
    has_grid_positions = True

    def __init__(self, config: Qwen3_5Config, *, rngs: Rngs) -> None:
        super().__init__(config, Qwen3_5Block, rngs=rngs)


class Qwen3_5Moe(Qwen3_5):
    config_type = Qwen3_5MoeConfig
    gguf = GgufTable("qwen35moe", GGUF_NAMES, GGUF_MOE_KEYS, tiles_value_heads=True, write=_rope_sections)
