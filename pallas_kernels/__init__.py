"""Kernels for GPUs (through Triton) and TPUs. With `interpret`, each also runs on a CPU."""
