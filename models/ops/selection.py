"""Chooses the device and the backend."""

import os

import jax

from jaxspec import cpu_kernels
from jaxspec.models.errors import InputError, notices
from jaxspec.models.ops.interface import Ops
from jaxspec.models.ops.native import NativeOps
from jaxspec.models.ops.portable import PortableOps


def choose_device(kind: str | None) -> jax.Device:
    try:
        return jax.devices(kind)[0]
    except RuntimeError as error:
        raise InputError(f"JAX finds no {kind} device. Install its plugin for JAX, or use --device cpu.") from error


def why_not_native(platform: str) -> str | None:
    if platform != "cpu":
        return "the native kernels run on the CPU only (use --device cpu)"
    if jax.__version_info__ < (0, 10):
        return f"the native kernels need JAX 0.10 or later, not {jax.__version__} (upgrade JAX)"
    if not cpu_kernels.is_built():
        return "the native kernels were not built (install a C++ compiler, then reinstall jaxspec)"
    return None


def _native() -> NativeOps:
    if wanted := os.environ.get("JAXSPEC_ISA"):
        if wanted not in (known := cpu_kernels.instruction_sets()):
            raise InputError(f"JAXSPEC_ISA is {wanted!r}, which this processor lacks. Use one of: {', '.join(known)}.")
        cpu_kernels.select_instruction_set(wanted)
    return NativeOps()


def choose_ops(backend: str, platform: str) -> Ops:
    """`auto` falls back to the portable ops with a notice. A named backend that cannot run is an error."""
    if backend == "xla" or (backend == "auto" and platform != "cpu"):
        return PortableOps()
    if not (obstacle := why_not_native(platform)):
        return _native()
    if backend != "auto":
        raise InputError(f"--backend {backend} cannot run: {obstacle}. --backend xla runs everywhere.")
    notices.warning("Using the slower portable ops: %s.", obstacle)
    return PortableOps()
