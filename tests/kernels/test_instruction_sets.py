"""Builds check.cc against the kernels, to reach instruction sets that this processor lacks.

They need cmake. NEON needs Debian's g++-aarch64-linux-gnu, qemu-user, clang-19 and llvm-19.
"""

import itertools
import platform
from pathlib import Path

import pytest

from benchmarks.neon.tracing import CLANG, GCC, Tracer, build, output_of
from jaxspec import cpu_kernels

pytestmark = [pytest.mark.oracle, pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 emulates the others")]

CHECK = Path(__file__).with_name("check.cc")


def digests(*command):
    """Of each result of each set, if the program finds no fault."""
    found = {}
    for line in output_of(*command).splitlines():
        name, result, digest = line.split("\t")
        found.setdefault(name, {})[result] = digest
    return found


@pytest.fixture(scope="module")
def x86(tmp_path_factory):
    flags = f'-include "{CHECK.with_name("emulated_vnni.h")}"'
    return digests(build(CHECK, tmp_path_factory.mktemp("x86"), {"CMAKE_CXX_FLAGS": flags}))


def test_every_x86_set_gives_the_same_bits(x86):
    own = set(cpu_kernels.instruction_sets()) - {"portable"}
    emulated = {vnni for base, vnni in {"avx2": "avx_vnni", "avx512": "avx512_vnni"}.items() if base in own}
    assert x86 == dict.fromkeys(own | emulated, x86["avx2"])


@pytest.mark.parametrize("compiler", [GCC, CLANG], ids=["gcc", "clang"])
def test_neon_gives_the_bits_of_x86_except_with_an_f16_cache(tmp_path, x86, compiler):
    program = build(CHECK, tmp_path, compiler)
    arm = digests("qemu-aarch64", "-cpu", "max", program)
    assert arm == dict.fromkeys(["neon_i8mm", "neon"], arm["neon"])
    differing = {result for result, digest in arm["neon"].items() if digest != x86["avx2"][result]}
    assert differing == {result for result in arm["neon"] if "cache type 1" in result}
    if compiler is GCC:
        assert digests("qemu-aarch64", "-cpu", "neoverse-n1", program) == {"neon": arm["neon"]}  # It lacks i8mm.


def test_clang_spills_nothing_in_the_neon_tile(tmp_path):
    tracer = Tracer(tmp_path)
    for case in itertools.product(("neon", "neon_i8mm"), ("Q4_K", "Q6_K", "Q8_0", "Q4_0", "MXFP4"), (1, 2, 3, 4)):
        # A K type stores and loads four vectors of factors for each 32 columns. The rest is saving registers.
        assert tracer.counts(*case).stack_accesses * case[2] < (9 if "_K" in case[1] else 1), case


def test_any_number_of_threads_gives_the_same_bits_and_no_race(tmp_path):
    program = build(CHECK, tmp_path, {"CMAKE_CXX_FLAGS": "-fsanitize=thread -Wno-tsan -O1", "CMAKE_BUILD_TYPE": ""})
    assert output_of("setarch", "--addr-no-randomize", program, 1, 3, 16, 64, 3) == ""
