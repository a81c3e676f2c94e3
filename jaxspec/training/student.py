"""The head that is trained: its shape, its first weights, and its weights under the names that it is published with."""

import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from jaxspec.drafters.eagle3 import Eagle3
from jaxspec.drafters.eagle3_dialects import OLD_PART_NORMS, Eagle3Config, read_config, read_token_ids
from jaxspec.models.checkpoints import Checkpoint, StoredTensor, open_checkpoint
from jaxspec.models.errors import InputError
from jaxspec.models.layers.linear import Linear
from jaxspec.models.settings import Settings
from jaxspec.models.target import Dimensions
from jaxspec.models.weights import Weights
from jaxspec.training.batches import Data
from jaxspec.training.objective import Vocabulary
from jaxspec.training.ops import TrainingOps
from jaxspec.training.options import TrainingOptions

Tensors = dict[str, np.ndarray]

_HEAD_SIZE = 64
_VOCABULARY_STEP, _LARGEST_VOCABULARY = 1024, 32000
_MEASURED_SEQUENCES = 8


def default_taps(depth: int, may_read_final: bool) -> tuple[int, ...]:
    return depth // 2, depth * 5 // 6, depth if may_read_final else depth - 1


def open_init(options: TrainingOptions, target: Dimensions, layers: Any) -> tuple[Checkpoint, Eagle3Config] | None:
    if options.init is None:
        return None
    checkpoint = open_checkpoint(options.init)
    config = read_config(checkpoint, target, layers)
    if checkpoint.format == "gguf" or not config.fuses or config.width != target.width:
        raise InputError(
            f"--init takes a head in safetensors or PyTorch's format, with fc, and as wide as its model. "
            f"{checkpoint.name} is none. Use another, or leave out --init."
        )
    return checkpoint, config


def new_config(options: TrainingOptions, target: Settings, taps: tuple[int, ...]) -> Eagle3Config:
    width = target.size("hidden_size")
    # transformers wants the width to be a multiple of the number of heads.
    queries = next(count for count in range(max(1, width // _HEAD_SIZE), 0, -1) if width % count == 0)
    kv = next(count for count in range(min(queries, max(3, queries // 4)), 0, -1) if queries % count == 0)
    settings = {
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": width,
        "intermediate_size": options.mlp_width or 3 * width + -3 * width % 32,
        "num_attention_heads": queries,
        "num_key_value_heads": kv,
        "head_dim": _HEAD_SIZE,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "max_position_embeddings": target.size("max_position_embeddings"),
    }
    return Eagle3Config(
        Settings(settings, "the new head"),
        taps,
        Dimensions.of(target),
        norm_before_fc=options.fusion_norm == "whole",
        fc_norm=options.fusion_norm == "each",
        norm_output=options.norm_output and not options.llama_cpp,
    )


def likeliest_tokens(data: Data, size: int | None) -> np.ndarray:
    """More data tells more tokens apart. Among those that it lacks, BPE's low ids are the likelier."""
    counts = data.answer_counts()
    size = size or min(_LARGEST_VOCABULARY, math.ceil(10 * counts.sum() ** 0.5 / _VOCABULARY_STEP) * _VOCABULARY_STEP)
    return np.sort(np.argsort(-counts, kind="stable")[:size])


def fresh_tensors(config: Eagle3Config, data: Data, seed: int) -> Tensors:
    """Norms start by evening out their inputs' features, whose sizes differ a thousandfold in a residual stream."""
    settings, width, random = config.layer_settings, config.width, np.random.default_rng(seed)
    batch = next(data.training_batches(_MEASURED_SEQUENCES, seed, 0))
    embedded, taps, final = (each[batch.has_next].astype(np.float32) for each in batch[:3])

    def evening(x: np.ndarray) -> np.ndarray:
        squares = x * x / (np.mean(x * x, axis=1, keepdims=True) + config.epsilon)
        return (squares.mean(0) + 1e-6) ** -0.5

    def matrix(outputs: int, inputs: int, gain: float = 1.0) -> np.ndarray:
        return random.standard_normal((outputs, inputs), np.float32) * gain / inputs**0.5

    queries, keys = (settings.size(f"num_{each}_heads") * _HEAD_SIZE for each in ("attention", "key_value"))
    inner, parts = settings.size("intermediate_size"), np.split(taps, len(config.taps), axis=1)
    is_normed = config.norm_before_fc or config.fc_norm
    block = {
        "input_layernorm": evening(embedded),
        "hidden_norm": np.ones(width),
        "self_attn.q_proj": matrix(queries, 2 * width, 0.5),
        "self_attn.k_proj": matrix(keys, 2 * width, 0.5),
        "self_attn.v_proj": matrix(keys, 2 * width),
        "self_attn.o_proj": matrix(width, queries, 0.3),
        "post_attention_layernorm": np.ones(width),
        "mlp.gate_proj": matrix(inner, width),
        "mlp.up_proj": matrix(inner, width),
        "mlp.down_proj": matrix(width, inner, 0.3),
    }
    tensors = {f"layers.0.{name}": values for name, values in block.items()}
    tensors["fc"] = matrix(width, taps.shape[1], 0.3) / (1 if is_normed else np.median(np.abs(taps), axis=0) + 1e-6)
    tensors["norm"] = np.sqrt(np.mean(final * final, axis=0))
    if config.norm_before_fc:
        tensors["input_norm"] = evening(taps)
    tensors |= {f"fc_norm.{i}": evening(part) for i, part in enumerate(parts) if config.fc_norm}
    return {f"{name}.weight": values.astype(np.float32) for name, values in tensors.items()}


def stored_tensors(
    checkpoint: Checkpoint, config: Eagle3Config
) -> tuple[Tensors, np.ndarray | None, np.ndarray | None]:
    """A published head's trainable weights; and its draft vocabulary and output layer, where it has them."""
    weights = Weights(checkpoint, {}, TrainingOps(), on_read=lambda count: None)
    renamed = {"midlayer.": "layers.0."} | {f"{old}.": f"fc_norm.{i}." for i, old in enumerate(OLD_PART_NORMS)}
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if name.endswith((".weight", ".bias")) and not name.startswith(("embed_tokens.", "verifier_")):
            start, _, rest = name.partition(".")
            tensors[renamed.get(f"{start}.", f"{start}.") + rest] = weights.values(name, *tensor.shape)
    output = tensors.pop("lm_head.weight", None)
    return tensors, read_token_ids(config, weights), output


def prepare(
    options: TrainingOptions, data: Data, taps: tuple[int, ...], init: tuple[Checkpoint, Eagle3Config] | None
) -> tuple[Eagle3Config, Tensors, Vocabulary]:
    if init:
        config, (tensors, ids, output) = dataclasses.replace(init[1], is_midlayer=False), stored_tensors(*init)
    else:
        config = new_config(options, data.capture.target, taps)
        tensors, ids, output = fresh_tensors(config, data, options.seed), None, None
    if ids is None:
        ids = likeliest_tokens(data, options.draft_vocabulary)
        output = None if output is None else output[ids]
    order = np.argsort(ids)
    teacher = data.capture.output_rows(ids[order]).astype(np.float32)
    return config, tensors, Vocabulary(ids[order], teacher, teacher if output is None else output[order])  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _HeldTensor(StoredTensor):
    values: np.ndarray

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        return np.ascontiguousarray(self.values.reshape(self.rows, -1)[start:stop]).view(np.uint8)


def build(config: Eagle3Config, tensors: Tensors, ops: TrainingOps) -> Eagle3:
    """The module that the engine runs, without its frozen tables."""
    held = {name: _HeldTensor(name, "F32", each.shape, Path(), 0, each) for name, each in tensors.items()}
    checkpoint = Checkpoint(config.layer_settings.source, "safetensors", {}, dict(held), (), None, {})
    weights = Weights(checkpoint, {}, ops, on_read=lambda count: None, queries_apart=True)
    head = Eagle3(config, weights)
    weights.require_all_used()
    return head


def tensors_of(head: Eagle3) -> Tensors:
    assert head.fusion is not None
    norms = {"norm": head.final_norm, "input_norm": head.fusion.norm, "layers.0.input_layernorm": head.embedding_norm}
    norms |= {f"fc_norm.{i}": norm for i, norm in enumerate(head.fusion.part_norms)}
    tensors = _linear(head.fusion.project, {"fc": head.width})
    for layer, block in enumerate(head.blocks):
        attention, name = block.attention, f"layers.{layer}"
        norms[f"{name}.input_layernorm" if layer else f"{name}.hidden_norm"] = block.attention_norm
        norms[f"{name}.post_attention_layernorm"] = block.mlp_norm
        norms |= {f"{name}.self_attn.q_norm": attention.query_norm, f"{name}.self_attn.k_norm": attention.key_norm}
        keys, inner = head.heads.kv * head.heads.size, block.mlp.up.segments[0].outputs
        for linear, sizes in (
            (
                attention.qkv,
                {"self_attn.q": head.heads.queries * head.heads.size, "self_attn.k": keys, "self_attn.v": keys},
            ),
            (attention.output, {"self_attn.o": head.width}),
            (block.mlp.up, {"mlp.gate": inner, "mlp.up": inner}),
            (block.mlp.down, {"mlp.down": head.width}),
        ):
            tensors |= _linear(linear, {f"{name}.{part}_proj": size for part, size in sizes.items()})
    return tensors | {f"{name}.weight": np.asarray(norm.scale[...]) for name, norm in norms.items() if norm is not None}


def _linear(linear: Linear, sizes: dict[str, int]) -> Tensors:
    joined = {"weight": np.concatenate([segment().arrays[0] for segment in linear.segments])}
    if linear.bias is not None:
        joined["bias"] = np.asarray(linear.bias[...])
    cuts = list(itertools.accumulate(sizes.values()))[:-1]
    return {
        f"{name}.{kind}": part
        for kind, values in joined.items()
        for name, part in zip(sizes, np.split(values, cuts), strict=True)
    }
