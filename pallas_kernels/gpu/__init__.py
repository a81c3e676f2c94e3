"""Kernels that Triton compiles, for NVIDIA cards from Ampere on and for AMD cards."""

from jaxspec.pallas_kernels.gpu.attention import attend, why_not_attend
from jaxspec.pallas_kernels.gpu.delta_rule import recur
from jaxspec.pallas_kernels.gpu.hadamard import fwht
from jaxspec.pallas_kernels.gpu.products import dequantize, grouped_matmul, matmul

__all__ = ["attend", "dequantize", "fwht", "grouped_matmul", "matmul", "recur", "why_not_attend"]
