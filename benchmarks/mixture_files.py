"""Four layers of two large mixtures, with random weights. The vocabulary is cut in the same proportion."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxspec.converting.output import Tensor, write_gguf
from jaxspec.measuring.random_models import RandomTensor
from jaxspec.ops.matrix import Matrix

LAYERS = 4
Tensors = dict[str, tuple[str, tuple[int, ...]]]  # Each one's type and shape.


def gpt_oss() -> tuple[str, dict[str, Any], Tensors]:
    """GPT-OSS-20B as it is published: MXFP4 experts, and Q8_0 for the rest."""
    width, experts = 2880, 32
    matrices = {"attn_q": (4096, width), "attn_k": (512, width), "attn_v": (512, width), "attn_output": (width, 4096)}
    typed = {name: ("Q8_0", shape) for name, shape in matrices.items()} | {"ffn_gate_inp": ("F32", (experts, width))}
    typed |= {f"ffn_{part}_exps": ("MXFP4", (experts, width, width)) for part in ("gate", "up", "down")}
    block = {f"{name}.weight": tensor for name, tensor in typed.items()}
    block |= {f"{name}.bias": ("F32", shape[:-1]) for name, (_, shape) in typed.items()}
    block["attn_sinks.weight"] = "F32", (64,)
    settings = _settings(width, 201088 * LAYERS // 24, (64, 8, 64), (experts, 4, width))
    return "gpt-oss", settings | {"attention.sliding_window": 128}, _whole(settings, "Q8_0", [block] * LAYERS)


def qwen() -> tuple[str, dict[str, Any], Tensors]:
    """Qwen3.6-35B-A3B in Q4_K, with Q6_K for the output and for half of the experts' last matrices."""
    width, experts, inner = 2048, 256, 512
    delta_net = {"attn_qkv": (8192, width), "attn_gate": (4096, width), "ssm_out": (width, 4096)}
    delta_net |= {"ssm_alpha": (32, width), "ssm_beta": (32, width)}
    delta_floats = {"ssm_conv1d.weight": (8192, 4), "ssm_a": (32,), "ssm_dt.bias": (32,), "ssm_norm.weight": (128,)}
    attention = {"attn_q": (8192, width), "attn_k": (512, width), "attn_v": (512, width), "attn_output": (width, 4096)}
    attention_floats = {"attn_q_norm.weight": (256,), "attn_k_norm.weight": (256,)}
    mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    mixture = {f"ffn_{part}_shexp": shape for part, shape in mlp.items()}
    mixture |= {f"ffn_{part}_exps": (experts, *shape) for part, shape in mlp.items()}
    routers = {"ffn_gate_inp.weight": (experts, width), "ffn_gate_inp_shexp.weight": (width,)}
    blocks = []
    for layer in range(LAYERS):
        matrices, floats = (attention, attention_floats) if layer % 4 == 3 else (delta_net, delta_floats)
        types = {"ffn_down_exps": "Q6_K"} if layer % 2 else {}
        block = {f"{name}.weight": (types.get(name, "Q4_K"), shape) for name, shape in (matrices | mixture).items()}
        blocks.append(block | {name: ("F32", shape) for name, shape in (floats | routers).items()})
    settings = _settings(width, 248320 * LAYERS // 40, (16, 2, 256), (experts, 8, inner))
    settings |= {"expert_shared_feed_forward_length": inner, "full_attention_interval": 4, "rope.dimension_count": 64}
    settings |= {"rope.dimension_sections": [11, 11, 10, 0], "ssm.conv_kernel": 4, "ssm.state_size": 128}
    settings |= {"ssm.group_count": 16, "ssm.time_step_rank": 32, "ssm.inner_size": 4096}
    return "qwen35moe", settings, _whole(settings, "Q6_K", blocks)


MIXTURES = {"GPT-OSS-4-layers.gguf": gpt_oss, "Qwen3.6-4-layers.gguf": qwen}


def _settings(width: int, vocabulary: int, heads: tuple[int, ...], experts: tuple[int, ...]) -> dict[str, Any]:
    head_keys = ("head_count", "head_count_kv", "key_length", "value_length")
    return (
        {"block_count": LAYERS, "context_length": 8192, "embedding_length": width, "vocab_size": vocabulary // 64 * 64}
        | {"feed_forward_length": experts[2], "attention.layer_norm_rms_epsilon": 1e-5}
        | {f"attention.{key}": value for key, value in zip(head_keys, (*heads, heads[2]), strict=True)}
        | dict(zip(("expert_count", "expert_used_count", "expert_feed_forward_length"), experts, strict=True))
    )


def _whole(settings: dict[str, Any], output_type: str, blocks: list[Tensors]) -> Tensors:
    table, norm = (settings["vocab_size"], settings["embedding_length"]), ("F32", (settings["embedding_length"],))
    tensors = {"token_embd.weight": ("Q8_0", table), "output.weight": (output_type, table), "output_norm.weight": norm}
    for layer, block in enumerate(blocks):
        whole = block | {"attn_norm.weight": norm, "post_attention_norm.weight": norm}
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in whole.items()}
    return tensors


def write_mixture(path: Path) -> None:
    architecture, settings, shapes = MIXTURES[path.name]()
    tensors = []
    for name, (type, shape) in shapes.items():
        random = RandomTensor(name, type, shape, Path(), 0)
        matrix = Matrix(type, random.rows, random.columns, random.read)
        if name.endswith(("bias", "ssm_a")):  # As ones, biases would send every row to the same experts.
            matrix = Matrix.of_floats(np.full(shape, -1.0 if name.endswith("ssm_a") else 0.0, np.float32))
        tensors.append(Tensor(name, shape, matrix))
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    write_gguf(path, architecture, metadata | {"tokenizer.ggml.model": "none"}, tensors)
