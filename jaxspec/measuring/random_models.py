"""Random Llama checkpoints of any size. They need no disk, since their bytes are made as they are read."""

import dataclasses
import functools
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxspec.checkpoints import Checkpoint, StoredTensor
from jaxspec.ops.random_weights import random_matrix
from jaxspec.ops.tensor_types import row_bytes

_POOL_RUNS = 1 << 14


class Shape(NamedTuple):
    layers: int
    width: int
    queries: int
    kv: int
    inner: int
    vocabulary: int


LLAMA_8B = Shape(layers=32, width=4096, queries=32, kv=8, inner=14336, vocabulary=128256)


@functools.cache
def _pool(type: str, columns: int) -> np.ndarray:
    """Runs of whole blocks, scaled for rows of this length."""
    run = math.gcd(columns, 256)
    return random_matrix(type, -(-_POOL_RUNS * run // columns), columns).read().reshape(-1, row_bytes(type, run))


@dataclasses.dataclass(frozen=True)
class RandomTensor(StoredTensor):
    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Norms are ones. A matrix is runs from a pool, picked by a hash of the tensor's name and the run's place."""
        if len(self.shape) == 1:
            return np.ones((1, self.columns), np.float32).view(np.uint8)
        rows, pool = range(self.rows)[start:stop], _pool(self.type, self.columns)
        each_row = row_bytes(self.type, self.columns) // pool.shape[1]
        picks = np.arange(rows.start * each_row, rows.stop * each_row, dtype=np.uint32) ^ zlib.crc32(self.name.encode())
        for _ in range(2):
            picks *= np.uint32(0x9E3779B1)
            picks ^= picks >> 16
        return pool.take(picks % len(pool), axis=0).reshape(len(rows), -1)


def random_llama(shape: Shape, type: str) -> Checkpoint:
    """`type` is a weight type, or Q4_K_M: llama.cpp's mix, with Q6_K for the output and for half of two matrices."""
    usual, finer = ("Q4_K", "Q6_K") if type == "Q4_K_M" else (type, type)
    width, keys = shape.width, shape.width // shape.queries * shape.kv
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {
        "token_embd": (usual, (shape.vocabulary, width)),
        "output_norm": ("F32", (width,)),
        "output": (finer, (shape.vocabulary, width)),
    }
    for layer in range(shape.layers):
        sensitive = finer if layer % 2 == 0 else usual
        block = {
            "attn_norm": ("F32", (width,)),
            "attn_q": (usual, (width, width)),
            "attn_k": (usual, (keys, width)),
            "attn_v": (sensitive, (keys, width)),
            "attn_output": (usual, (width, width)),
            "ffn_norm": ("F32", (width,)),
            "ffn_gate": (usual, (shape.inner, width)),
            "ffn_up": (usual, (shape.inner, width)),
            "ffn_down": (sensitive, (width, shape.inner)),
        }
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in block.items()}
    config = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "none",
        "llama.vocab_size": shape.vocabulary,
        "llama.block_count": shape.layers,
        "llama.context_length": 8192,
        "llama.embedding_length": width,
        "llama.feed_forward_length": shape.inner,
        "llama.attention.head_count": shape.queries,
        "llama.attention.head_count_kv": shape.kv,
    }
    stored = [RandomTensor(f"{name}.weight", *tensor, Path(), 0) for name, tensor in tensors.items()]
    return Checkpoint(f"random {type}", "gguf", config, {tensor.name: tensor for tensor in stored}, (), None, {})
