"""A checkpoint's tensors under llama.cpp's names, in its layouts and types. Matrices are read only when written."""

import dataclasses
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from jaxspec.converting.output import Tensor
from jaxspec.models.checkpoints import Checkpoint
from jaxspec.models.errors import InputError
from jaxspec.models.gpt2 import GPT2
from jaxspec.models.gpt_oss import GptOss, read_biased_experts
from jaxspec.models.layers.mixture import Mixture, read_experts
from jaxspec.models.llama import Llama
from jaxspec.models.matrix import Matrix, Stored, decode, quantize
from jaxspec.models.ops.interface import DeltaHeads
from jaxspec.models.qwen3_5 import Qwen3_5
from jaxspec.models.target import Target
from jaxspec.models.weights import Weights

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# The magnitude at which each type overflows. A block's scale is an F16.
_LIMITS = {"F32": np.inf, "BF16": 3.39e38, "F16": 65520, "Q8_0": 65504 * 127, "Q4_0": 65504 * 8}
_KEPT_IN_F32 = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "position_embd")


class _Source(Weights):
    def tensor(self, name: str, gguf_name: str) -> Tensor:
        shape = self._find(name).shape
        return Tensor(gguf_name, shape, self.stored(name, *shape))


def gguf_tensors(checkpoint: Checkpoint, target: Target, inner: int, type: str) -> Iterator[Tensor]:
    """`target` has checked the checkpoint's shapes. `inner` is the width of an expert, if there are any."""
    source = _Source(checkpoint, target.gguf_names, target.ops, on_read=lambda count: None)
    output = "token_embd.weight" if target.head is None else "output.weight"
    for tensor in _laid_out(source, target, inner):
        if len(tensor.shape) == 1 or not tensor.name.endswith(".weight") or _kind(tensor) in _KEPT_IN_F32:
            yield _as_type(tensor, "F32")
        elif tensor.matrix.type == "MXFP4":
            yield tensor
        elif type not in _FLOATS and tensor.shape[-1] % 32:
            yield _as_type(tensor, "F16")
        else:  # An error in the output layer goes straight into the logits.
            yield _as_type(tensor, "Q8_0" if type == "Q4_0" and tensor.name == output else type)


def float_tensor(name: str, values: np.ndarray) -> Tensor:
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
    return Tensor(name, values.shape, Matrix.of("F32", rows.view(np.uint8), rows.shape[1]))


def _laid_out(source: _Source, target: Target, inner: int) -> Iterator[Tensor]:
    names = {ours: theirs for ours, theirs in target.gguf_names.items() if "_exps" not in theirs}
    if target.head is None:
        del names["lm_head"]
    yield from (_adapted(tensor, target) for tensor in _named(source, names, None))
    for layer, block in enumerate(target.blocks):
        yield from (_adapted(tensor, target, block.attention.heads) for tensor in _named(source, names, layer))
        if isinstance(mixture := getattr(block, "mlp", None), Mixture):
            yield from _experts(source, target, layer, mixture.routing.experts, inner)


def _named(source: _Source, names: dict[str, str], layer: int | None) -> Iterator[Tensor]:
    """The tensors of one layer, or those outside all layers."""
    for ours, theirs in names.items():
        for suffix in (".weight", ".bias", ""):
            if ("{}" in ours) == (layer is not None) and source.has(ours.format(layer) + suffix):
                yield source.tensor(ours.format(layer) + suffix, theirs.format(layer) + suffix)


def _experts(source: Weights, target: Target, layer: int, count: int, inner: int) -> Iterator[Tensor]:
    block, width = source.under(f"model.layers.{layer}"), target.embedding.table.inputs
    module = block.under("block_sparse_moe.experts" if block.has("block_sparse_moe.gate.weight") else "mlp.experts")
    experts = (read_biased_experts if isinstance(target, GptOss) else read_experts)(module, count, width, inner)
    biases = [] if experts.up_bias is None else [*np.hsplit(experts.up_bias, 2), experts.down_bias]
    for part, matrices in (("gate", experts.gate), ("up", experts.up), ("down", experts.down)):
        name = f"blk.{layer}.ffn_{part}_exps"
        yield Tensor(f"{name}.weight", (count, matrices[0].rows, matrices[0].columns), Matrix.stack(matrices))
        if biases:
            yield float_tensor(f"{name}.bias", np.asarray(biases.pop(0)))


def _adapted(tensor: Tensor, target: Target, heads: object = None) -> Tensor:
    kind = _kind(tensor)
    if isinstance(target, GPT2) and heads and len(tensor.shape) == 2:
        return Tensor(tensor.name, tensor.shape[::-1], tensor.matrix.transposed())
    if isinstance(target, Llama) and target.gguf_interleaves_heads and kind in ("attn_q", "attn_k"):
        # llama.cpp turns neighbouring rows of a head, where transformers turns row i with row i + size / 2.
        order = np.arange(tensor.shape[0]).reshape(-1, 2, target.heads.size // 2).swapaxes(1, 2).reshape(-1)
        if len(tensor.shape) == 1:
            return float_tensor(tensor.name, _values(tensor)[order])
        return dataclasses.replace(tensor, matrix=tensor.matrix.take(order))
    if isinstance(target, Qwen3_5) and kind.endswith("_norm") and kind != "ssm_norm":
        return float_tensor(tensor.name, _values(tensor) + 1)
    return _with_tiled_heads(tensor, heads) if isinstance(heads, DeltaHeads) else tensor


def _with_tiled_heads(tensor: Tensor, heads: DeltaHeads) -> Tensor:
    """transformers groups value heads by their key head. In a GGUF, value head m reads key head m % keys."""
    kind, matrix = _kind(tensor), tensor.matrix
    order = np.arange(heads.values).reshape(heads.keys, -1).T.reshape(-1)
    if kind in ("ssm_a", "ssm_dt"):
        values = _values(tensor)[order]
        return float_tensor(tensor.name, -np.exp(values) if kind == "ssm_a" else values)
    if kind in ("attn_qkv", "ssm_conv1d", "attn_gate", "ssm_alpha", "ssm_beta"):
        size = 1 if kind in ("ssm_alpha", "ssm_beta") else heads.value_size
        queries_and_keys, *by_head = matrix.split([matrix.rows - heads.values * size] + [size] * heads.values)
        stacked = Matrix.stack([queries_and_keys, *(by_head[head] for head in order)])
        return Tensor(tensor.name, (matrix.rows, matrix.columns), stacked)
    if kind == "ssm_out":

        def read(start: int, stop: int) -> Stored:
            return (
                matrix.read(start, stop)
                .reshape(stop - start, heads.values, -1)
                .take(order, 1)
                .reshape(stop - start, -1)
            )

        return dataclasses.replace(tensor, matrix=dataclasses.replace(matrix, reader=read))
    return tensor


def _as_type(tensor: Tensor, type: str) -> Tensor:
    matrix = tensor.matrix

    def read(start: int, stop: int) -> Stored:
        values = decode(matrix.type, matrix.read(start, stop))
        if not (peak := max(values.max(), -values.min())) < _LIMITS[type]:
            remedy = "Use --quantize bf16." if np.isfinite(peak) else "The source is damaged; download it again."
            raise InputError(f"{tensor.name} has a value of magnitude {peak:g}, which is no use as {type}. {remedy}")
        return np.ascontiguousarray(values, _FLOATS[type]).view(np.uint8) if type in _FLOATS else quantize(type, values)

    return dataclasses.replace(tensor, matrix=dataclasses.replace(matrix, type=type, reader=read))


def _values(tensor: Tensor) -> np.ndarray:
    return decode(tensor.matrix.type, tensor.matrix.read()).reshape(tensor.shape)


def _kind(tensor: Tensor) -> str:
    """`attn_q` for `blk.3.attn_q.weight`."""
    return tensor.name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
