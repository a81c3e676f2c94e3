"""Random matrices of every weight type, made as blocks, since not every type has a quantiser at hand."""

import ml_dtypes
import numpy as np

from jaxspec.ops.matrix import Matrix
from jaxspec.ops.tensor_types import BLOCK_SIZES

_FLOAT_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# The offset of each float16 factor in a block, and the typical size of the random integers that it multiplies.
HALF_FIELDS: dict[str, dict[int, float]] = {
    "Q8_0": {0: 74},
    "Q4_0": {0: 4.6},
    "Q4_1": {0: 12, 2: 1.5},
    "Q5_0": {0: 9},
    "Q5_1": {0: 25, 2: 1.5},
    "Q2_K": {80: 23, 82: 12},
    "Q3_K": {108: 43},
    "Q4_K": {0: 450, 2: 52},
    "Q5_K": {0: 930, 2: 52},
    "Q6_K": {208: 1370},
    "IQ4_NL": {0: 68},
    "IQ4_XS": {0: 1250},
    "IQ1_S": {0: 7},
    "IQ2_XXS": {0: 52},
    "IQ2_XS": {0: 55},
    "IQ2_S": {0: 58},
    "IQ3_XXS": {0: 142},
    "IQ3_S": {0: 146},
    "TQ1_0": {52: 0.82},
    "TQ2_0": {64: 1.22},
}
_IQ1_M_TYPICAL = 7


def set_iq1_m_factors(blocks: np.ndarray, factors: np.ndarray) -> None:
    """This type keeps its float16 in the top four bits of its last four shorts."""
    quarters = factors.astype(np.float16).view(np.uint16)[..., None] >> np.arange(0, 16, 4) & 15
    blocks[..., 49::2] = blocks[..., 49::2] & 15 | quarters << 4


def random_matrix(type: str, rows: int, columns: int, seed: int = 0) -> Matrix:
    """Every bit pattern of the codes occurs. The values' deviation is about columns ** -0.5."""
    random, deviation = np.random.default_rng(seed), columns**-0.5
    if type in _FLOAT_DTYPES:
        values = deviation * random.standard_normal((rows, columns), np.float32)
        return Matrix.of(type, values.astype(_FLOAT_DTYPES[type]).view(np.uint8), columns)
    block_values, block_bytes = BLOCK_SIZES[type]
    count = rows * columns // block_values
    blocks = random.integers(256, size=(count, block_bytes), dtype=np.uint8)
    if type == "MXFP4":
        blocks[:, 0] = 127 + round(np.log2(deviation / 4)) + random.integers(-1, 2, count)

    def factors(typical: float) -> np.ndarray:
        return random.choice([-1, 1], count) * random.uniform(0.5, 1.5, count) * deviation / typical

    if type == "IQ1_M":
        set_iq1_m_factors(blocks, factors(_IQ1_M_TYPICAL))
    for at, typical in HALF_FIELDS.get(type, {}).items():
        blocks[:, at : at + 2] = factors(typical).astype(np.float16)[:, None].view(np.uint8)
    return Matrix.of(type, blocks.reshape(rows, -1), columns)
