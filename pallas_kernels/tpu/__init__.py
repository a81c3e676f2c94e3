"""Kernels that Mosaic compiles, for TPUs."""

from jaxspec.pallas_kernels.tpu.hadamard import fwht
from jaxspec.pallas_kernels.tpu.products import matmul

__all__ = ["fwht", "matmul"]
