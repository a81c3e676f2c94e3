"""Times passes of the last release, in a process that stays."""

import subprocess
from contextlib import AbstractContextManager
from pathlib import Path

_PROGRAM = """
import sys, jaxspec
from jaxspec.measuring.passes import PassTimer
timer = PassTimer(jaxspec.load(sys.argv[1], "none", context=512, threads=int(sys.argv[2])))
for rows in map(int, sys.stdin):
    print(timer.prefill_ms(rows) if rows > 8 else timer.pass_ms(rows), flush=True)
"""


class ReleasePasses(AbstractContextManager):
    def __init__(self, command: Path, model: Path, threads: int) -> None:
        """The release's Python lies beside its `command`."""
        words = [command.with_name("python"), "-I", "-c", _PROGRAM, model, str(threads)]
        self._process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def pass_ms(self, rows: int) -> float:
        print(rows, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())
