"""Every test that takes `ops` runs on each backend that this machine's default device can run."""

import jax
import pytest

from jaxspec import cpu_kernels
from jaxspec.models.ops.native import NativeOps
from jaxspec.models.ops.selection import choose_ops, why_not_native

PLATFORM = jax.default_backend()
NATIVE = [] if why_not_native(PLATFORM) else [f"native-{name}" for name in cpu_kernels.instruction_sets()]


def backend(name):
    if name not in NATIVE:
        yield choose_ops(name, PLATFORM)
        return
    before = cpu_kernels.instruction_set()
    cpu_kernels.select_instruction_set(name.removeprefix("native-"))
    yield NativeOps()
    cpu_kernels.select_instruction_set(before)


@pytest.fixture(params=["xla", *NATIVE])
def ops(request):
    yield from backend(request.param)


@pytest.fixture(params=NATIVE)
def native(request):
    yield from backend(request.param)
