"""Counts the NEON loops' work beside another checkout's: python -m benchmarks.neon CHECKOUT"""

import argparse
import itertools
import tempfile
from pathlib import Path

from benchmarks.common import markdown_table
from benchmarks.neon.tracing import Tracer

parser = argparse.ArgumentParser(prog="python -m benchmarks.neon", description=__doc__)
parser.add_argument("checkout", type=Path, help="a clone at the commit to compare with")
other_kernels = parser.parse_args().checkout / "jaxspec/cpu_kernels"
with tempfile.TemporaryDirectory() as folder:
    ours, theirs, lines = Tracer(Path(folder, "ours")), Tracer(Path(folder, "theirs"), other_kernels), []
    for case in itertools.product(("neon", "neon_i8mm"), ("Q4_K", "Q6_K", "Q8_0"), (1, 4)):
        now, before = ours.counts(*case), theirs.counts(*case)
        pairs = (f"{old:.1f}, {new:.1f}" for old, new in zip(before, now, strict=True))
        lines.append([*case, *pairs, f"{now.cycles / before.cycles:.2f}"])
print(markdown_table(["Kernels", "Type", "Rows", "Instructions", "Stack accesses", "Cycles", "Ratio"], lines))
