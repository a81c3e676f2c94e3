"""Llama and its near copies: SmolLM2, Llama 3.x, Mistral and Qwen2."""

import dataclasses
from typing import ClassVar

import numpy as np
from flax import nnx
from jax import Array

from jaxspec.models.cache import Cache
from jaxspec.models.layers.attention import SelfAttention, checked_heads
from jaxspec.models.layers.linear import Embedding, Linear, ModuleList, Normalization
from jaxspec.models.layers.rope import read_rope
from jaxspec.models.ops.interface import Heads, Rows
from jaxspec.models.settings import Settings
from jaxspec.models.target import Stream, Target
from jaxspec.models.weights import Weights

GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
}


def read_attention(weights: Weights, width: int, heads: Heads, interleaved: bool) -> SelfAttention:
    """`interleaved` says that each head's RoPE pairs are neighbouring rows, as in a GGUF of Llama."""
    matrices, biases = [], []
    for name, count in (("q_proj", heads.queries), ("k_proj", heads.kv), ("v_proj", heads.kv)):
        order = np.arange(count * heads.size)
        matrix = weights.matrix(f"{name}.weight", len(order), width)
        if interleaved and name != "v_proj":
            order = order.reshape(count, -1, 2).swapaxes(1, 2).reshape(-1)
            matrix = matrix.take(order)
        matrices.append(matrix)
        if weights.has("q_proj.bias"):
            biases.append(weights.values(f"{name}.bias", len(order))[order])
    qkv = Linear(weights, matrices, np.concatenate(biases) if biases else None, label="qkv")
    inputs, bias = heads.queries * heads.size, weights.has("o_proj.bias")
    return SelfAttention(heads, qkv, Linear.named(weights, inputs, {"o_proj": width}, bias, label="attention output"))


class Block(nnx.Module):
    def __init__(self, settings: Settings, weights: Weights, heads: Heads, interleaved: bool) -> None:
        width, inner = settings.size("hidden_size"), settings.size("intermediate_size")
        epsilon = settings.number("rms_norm_eps", 1e-6)
        self.attention_norm = Normalization(weights.under("input_layernorm"), width, epsilon)
        self.attention = read_attention(weights.under("self_attn"), width, heads, interleaved)
        self.mlp_norm = Normalization(weights.under("post_attention_layernorm"), width, epsilon)
        mlp = weights.under("mlp")
        bias = mlp.has("up_proj.bias")
        self.up = Linear.named(
            mlp, width, {"gate_proj": inner, "up_proj": inner}, bias, activation="swiglu", label="mlp up"
        )
        self.down = Linear.named(mlp, inner, {"down_proj": width}, bias, label="mlp down")

    def __call__(self, x: Stream, rows: Rows, turns: Array, cache: Cache, layer: Array) -> tuple[Stream, Cache]:
        x, pages = self.attention(x, self.attention_norm(), rows, turns, cache.pages, layer)
        return self.down(self.up(x, rows, self.mlp_norm()), rows, residual=x), Cache(pages)


class Llama(Target):
    gguf_names = GGUF_NAMES
    gguf_interleaves_heads: ClassVar[bool] = True

    def __init__(self, settings: Settings, weights: Weights) -> None:
        settings.require("hidden_act", "silu")
        settings.require("num_local_experts", 0)
        width, queries = settings.size("hidden_size"), settings.size("num_attention_heads")
        size = settings.size("head_dim", width // queries)
        self.ops = weights.ops
        self.max_context = settings.size("max_position_embeddings")
        self.heads = checked_heads(settings, queries, settings.size("num_key_value_heads", queries), size)
        divisors = weights.values("rope_freqs.weight", size // 2) if weights.has("rope_freqs.weight") else None
        self.rope = read_rope(settings, size, divisors)
        interleaved = weights.from_gguf and self.gguf_interleaves_heads
        if interleaved:
            settings.require("rotary_dim", size)

        def block(layer: int) -> Block:
            heads = dataclasses.replace(self.heads, window=self.window(settings, layer))
            return Block(settings, weights.under(f"model.layers.{layer}"), heads, interleaved)

        self.embedding = Embedding(weights.under("model.embed_tokens"), settings.size("vocab_size"), width)
        self.blocks = ModuleList([block(layer) for layer in range(settings.size("num_hidden_layers"))])
        self.final_norm = Normalization(weights.under("model.norm"), width, settings.number("rms_norm_eps", 1e-6))
        self.head = self.read_head(weights, tied=settings.get("tie_word_embeddings", False))

    @staticmethod
    def window(settings: Settings, layer: int) -> int:
        return settings.size("sliding_window") if settings.get("sliding_window") else 0


class Qwen2(Llama):
    gguf_interleaves_heads = False

    @staticmethod
    def window(settings: Settings, layer: int) -> int:
        if kinds := settings.get("layer_types"):
            slides = kinds[layer : layer + 1] == ["sliding_attention"]
        else:
            slides = layer >= settings.get("max_window_layers", 28)
        return Llama.window(settings, layer) if slides and settings.get("use_sliding_window") else 0
