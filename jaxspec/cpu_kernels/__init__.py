"""The C++ kernels' binding. The library is built at install time, and may be absent."""

from jaxspec.cpu_kernels.cores import count_cores, processor_identity, usable_cores
from jaxspec.cpu_kernels.library import (
    PANEL,
    instruction_set,
    instruction_sets,
    is_built,
    packed_row_bytes,
    peak_products,
    profile,
    quantize,
    read_bandwidth,
    register,
    repack,
    select_instruction_set,
    set_expert_fetcher,
    set_threads,
    task_times,
    weight_types,
    work_done,
)
from jaxspec.cpu_kernels.memory import allocate, available_memory

__all__ = [
    "PANEL",
    "allocate",
    "available_memory",
    "count_cores",
    "instruction_set",
    "instruction_sets",
    "is_built",
    "packed_row_bytes",
    "peak_products",
    "processor_identity",
    "profile",
    "quantize",
    "read_bandwidth",
    "register",
    "repack",
    "select_instruction_set",
    "set_expert_fetcher",
    "set_threads",
    "task_times",
    "usable_cores",
    "weight_types",
    "work_done",
]
