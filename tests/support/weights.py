"""Random weights of every type, and their values as the gguf package decodes them."""

import gguf
import numpy as np

from jaxspec.ops.matrix import FLOAT_TYPES, Matrix
from jaxspec.ops.random_weights import HALF_FIELDS, random_matrix, set_iq1_m_factors

__all__ = ["PACKED_TYPES", "WEIGHT_TYPES", "exact_values", "extreme_matrix", "random_matrix", "without_offsets"]

PACKED_TYPES = (*HALF_FIELDS, "MXFP4", "IQ1_M")
WEIGHT_TYPES = (*FLOAT_TYPES, *PACKED_TYPES)


def exact_values(matrix):
    return gguf.dequantize(matrix.read(), gguf.GGMLQuantizationType[matrix.type]).astype(np.float64)


def without_offsets(matrix):
    """Where a type has a second float in each block, that one multiplies its offsets."""
    blocks = matrix.read().reshape(matrix.rows, -1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[matrix.type]][1])
    blocks = blocks.copy()
    for at in list(HALF_FIELDS.get(matrix.type, ()))[1:]:
        blocks[..., at : at + 2] = 0
    return Matrix.of(matrix.type, blocks.reshape(matrix.rows, -1), matrix.columns)


def extreme_matrix(type, columns):
    """Row b repeats the byte b in all but its blocks' factors, so some rows hold only the largest or smallest code."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    blocks = np.empty((256, columns // block_values, block_bytes), np.uint8)
    blocks[:] = np.arange(256, dtype=np.uint8)[:, None, None]
    if type == "MXFP4":
        blocks[..., 0] = 125
    if type == "IQ1_M":
        set_iq1_m_factors(blocks, np.array(0.1))
    for at, typical in HALF_FIELDS.get(type, {}).items():
        blocks[..., at : at + 2] = np.array([1 / typical], np.float16).view(np.uint8)
    return Matrix.of(type, blocks.reshape(256, -1), columns)
