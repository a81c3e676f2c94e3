"""Builds the kernels for Arm, and lists the instructions that a matmul runs under qemu."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

KERNELS = Path(__file__).parents[2] / "jaxspec/cpu_kernels"
LLVM, COLUMNS = 19, 2048
ARM = {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": "aarch64", "CMAKE_EXE_LINKER_FLAGS": "-static"}
GCC = ARM | {"CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++"}
CLANG = ARM | {"CMAKE_CXX_COMPILER": f"clang++-{LLVM}", "CMAKE_CXX_COMPILER_TARGET": "aarch64-linux-gnu"}


class Counts(NamedTuple):
    """For a unit of 256 multiply-adds: 32 columns, 8 outputs and one row."""

    instructions: float
    stack_accesses: float  # Of vectors.
    cycles: float  # By llvm-mca's model of a Neoverse V2.


def output_of(*command: object, text: str | None = None) -> str:
    return subprocess.run([*map(str, command)], input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def build(source: Path, folder: Path, options: dict[str, str], kernels: Path = KERNELS) -> Path:
    """A program of this source and the ops."""
    options = {"CMAKE_BUILD_TYPE": "Release", "JAXSPEC_CHECK_SOURCE": str(source)} | options
    output_of("cmake", "-S", kernels, "-B", folder, *(f"-D{name}={value}" for name, value in options.items()))
    output_of("cmake", "--build", folder, "--parallel", 2)
    return folder / "check"


class Tracer:
    def __init__(self, folder: Path, kernels: Path = KERNELS) -> None:
        self._program = build(Path(__file__).with_name("one_panel.cc"), folder, CLANG, kernels)
        listing = output_of(f"llvm-objdump-{LLVM}", "-d", "--no-show-raw-insn", "--mattr=+all", self._program)
        functions = re.findall(r"(?ms)^\w+ <\w*multiply\w*>:$(.*?)^$", listing)
        self._code = {int(at, 16): line for each in functions for at, line in re.findall(r"(\w+):\s+(.*)", each)}

    def counts(self, set: str, type: str, rows: int) -> Counts:
        log = self._program.with_name("trace")
        flags = ["-cpu", "max", "-singlestep", "-d", "exec,nochain", "-D", log]
        output_of("qemu-aarch64", *flags, self._program, set, type, rows, COLUMNS)
        addresses = (int(each, 16) for each in re.findall(r"\[\w+/(\w+)/", log.read_text()))
        # llvm-mca takes straight code, so jumps are left out.
        run = [self._code[at] for at in addresses if at in self._code]
        run = [line for line in run if not re.match(r"(b(\.\w+|r|l|lr)?|[ct]bn?z|ret|adrp?)\b", line)]
        model = ["-mtriple=aarch64", "-mcpu=neoverse-v2", "-iterations=1", "-all-views=0", "-summary-view"]
        cycles = re.findall(r"Total Cycles: +(\d+)", output_of(f"llvm-mca-{LLVM}", *model, text="\n".join(run)))[0]
        on_stack = sum(line.count("q") for line in run if re.search(r"\bq\d+, \[(sp|x29)", line))
        units = rows * COLUMNS // 32 * 4
        return Counts(len(run) / units, on_stack / units, int(cycles) / units)
