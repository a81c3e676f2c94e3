"""GPT-2: learned positions, layer norms, GELU, and biases everywhere."""

from typing import Any

from flax import nnx
from jax import Array

from jaxspec.models.cache import Cache
from jaxspec.models.layers.attention import SelfAttention, checked_heads
from jaxspec.models.layers.linear import Embedding, Linear, ModuleList, Normalization
from jaxspec.models.ops.interface import Heads, Rows
from jaxspec.models.settings import Settings
from jaxspec.models.target import Stream, Target
from jaxspec.models.weights import Weights

GGUF_NAMES = {
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "lm_head": "output",
    "transformer.h.{}.ln_1": "blk.{}.attn_norm",
    "transformer.h.{}.attn.c_attn": "blk.{}.attn_qkv",
    "transformer.h.{}.attn.c_proj": "blk.{}.attn_output",
    "transformer.h.{}.ln_2": "blk.{}.ffn_norm",
    "transformer.h.{}.mlp.c_fc": "blk.{}.ffn_up",
    "transformer.h.{}.mlp.c_proj": "blk.{}.ffn_down",
}


def read_linear(weights: Weights, inputs: int, outputs: int, **options: Any) -> Linear:
    # transformers keeps GPT-2's matrices as [inputs, outputs]; a GGUF has them the usual way.
    matrix = weights.matrix("weight", outputs, inputs, transposed=not weights.from_gguf)
    return Linear(weights, [matrix], weights.values("bias", outputs), **options)


class Block(nnx.Module):
    def __init__(self, weights: Weights, width: int, inner: int, heads: Heads, epsilon: float) -> None:
        self.attention_norm = Normalization(weights.under("ln_1"), width, epsilon, centered=True)
        self.attention = SelfAttention(
            heads,
            read_linear(weights.under("attn.c_attn"), width, 3 * heads.queries * heads.size, label="qkv"),
            read_linear(weights.under("attn.c_proj"), heads.queries * heads.size, width, label="attention output"),
        )
        self.mlp_norm = Normalization(weights.under("ln_2"), width, epsilon, centered=True)
        self.up = read_linear(weights.under("mlp.c_fc"), width, inner, activation="gelu", label="mlp up")
        self.down = read_linear(weights.under("mlp.c_proj"), inner, width, label="mlp down")

    def __call__(self, x: Stream, rows: Rows, turns: None, cache: Cache, layer: Array) -> tuple[Stream, Cache]:
        x, pages = self.attention(x, self.attention_norm(), rows, turns, cache.pages, layer)
        return self.down(self.up(x, rows, self.mlp_norm()), rows, residual=x), Cache(pages)


class GPT2(Target):
    gguf_names = GGUF_NAMES

    def __init__(self, settings: Settings, weights: Weights) -> None:
        settings.require("activation_function", "gelu_new", "gelu_pytorch_tanh")
        settings.require("scale_attn_weights", True)
        settings.require("scale_attn_by_inverse_layer_idx", False)
        # config.json has GPT-2's own key names, and a GGUF the usual ones.
        width = settings.size("n_embd", settings.get("hidden_size"))
        inner = settings.size("n_inner", settings.get("intermediate_size", 4 * width))
        count = settings.size("n_head", settings.get("num_attention_heads"))
        depth = settings.size("n_layer", settings.get("num_hidden_layers"))
        epsilon = settings.number("layer_norm_epsilon", 1e-5)
        self.ops, self.rope = weights.ops, None
        self.max_context = settings.size("n_positions", settings.get("max_position_embeddings"))
        self.heads = checked_heads(settings, count, count, width // count)

        body = weights.under("transformer")
        self.embedding = Embedding(body.under("wte"), settings.size("vocab_size"), width)
        self.positions = Embedding(body.under("wpe"), self.max_context, width)
        self.blocks = ModuleList([Block(body.under(f"h.{i}"), width, inner, self.heads, epsilon) for i in range(depth)])
        self.final_norm = Normalization(body.under("ln_f"), width, epsilon, centered=True)
        self.head = self.read_head(weights, tied=settings.get("tie_word_embeddings", True))

    def embed(self, tokens: Array, rows: Rows) -> Stream:
        return self.embedding(tokens, rows) + self.positions(rows.positions.reshape(-1), rows)
